"""The streams and events of virtual GPUs."""

# mypy: disable-error-code="override"

import itertools
from collections import defaultdict
from typing import Any, Self

import torch
from torch._C import Event as _HostEvent
from torch._C import Stream as _HostStream

from rankwise._core import GpuAction
from rankwise.torch._util._site import call_site

from .. import _commands

CUDA = 1  # The number of its device type.
_POOL_SIZE = 32  # PyTorch hands out a GPU's streams of one priority in turn.
_pools = defaultdict[tuple[int, bool], list[int]](list)
_turns = defaultdict[tuple[int, bool], Any](itertools.count)


def _is_host(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type != "cuda"


def _index_of(device: Any) -> int:
    torch.cuda.init()
    return _commands.index_of(torch.device(device) if isinstance(device, str) else device)


class Stream(_HostStream):
    """It takes the place of torch.cuda.Stream and of torch.Stream."""

    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        if _is_host(device):
            return _HostStream(device)
        if not identity:
            gpu = _index_of(device)
            pool, turn = _pools[gpu, priority < 0], next(_turns[gpu, priority < 0]) % _POOL_SIZE
            if turn == len(pool):
                pool.append(_commands.new_stream(gpu))
            identity = {"stream_id": pool[turn], "device_index": gpu, "device_type": CUDA}
        stream = super().__new__(cls, **identity)
        stream.priority = priority
        return stream

    def __init__(self, *_: object, **__: object) -> None:
        self._contexts: list[Any] = []

    def __enter__(self) -> Self:
        self._contexts.append(torch.cuda.stream(self))  # type: ignore[arg-type]
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts.pop().__exit__(*exception)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.stream_id:#x}>"

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    native_handle = cuda_stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def is_capturing(self) -> bool:
        return _commands.capture is not None

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        _commands.wait_for_stream(self.stream_id, stream.stream_id)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        """A loop of queries must ask about one event, so that the simulator sees that it polls."""
        event, count = _last_queried.get(self.stream_id, (None, -1))
        if event is None or count != _commands.queued:
            event = self.record_event()
        done = event.query()
        _last_queried[self.stream_id] = event, _commands.queued
        return done

    def synchronize(self) -> None:
        _commands.await_values(self.stream_id)


class Event:
    """It takes the place of torch.cuda.Event and of torch.Event."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if _is_host(args[0] if args else kwargs.get("device")):
            return _HostEvent(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, first: Any = None, *_: Any, enable_timing: bool = False, **__: Any) -> None:
        """`first` is torch.cuda.Event's `enable_timing`, or torch.Event's device."""
        self.cuda_event = self.event_id = _commands.new_event()
        self.device: torch.device | None = None  # It is set by the first record.
        self._has_timing = enable_timing or first is True

    def __del__(self) -> None:
        if self.device is not None:
            _commands.queue_in_destructor(GpuAction.DROP_EVENT, event=self.event_id)

    def record(self, stream: Any = None) -> None:
        stream = stream or torch.cuda.current_stream()
        self.device = stream.device
        _commands.queue(GpuAction.RECORD, stream.stream_id, self.event_id)

    def wait(self, stream: Any = None) -> None:
        stream = stream or torch.cuda.current_stream()
        self.device = self.device or stream.device
        _commands.queue(GpuAction.WAIT, stream.stream_id, self.event_id)

    def query(self) -> bool:
        if self.device is None:
            return True
        _commands.require_no_capture()
        return bool(_commands.request("event_is_done", self.event_id, *call_site(), otherwise=True))

    def synchronize(self) -> None:
        if self.device is not None:
            _commands.require_no_capture()
            _commands.queue(GpuAction.SYNCHRONIZE_EVENT, event=self.event_id)
            _commands.member.flush()

    def elapsed_time(self, end: "Event") -> float:
        if not (self._has_timing and end._has_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.device is None or end.device is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        times = [_commands.request("event_time_ns", e.event_id, otherwise=0) for e in (self, end)]
        return float(times[1] - times[0]) / 1e6


_last_queried: dict[int, tuple[Event | None, int]] = {}  # With `_commands.queued` at that time.
