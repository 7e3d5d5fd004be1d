"""One rank's calls on NCCL, with the meaning that PyTorch's backend "nccl" gives them.

A call starts after the work on the current stream, and a wait makes the current stream wait. The
library gets only the tensors' addresses, so a call's tensors are kept here until its first wait.
The caching allocator gives freed memory only to later work of the stream that owns it. A wait on
the call's own stream therefore makes the tensors safe, and any other stream is recorded on them.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.cuda import Event, Stream
from torch.futures import Future

from rankwise import _core
from rankwise.torch._util._site import call_site

from .._call import Call
from .._endpoint import Endpoint
from .._queue import Queue
from . import _cuda
from ._routes import GpuInfo, Routes

_TESTS_OF_DROPPED = 2  # For each new batch. With more than one, they cannot pile up.


@dataclass(eq=False, slots=True)
class Batch:
    """Calls of one group that start together."""

    group: _core.Group
    timeout_ns: int
    calls: list[Call] = field(default_factory=list)  # It is emptied by the first wait.
    started: bool = False
    handle: _core.Handle | None = None
    has_collective: bool = False
    origin: int = 0  # The cudaStream_t on which it was made.
    ordered_stream: Stream | None = None  # The same, if it has a collective with a staged output.
    copied: Event | None = None  # It follows the copies into its outputs, if there are any.


class GpuCalls:
    has_futures = True  # Whether PyTorch's futures know the streams.
    _kept_dropped = 0  # So many dropped batches are not tested.

    def __init__(self, endpoint: Endpoint, routes: Routes) -> None:
        self.routes = routes
        self.dropped: deque[Batch] = deque()  # A Work's destructor adds to it, on any thread.
        self._endpoint = endpoint
        self._native = endpoint.native
        self._longest_timeout_ns = endpoint.timeout_ns
        self._unwaited: dict[Batch, None] = {}  # In order.
        self._batch_of: dict[Call, Batch] = {}  # For the collectives in `_queues`.
        self._queues: dict[_core.Group, Queue] = {}  # None of them is empty.
        # Each group's last collective whose own stream has not waited for it, and its capture.
        self._waited_elsewhere: dict[_core.Group, tuple[Batch, int | None]] = {}
        self._future_streams: dict[tuple[_core.Group, bool], Stream] = {}

    def bind(self, tensor: Tensor) -> GpuInfo:
        with self._endpoint.lock:
            return self.routes.bind(tensor)

    def start(self, batch: Batch, blocking: bool = False) -> None:
        """If it is `blocking`, the current stream waits for it."""
        batch.started, calls = True, batch.calls
        if not calls:  # It had only transfers to the rank itself, which are copies on this stream.
            batch.copied = _cuda.current_stream(self.routes.gpu).record_event()
            return
        batch.has_collective = not all(call.is_transfer for call in calls)
        try:
            if batch.has_collective:
                self._endpoint.end_held()
            with self._endpoint.lock:
                self._start(batch, blocking)
        finally:
            if batch.handle is None:
                batch.calls = []

    def wait(self, batch: Batch, timeout_ns: int | None = None) -> None:
        """Makes the current stream wait. With a timeout, the host waits too."""
        if not batch.started:  # The program waits within a coalescing manager.
            self.start(batch)
        with self._endpoint.lock:
            if timeout_ns and batch.handle is not None:
                self._endpoint.block(self._native.wait, batch.handle, timeout_ns)
            stream = _cuda.current_handle(self.routes.gpu)
            if batch.calls:
                if batch.has_collective:
                    self._end_collectives(batch.group, stream, last=batch)
                else:
                    self._end(batch, stream)
            elif batch.copied is not None:
                _cuda.current_stream(self.routes.gpu).wait_event(batch.copied)
            elif batch.handle is not None:
                self._wait_on_stream(batch, stream)

    def test(self, batch: Batch) -> bool:
        if not batch.started:
            self.start(batch)
        with self._endpoint.lock:
            if batch.handle is not None and not self._endpoint.block(
                self._native.test, batch.handle, batch.timeout_ns
            ):
                return False
            if batch.calls:
                self.wait(batch)
        return batch.copied is None or batch.copied.query()

    def future(self, batches: Sequence[Batch], outputs: list[Tensor]) -> "Future[list[Tensor]]":
        """It is complete at once. A stream of its own waits for the calls, so compute goes on."""
        for batch in batches:
            if not batch.started:
                self.start(batch)
        gpu, key = self.routes.gpu, (batches[0].group, batches[0].has_collective)
        if key not in self._future_streams:
            self._future_streams[key] = _cuda.new_stream(gpu)
        stream = self._future_streams[key]
        if self._native.capture_id(_cuda.current_handle(gpu)) is not None:
            stream.wait_event(_cuda.current_stream(gpu).record_event())  # It joins the capture.
        with _cuda.on_stream(stream):
            for batch in batches:
                self.wait(batch)
            return _cuda.completed_future(outputs, {*map(_cuda.gpu_of, outputs)} - {_cuda.HOST})

    def synchronize(self) -> None:
        """Blocks until all calls have ended. Only their last copies may still be queued."""
        if self.routes.gpu == _cuda.HOST:
            return
        with self._endpoint.lock:
            while self._unwaited:
                self.wait(next(iter(self._unwaited)))
            self.dropped.clear()
            self._waited_elsewhere.clear()
            self._endpoint.block(self._native.wait_for_queued_calls, self._longest_timeout_ns)

    def before_barrier(self, group: _core.Group, timeout_ns: int) -> None:
        """On "nccl", a barrier follows its group's collectives and the current stream's work."""
        if (gpu := self.routes.gpu) == _cuda.HOST:
            return
        with self._endpoint.lock:
            self._end_collectives(group, _cuda.current_handle(gpu))
            self._endpoint.block(self._native.wait_for_queued_calls, timeout_ns)
        _cuda.current_stream(gpu).synchronize()

    def forget_all(self) -> None:
        """The world has ended."""
        for calls in (self._unwaited, self._batch_of, self._queues, self._waited_elsewhere):
            calls.clear()
        self.dropped.clear()

    def _start(self, batch: Batch, blocking: bool) -> None:
        calls, group = batch.calls, batch.group
        batch.origin = stream = _cuda.current_handle(self.routes.gpu)
        self._longest_timeout_ns = max(self._longest_timeout_ns, batch.timeout_ns)
        if len(self.dropped) > self._kept_dropped:
            self._end_dropped(stream)
        if batch.has_collective and (self._queues or self._waited_elsewhere):
            self._follow_earlier_collectives(batch)
        for call in calls:
            call.buffers.prepare()
        batch.handle = self._endpoint.block(
            self._native.submit_on_gpu,
            group,
            [self._endpoint.arguments_of(call) for call in calls],
            stream,
            blocking,
            batch.timeout_ns,
        )
        if blocking:
            if batch.has_collective and self._queues:
                self._end_collectives(group, stream)
            for call in calls:
                call.buffers.finish()
            return
        self._unwaited[batch] = None
        for call in calls:
            if not call.is_transfer:
                if group not in self._queues:
                    self._queues[group] = Queue(self._endpoint.finds_races)
                self._queues[group].add(call)
                self._batch_of[call] = batch
                if call.buffers.has_last_steps:
                    batch.ordered_stream = _cuda.current_stream(self.routes.gpu)

    def _follow_earlier_collectives(self, batch: Batch) -> None:
        """The library orders a group's collectives, but not the copies before and after them."""
        queue = self._queues.get(batch.group)
        if queue and any(queue.conflicts_with(call) for call in batch.calls):
            self._end_collectives(batch.group, batch.origin)
        earlier, capture = self._waited_elsewhere.get(batch.group, (None, None))
        if (
            earlier is not None
            and any(call.buffers.copied_in for call in batch.calls)
            and capture == self._native.capture_id(batch.origin)
        ):
            self._wait_on_stream(earlier, batch.origin)

    def _end_dropped(self, stream: int) -> None:
        """Frees the tensors of finished calls for which nobody will wait."""
        if self._native.capture_id(stream) is not None:
            return
        for _ in range(min(_TESTS_OF_DROPPED, len(self.dropped))):
            batch = self.dropped.popleft()
            if batch.calls and not self.test(batch):
                self.dropped.append(batch)

    def _end_collectives(self, group: _core.Group, stream: int, last: Batch | None = None) -> None:
        while queue := self._queues.get(group):
            self._end(batch := self._batch_of[queue.oldest()], stream)
            if batch is last:
                return

    def _end(self, batch: Batch, stream: int) -> None:
        """The batch's first wait. `stream` is the current one."""
        self._wait_on_stream(batch, stream)
        calls, batch.calls = batch.calls, []
        del self._unwaited[batch]
        for call in calls:
            if self._batch_of.pop(call, None):
                self._queues[batch.group].remove(call)
        if batch.has_collective and not self._queues[batch.group]:
            del self._queues[batch.group]
        if stream != batch.origin:
            self._record_current_stream(calls)
            if batch.has_collective:
                self._waited_elsewhere[batch.group] = batch, self._native.capture_id(stream)
        if any(call.buffers.has_last_steps for call in calls):
            for call in calls:
                call.buffers.finish()
            batch.copied = _cuda.current_stream(self.routes.gpu).record_event()
            if batch.ordered_stream is not None and stream != batch.origin:
                batch.ordered_stream.wait_event(batch.copied)  # Its next collective may read them.

    def _wait_on_stream(self, batch: Batch, stream: int) -> None:
        self._endpoint.block(
            self._native.wait_on_stream, batch.handle, stream, *call_site(), batch.timeout_ns
        )

    def _record_current_stream(self, calls: list[Call]) -> None:
        stream = _cuda.current_stream(self.routes.gpu)
        for call in calls:
            for tensor in (call.source, call.target, *call.buffers.copied_out):
                if tensor is not None and _cuda.gpu_of(tensor) == self.routes.gpu:
                    _cuda.record_stream(tensor, stream)
