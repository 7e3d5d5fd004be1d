"""One rank's calls in flight, with PyTorch's rules for when they count as waited for."""

import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import _core
from .._core import Kind
from ._buffers import Buffers
from ._site import as_utf8, call_site

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Call:
    handle: _core.Handle
    buffers: Buffers
    queue: _core.Group | None  # A collective's group, whose collectives end in their order.
    work: "weakref.ref[dist.Work] | None" = None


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
            self.block(self.native.fail, as_utf8(reason))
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


def failure_in(error: BaseException | None) -> BaseException | None:
    """An exit with status 0 is none. Another may have been made of an error, which says more."""
    if not isinstance(error, SystemExit):
        return error
    return None if error.code in (None, 0) else error.__context__ or error
