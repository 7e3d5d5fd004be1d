"""One rank's calls on the host, with PyTorch's rules for when they start and count as waited for.

Most calls go to the library at once. Two kinds are held back, and start within the rank's later
calls and waits: a collective that must follow a staged one, and a receive without `src`, which
becomes an ordinary receive once a send has arrived. Later calls queue behind a held one.
"""

import abc
import contextlib
import functools
import heapq
import itertools
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch.utils.dlpack import to_dlpack

from rankwise import Error, TimeoutError, UsageError, _core
from rankwise._core import Kind
from rankwise.torch._util._site import as_utf8

from ._call import ANY_SOURCE, Call
from ._queue import Queue
from ._self_transfers import SelfTransfers

if TYPE_CHECKING:
    from ._gpu._gpu_calls import GpuCalls
    from ._group import Group
    from ._work import Work

T = TypeVar("T")


class Endpoint(abc.ABC):
    finds_races = False  # Whether the library refuses two calls in flight on the same memory.
    group_class: "type[Group]"  # Each subclass sets it.

    def __init__(self, native: _core.Rank, rank: int, timeout_ns: int) -> None:
        self.native = native
        self.rank = rank
        self.generation = 0  # Counts the default groups.
        self.join_work: Work | None = None  # It is set while the rank has inputs within a `Join`.
        self.timeout_ns = timeout_ns  # Of the groups that were given none.
        self.dropped: deque[Call] = deque()  # A Work's destructor adds to it, on any thread.
        self.gpu: GpuCalls | None = None  # Its calls on NCCL, if its world may have any.
        self.lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._numbers = itertools.count(1)
        self._pending: dict[Call, None] = {}  # In order. Dropping a handle here would block.
        # None of the queues is empty.
        self._queues = defaultdict[_core.Group, Queue](functools.partial(Queue, self.finds_races))
        self._held: deque[Call] = deque()  # Collectives of all groups, since their order counts.
        self._unmatched: dict[_core.Group, deque[Call]] = {}  # Each begins with one without `src`.
        self._last_source = -1
        self._self_transfers = SelfTransfers(rank)
        # Heaps of dropped calls. The calls of one heap finish in the order of their numbers.
        self._dropped_series: dict[object, list[tuple[int, Call]]] = {}

    @staticmethod
    def lend(tensor: torch.Tensor) -> object:
        """Returns the tensor in the form that `native` takes."""
        return to_dlpack(tensor)

    def arguments_of(self, call: Call) -> tuple[Any, ...]:
        return (
            call.kind,
            None if call.source is None else self.lend(call.source),
            None if call.target is None else self.lend(call.target),
            call.buffers.op,
            call.peer,
            call.rows,
            call.recv_rows,
            call.buffers.name,
            *call.site,
        )

    def block(self, function: Callable[..., T], *arguments: object) -> T:
        """Every call into the library that may block goes through here."""
        return function(*arguments)

    def submit(self, call: Call) -> None:
        blocking = call.blocking
        with self.lock:
            held = self._held_before(call)
            if held is None and blocking and not self._must_poll(call, 0):
                self._start(call, True)
                if self._queues:
                    self._end_in_order(call)
                else:
                    call.buffers.finish()
                return
            if held is None:
                self._start(call)
            else:
                _synchronize_stream(call)
                held.append(call)
            call.number = next(self._numbers)
            self._pending[call] = None
            if not call.is_transfer:
                self._queues[call.group].add(call)
        if blocking:
            self.wait(call)

    def submit_to_self(self, call: Call) -> None:
        with self.lock:
            _synchronize_stream(call)
            self._self_transfers.post(call)

    def wait(self, call: Call, timeout_ns: int | None = None) -> None:
        timeout_ns = timeout_ns or call.timeout_ns
        if call.handle is not None and not call.ended:
            with self.lock:
                if not (call.ended or self._held or self._must_poll(call, 0)):
                    self._block_on(call, timeout_ns)
        start, waited = 0 if call.ended else self.native.running_ns(), 0
        while not call.ended:
            with self.lock:
                self._advance()
                awaited = self._awaited_for(call)
                left = max(timeout_ns - waited, 0)
                if awaited.ended:
                    continue
                if not (left and call.number and self._must_poll(awaited, waited)):
                    self._block_on(awaited, left)
                elif self._has_finished(awaited, left):
                    self._end_in_order(awaited)
                self._advance()
            if not awaited.ended:
                self._pause(awaited.handle, waited)
            if not call.ended:
                waited = self.native.running_ns() - start
        if call.error is not None:
            self._pending.pop(call, None)
            raise call.error

    def test(self, call: Call) -> bool:
        with self.lock:
            self._advance()
            if not call.ended and self._has_finished(call, call.timeout_ns):
                self._end_in_order(call)
                self._advance()
        if call.ended:
            self.wait(call)
        elif call.number and self._unmatched:
            self._pause(None, 0)
        return call.ended

    def end_dropped(self) -> None:
        """Ends the finished calls whose `Work` is gone, since the program may use their results."""
        if not (self.dropped or self._dropped_series):
            return
        with self.lock:
            while self.dropped:
                if (call := self.dropped.popleft()).number and not call.ended:
                    series = (call.group, (call.kind, call.peer) if call.is_transfer else None)
                    heapq.heappush(self._dropped_series.setdefault(series, []), (call.number, call))
            for key, heap in list(self._dropped_series.items()):
                while heap and self._end_if_finished(heap[0][1]):
                    heapq.heappop(heap)
                if not heap:
                    del self._dropped_series[key]
            self._advance()

    def end_held(self) -> None:
        """Waits for the held collectives, so that one on NCCL cannot overtake them."""
        if self._held:
            with self.lock:
                held = list(self._held)
            for call in held:
                self.wait(call)

    def wait_for_gpu_calls(self) -> None:
        for call in list(self._pending):
            if call.buffers.through_host:
                self.wait(call)
        if self.gpu is not None:
            self.gpu.synchronize()

    def wait_for_all(self) -> None:
        with self.lock:
            self._advance()
            # No send has come for these. One that comes later needs a rank that has finished.
            for call in itertools.chain(*self._unmatched.values()):
                if call.peer == ANY_SOURCE:
                    self._forget(call)
                else:
                    self._start_late(call)
            self._unmatched.clear()
        for call in list(self._pending):
            self.wait(call)
        if self.gpu is not None:
            self.gpu.synchronize()
        self._self_transfers.require_none()

    def fail(self, error: Error) -> NoReturn:
        """Ends the world with an error that the library has not seen."""
        self.block(self.native.fail, as_utf8(str(error)))
        raise error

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
            self.block(self.native.close, self.timeout_ns)
        finally:
            for calls in (self._pending, self._queues, self._held, self._unmatched):
                calls.clear()
            if self.gpu is not None:
                self.gpu.forget_all()

    def _other_threads_may_call(self, waited_ns: int) -> bool:
        return False

    @abc.abstractmethod
    def _pause(self, handle: _core.Handle | None, waited_ns: int) -> None:
        """Lets some time pass within a wait that polls, or less if the handle's call finishes."""

    def _held_before(self, call: Call) -> deque[Call] | None:
        """Returns the queue of held calls that it must join, or None if it can start."""
        if call.is_transfer:
            if call.kind is Kind.SEND:
                return None
            if call.peer == ANY_SOURCE:
                return self._unmatched.setdefault(call.group, deque())
            return self._unmatched.get(call.group)
        queue = self._queues.get(call.group)
        call.follows_earlier = queue is not None and queue.conflicts_with(call)
        return self._held if self._held or call.follows_earlier else None

    def _advance(self) -> None:
        """Starts the held calls that can start now."""
        while self._held:
            awaited = self._awaited_for(self._held[0])
            if awaited is self._held[0]:
                self._start_late(self._held.popleft())
            elif not self._end_if_finished(awaited):
                break
        for group, calls in list(self._unmatched.items()) if self._unmatched else ():
            while calls and (calls[0].peer != ANY_SOURCE or self._find_source(calls[0])):
                self._start_late(calls.popleft())
            if not calls:
                del self._unmatched[group]

    def _find_source(self, call: Call) -> bool:
        """Picks a waiting sender, round-robin, so that a busy one cannot starve the others."""
        if senders := self.block(self.native.senders, call.group):
            later = (sender for sender in senders if sender > self._last_source)
            call.peer = self._last_source = next(later, senders[0])
        return bool(senders)

    def _awaited_for(self, call: Call) -> Call:
        """Returns the call, or for a held collective the earlier one that must end first."""
        if call.handle is not None or call.ended or call.is_transfer:
            return call
        first = self._held[0]
        return self._queues[first.group].oldest() if first.follows_earlier else first

    def _must_poll(self, call: Call, waited_ns: int) -> bool:
        """Whether a wait in the library would keep held calls or other threads from going on."""
        held = self._unmatched or (self._held and call.is_transfer)
        return bool(held) or self._other_threads_may_call(waited_ns)

    def _start(self, call: Call, blocking: bool = False) -> None:
        call.buffers.prepare()
        call.handle = self.block(
            self.native.submit, call.group, *self.arguments_of(call), blocking, call.timeout_ns
        )

    def _start_late(self, call: Call) -> None:
        try:
            self._start(call)
        except UsageError as error:
            self._forget(call)
            call.error = error
            self._pending[call] = None  # Its wait raises the error, at the latest at the end.

    def _has_finished(self, call: Call, timeout_ns: int) -> bool:
        return call.handle is not None and self.block(self.native.test, call.handle, timeout_ns)

    def _block_on(self, call: Call, timeout_ns: int) -> None:
        if call.handle is not None:
            self.block(self.native.wait, call.handle, timeout_ns)
            self._end_in_order(call)
        elif not call.number:
            self._self_transfers.give_up(call)
        else:
            reason = f"gave up on {call.describe()}, since no member sent anything"
            self.fail(TimeoutError(f"timeout: rank {self.rank} {reason}", [self.rank]))

    def _end_if_finished(self, call: Call) -> bool:
        if not call.ended and self._has_finished(call, call.timeout_ns):
            self._end(call)
        return call.ended

    def _end_in_order(self, call: Call) -> None:
        """Ends a call that has finished. A collective also ends its group's earlier ones."""
        queue = None if call.is_transfer else self._queues.get(call.group)
        while queue and (earlier := queue.oldest()) is not call:
            self.block(self.native.wait, earlier.handle, earlier.timeout_ns)
            self._end(earlier)
        self._end(call)

    def _end(self, call: Call) -> None:
        try:
            call.buffers.finish()  # First, since another thread's wait returns once it has ended.
        finally:
            self._forget(call)

    def _forget(self, call: Call) -> None:
        call.ended = True
        if self._pending.pop(call, False) is None and not call.is_transfer:
            queue = self._queues[call.group]
            queue.remove(call)
            if not queue:
                del self._queues[call.group]


def _synchronize_stream(call: Call) -> None:
    """Waits for the inputs now, since another stream may be current when the call starts."""
    if call.buffers.through_host and torch.accelerator.is_available():
        torch.accelerator.current_stream(call.buffers.accesses[0][0].device).synchronize()


def failure_in(error: BaseException | None) -> BaseException | None:
    """Returns None for an exit with status 0, and for any other exit the error that caused it."""
    if not isinstance(error, SystemExit):
        return error
    return None if error.code in (None, 0) else error.__context__ or error
