"""Queues commands for the virtual GPU, and knows each thread's current GPU and streams.

The commands go to the simulator ahead of the rank's next request. A rank that uses several GPUs has
one virtual GPU for all of them, with separate streams for each.
"""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankwise._core import GpuAction, KernelModel
from rankwise.torch._sim._rank._member import Member
from rankwise.torch._util._site import call_site

_MOST_QUEUED = 4096

member: Member
queued = 0  # Counts the commands.
kernel_seconds = 0.0  # The time of all kernels so far.
# The host's time for an operator that launches a kernel, and for one that launches none.
operator_seconds = view_seconds = 0.0
backward_seconds = 0.0  # What it takes for a backward pass besides.
_host_seconds = 0.0  # What the host has taken since the last command.
# While a graph is captured, the functions that will replay it.
capture: list[Callable[[], object]] | None = None
_default_streams: dict[int, int] = {}
_streams: dict[int, list[int]] = {}  # All that each GPU has.
_stream_numbers = itertools.count()
_event_numbers = itertools.count(1)


class _Current(threading.local):
    def __init__(self) -> None:
        self.gpu = 0
        self.is_replaying = False  # It replays a graph, for whose kernels the host takes no time.
        self.is_indexing = False  # The thread is within `tensor[index] = value`.
        self.streams: dict[int, int] = {}


current = _Current()


def install(own: Member, model: KernelModel) -> None:
    global member, operator_seconds, view_seconds, backward_seconds
    member, backward_seconds = own, model.host_backward_us / 1e6
    operator_seconds, view_seconds = model.host_operator_us / 1e6, model.host_view_us / 1e6
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # It was about the machine's own GPUs.


def visible_gpus() -> list[int]:
    """The node's GPUs that the process sees, in the order of its indices."""
    settings = member.settings
    count = settings.size if settings.spawns else min(settings.size, settings.ranks_per_node)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(range(count))
    names = (name.strip() for name in listed.split(","))
    return list(map(int, itertools.takewhile(lambda n: n.isdigit() and int(n) < count, names)))


def as_device(device: Any) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def index_of(device: torch.device | int | None) -> int:
    index = device.index if isinstance(device, torch.device) else device
    if index is None or index < 0:
        return current.gpu
    if index not in _streams and index >= torch.cuda.device_count():
        raise RuntimeError(
            f"CUDA error: invalid device ordinal: there is no cuda:{index} among "
            f"{torch.cuda.device_count()} GPUs"
        )
    return index


def queue(
    action: GpuAction,
    stream: int = 0,
    event: int = 0,
    name: str = "",
    accesses: Sequence[object] = (),
    seconds: float = 0.0,
) -> None:
    global queued, kernel_seconds, _host_seconds
    queued += 1
    kernel_seconds += seconds
    host, _host_seconds = _host_seconds, 0.0
    command = host, action._value_, stream, event, name, accesses, seconds, *call_site()
    member.commands.append(command)
    if len(member.commands) >= _MOST_QUEUED:
        member.flush()


def queue_in_destructor(
    action: GpuAction, stream: int = 0, event: int = 0, accesses: Sequence[object] = ()
) -> None:
    """A destructor may run within a request, and so must not make one."""
    member.commands.append((0.0, action._value_, stream, event, "", accesses, 0.0, "", 0))


def take_host_time(seconds: float) -> None:
    """It passes on the clock ahead of the next command or request."""
    global _host_seconds
    if not current.is_replaying:
        _host_seconds += seconds


def queue_host_time() -> None:
    global _host_seconds
    if _host_seconds:
        host, _host_seconds = _host_seconds, 0.0
        member.commands.append((host, GpuAction.ELAPSE._value_, 0, 0, "", (), 0.0, "", 0))


def discard() -> None:
    """The rank leaves its world."""
    global _host_seconds
    _host_seconds = 0.0
    member.commands.clear()


def request(method: str, *arguments: object, otherwise: object) -> Any:
    return member.rank.remote.request(method, *arguments) if member.rank else otherwise


def default_stream(gpu: int) -> int:
    if gpu not in _default_streams:
        _default_streams[gpu] = _add_stream(gpu)
    return _default_streams[gpu]


def new_stream(gpu: int) -> int:
    default_stream(gpu)
    return _add_stream(gpu)


def current_stream(gpu: int) -> int:
    return current.streams.get(gpu) or default_stream(gpu)


def all_streams() -> list[int]:
    return [stream for streams in _streams.values() for stream in streams]


def is_in_use(gpu: int) -> bool:
    return gpu in _streams


def new_event() -> int:
    return next(_event_numbers)


def wait_for_stream(waiter: int, awaited: int) -> None:
    if waiter != awaited:
        queue(GpuAction.RECORD, awaited)  # The event 0 serves all such waits.
        queue(GpuAction.WAIT, waiter)


def synchronize_stream(stream: int) -> None:
    require_no_capture()
    queue(GpuAction.SYNCHRONIZE_STREAM, stream)


def await_values(stream: int) -> None:
    """The program is about to use the stream's values, so it hears of the races so far.

    It has those values already. If it waited for the clock too, ranks would compute one at a time.
    """
    require_no_capture()
    member.flush()
    synchronize_stream(stream)


def synchronize() -> None:
    """The host waits for all the rank's streams and calls."""
    require_no_capture()
    if member.rank:
        member.rank.wait_for_gpu_calls()
    member.flush()


def require_no_capture() -> None:
    if capture is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _add_stream(gpu: int) -> int:
    _streams.setdefault(gpu, []).append(stream := next(_stream_numbers))
    queue(GpuAction.MAKE_STREAM, stream)
    return stream
