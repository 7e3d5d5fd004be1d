"""One rank's calls in flight, with PyTorch's rules for when they count as waited for."""

import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _core
from .._core import Kind
from ._buffers import Buffers
from ._private import private
from ._site import call_site, text

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Call:
    handle: _core.Handle
    buffers: Buffers
    queue: _core.Group | None  # A collective's group, whose collectives end in their order.
    work: "weakref.ref[Work] | None" = None


class Endpoint:
    def __init__(self, native: _core.Rank) -> None:
        self.native = native
        self.generation = 0  # Counts the default groups.
        self._pending: dict[Call, None] = {}  # In order. Dropping a handle here would block.

    def block(self, function: Callable[..., T], *arguments: object) -> T:
        """Every call into the library that may block goes through here."""
        return function(*arguments)

    def submit(
        self,
        group: _core.Group,
        kind: Kind,
        buffers: Buffers,
        source: Tensor | None,
        target: Tensor | None,
        peer: int,
        rows: Sequence[int],
        recv_rows: Sequence[int],
        blocking: bool,
    ) -> Call | None:
        lent = (None if tensor is None else to_dlpack(tensor) for tensor in (source, target))
        arguments = (group, kind, *lent, buffers.op, peer, rows, recv_rows, *call_site(), blocking)
        handle = self.block(self.native.submit, *arguments)
        queue = None if kind is Kind.SEND or kind is Kind.RECV else group
        if handle is None:
            if self._pending:
                self._end_earlier(queue, None)
            buffers.finish()
            return None
        call = Call(handle, buffers, queue)
        self._pending[call] = None
        return call

    def wait(self, call: Call) -> None:
        self.block(self.native.wait, call.handle)
        if call in self._pending:
            self._end_earlier(call.queue, call)
            self._end(call)

    def test(self, call: Call) -> bool:
        finished = self.block(self.native.test, call.handle)
        if finished:
            self.wait(call)
        return finished

    def end_dropped(self) -> None:
        """Nobody will wait for these, and the program may know by now that they have finished."""
        for call in list(self._pending):
            dropped = call.work is not None and call.work() is None
            if dropped and self.block(self.native.test, call.handle):
                self._end(call)

    def wait_for_all(self) -> None:
        for call in list(self._pending):
            self.wait(call)

    def destroy(self, error: BaseException | None) -> None:
        """The default group is gone, perhaps because `error` is on its way."""
        if error is None:
            self.wait_for_all()

    def close(self, error: BaseException | None) -> None:
        """Waits for the other ranks, and raises the world's first cause. An error ends it."""
        if error is not None:
            reason = traceback.format_exception_only(error)[0].strip()
            self.block(self.native.fail, text(reason))
        try:
            self.block(self.native.close)
        finally:
            self._pending.clear()

    def _end_earlier(self, queue: _core.Group | None, last: Call | None) -> None:
        for call in list(self._pending) if queue is not None else ():
            if call is last:
                break
            if call.queue is queue:
                self.block(self.native.wait, call.handle)
                self._end(call)

    def _end(self, call: Call) -> None:
        if self._pending.pop(call, False) is None:
            call.buffers.finish()


class Work(dist.Work):
    """What PyTorch waits on. It stands for any number of calls."""

    def __init__(
        self, endpoint: Endpoint, calls: list[Call], outputs: list[Tensor], alone: bool
    ) -> None:
        super().__init__()
        self.calls = calls
        self.source = -1  # Of a receive.
        self._endpoint = endpoint
        self._outputs = outputs
        self._alone = alone
        self._future: torch.futures.Future[list[Tensor]] | None = None
        for call in calls:
            call.work = weakref.ref(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.calls:
            for call in self.calls:
                self._endpoint.wait(call)
            self.calls = []
            if not self._alone:
                self._endpoint.end_dropped()
        return True

    def is_completed(self) -> bool:
        return all(self._endpoint.test(call) for call in self.calls)

    def is_success(self) -> bool:
        return self.is_completed()

    def _source_rank(self) -> int:
        return self.source

    source_rank = _source_rank

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        # A future is waited for in PyTorch's C++, unseen, so it must be complete by then. DDP waits
        # in a callback at the end of the backward pass, which it queues after this one.
        if self._future is None:
            future = self._future = torch.futures.Future[list[Tensor]]()

            def complete() -> None:
                future.set_result(self.result())

            if self.calls and _is_ddp(sys._getframe().f_back):
                engine = private("torch.autograd", "Variable._execution_engine")
                engine.queue_callback(complete)
            else:
                complete()
        return self._future


def failure_in(error: BaseException | None) -> BaseException | None:
    """An exit with status 0 is none. Another may have been made of an error, which says more."""
    if not isinstance(error, SystemExit):
        return error
    return None if error.code in (None, 0) else error.__context__ or error


def _is_ddp(caller: Any) -> bool:
    """Whether the caller is C++ code in a hook on a parameter's gradient."""
    if caller is not None and caller.f_code.co_name != "_engine_run_backward":
        return False
    node = private("torch._C", "_current_autograd_node")()
    return node is not None and node.name().endswith("AccumulateGrad")
