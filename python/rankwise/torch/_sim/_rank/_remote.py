"""Stands for `_core.Rank` in a rank's process, and hands each call to the simulator in the parent.

The simulator works on copies of the tensors in the arena. A storage that calls are using has one
copy there, so that two tensors overlap in the arena exactly if they do in the process.
"""

import ctypes
import mmap
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from rankwise import BackendError, Error, UsageError, _core
from rankwise._core import Kind, Op
from rankwise.torch._util._text import dtype_name

from .._protocol import Extent, connect, receive
from ._addresses import capacity_for

if TYPE_CHECKING:
    from ._member import Member


class Group(NamedTuple):
    number: int
    own_place: int
    size: int


class Copy(NamedTuple):
    """One of a call's tensors, and where it lies in the arena."""

    tensor: Tensor
    address: int
    is_read: bool
    is_written: bool


@dataclass(eq=False)
class Handle:
    number: int
    copies: list[Copy]  # It is emptied once the results are back.
    on_gpu: bool
    dropped: deque[int] = field(repr=False)
    replayed: "Handle | None" = None  # For a call in a graph, its handle in the latest replay.

    def __del__(self) -> None:
        self.dropped.append(self.number)


@dataclass
class _Mirror:
    address: int
    capacity: int
    uses: int = 0


class RemoteRank:
    def __init__(self, member: "Member", rank: int, size: int) -> None:
        """The member's records, and its commands for the GPU, go ahead of each request."""
        settings = member.settings
        self.world = Group(0, rank, size)
        self.requests = 0
        self._rank = rank
        self._timeout_ns = settings.timeout_ns
        # A call whose root is not played leaves its output as it is.
        self._has_absent_ranks = bool(settings.play)
        self._addresses = member.addresses
        self._commands = member.commands
        self._records = member.records
        self._dropped = deque[int]()  # A Handle's destructor adds to it, on any thread.
        self._mirrors: dict[object, _Mirror] = {}  # By storage.
        self._mirrored: dict[int, list[object]] = {}  # The storages of each host call in flight.
        self._lock = threading.RLock()
        self._unusable = ""
        with open(_core.make_memory_file(), "r+b") as file:
            file.truncate(settings.arena_bytes)
            self._arena = mmap.mmap(file.fileno(), 0)
            self._connection = connect(settings, "join", rank, size, settings.spawns)
            socket.send_fds(self._connection, [b"1"], [file.fileno()])
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._arena))
        if isinstance(answer := receive(self._connection), Error):
            raise answer

    def request(self, method: str, *arguments: object) -> Any:
        if self._unusable:
            raise UsageError(self._unusable, [self._rank])
        # From Python 3.13 on, the fork of a thread other than the main one is not told of signals.
        ctypes.pythonapi.PyErr_CheckSignals()
        with self._lock:
            self.requests += 1
            return self._exchange(_drain(self._commands), _drain(self._dropped), method, arguments)

    def send_records(self) -> None:
        """Sends the records now, unless another thread is within a request."""
        if not self._unusable and self._lock.acquire(blocking=False):
            try:
                self._exchange([], [], "flush", ())
            finally:
                self._lock.release()

    def _exchange(self, *request: object) -> Any:
        message = pickle.dumps((_drain(self._records), *request))
        answer = _core.exchange_messages(self._connection.fileno(), message)
        if answer is None:
            raise BackendError("the simulator has ended")
        result, error = pickle.loads(answer)
        if error is not None:
            raise error
        return result

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """The methods that take only plain values, such as `now_ns`."""
        if not hasattr(_core.Rank, method):
            raise AttributeError(method)
        return lambda *arguments: self.request(method, *arguments)

    def group(self, key: int, name: str, members: Sequence[int]) -> Group:
        return Group(
            self.request("group", key, name, members), members.index(self._rank), len(members)
        )

    def submit(self, group: Group, *arguments: Any) -> Handle | None:
        *call, blocking, timeout_ns = arguments
        storages: list[object] = []
        sent, copies = self._copy_in(group, lambda tensor: self._mirror(tensor, storages), *call)
        try:
            number = self.request("submit", group.number, sent, blocking, timeout_ns)
            self._copy_out(copies)  # Unless the call has blocked, its outputs hold poison.
        except BaseException:
            self._release(storages)
            raise
        if number is None:
            self._release(storages)
            return None
        self._mirrored[number] = storages
        return Handle(number, copies, False, self._dropped)

    def wait(self, handle: Handle, timeout_ns: int) -> None:
        self._show_writes(handle)
        self.request("wait", handle.number, timeout_ns)
        self._finish(handle)

    def test(self, handle: Handle, timeout_ns: int) -> bool:
        self._show_writes(handle)
        if finished := bool(self.request("test", handle.number, timeout_ns)):
            self._finish(handle)
        return finished

    def senders(self, group: Group) -> list[int]:
        return list(self.request("senders", group.number, self._timeout_ns))

    def fail(self, reason: str) -> None:
        self._commands.clear()
        self.request("fail", reason)

    def close(self, timeout_ns: int) -> None:
        self._commands.clear()
        try:
            self.request("close")
        finally:
            self.disconnect("the simulated world has ended")

    def disconnect(self, why: str) -> None:
        self._unusable = why
        self._connection.close()

    def _copy_in(
        self,
        group: Group,
        locate: Callable[[Tensor], int],
        kind: Kind,
        source: Tensor | None,
        target: Tensor | None,
        op: Op,
        peer: int,
        *rest: object,
        has_data: bool = True,
    ) -> tuple[tuple[object, ...], list[Copy]]:
        """Puts a call's input into the arena, and returns the call as the simulator takes it."""
        is_root = peer == group.own_place
        receives = kind is Kind.RECV or (kind is Kind.BROADCAST and not is_root)
        updates = kind is Kind.ALLREDUCE or (kind is Kind.REDUCE and is_root)
        copies: list[Copy] = []

        def extent(tensor: Tensor | None, is_read: bool, is_written: bool) -> Extent | None:
            if tensor is None:
                return None
            copy = Copy(tensor, locate(tensor) if tensor.numel() else 0, is_read, is_written)
            copies.append(copy)
            if has_data and (is_read or self._has_absent_ranks):
                self._write(copy)
            return tensor.numel(), dtype_name(tensor.dtype), copy.address

        extents = extent(source, not receives, receives or updates), extent(target, False, True)
        return (kind.value, *extents, op.value, peer, *rest), copies

    def _write(self, copy: Copy) -> None:
        ctypes.memmove(self._base + copy.address, _pointer(copy.tensor), copy.tensor.nbytes)

    def _copy_out(self, copies: list[Copy]) -> None:
        for tensor, address, _, is_written in copies:
            if is_written:
                ctypes.memmove(_pointer(tensor), self._base + address, tensor.nbytes)

    def _show_writes(self, handle: Handle) -> None:
        """The simulator finds a write to a host tensor in flight by comparing its bytes."""
        if not handle.on_gpu:
            for copy in handle.copies:
                self._write(copy)

    def _finish(self, handle: Handle) -> None:
        copies, handle.copies = handle.copies, []
        self._copy_out(copies)
        self._release(self._mirrored.pop(handle.number, []))

    def _mirror(self, tensor: Tensor, storages: list[object]) -> int:
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if (mirror := self._mirrors.get(key)) is None:
            capacity = capacity_for(storage.nbytes())
            mirror = self._mirrors[key] = _Mirror(self._addresses.take(capacity), capacity)
        mirror.uses += 1
        storages.append(key)
        return mirror.address + int(tensor.storage_offset()) * tensor.itemsize

    def _release(self, storages: list[object]) -> None:
        for key in storages:
            mirror = self._mirrors[key]
            mirror.uses -= 1
            if not mirror.uses:
                self._addresses.give_back(mirror.address, self._mirrors.pop(key).capacity)


def _pointer(tensor: Tensor) -> int:
    """Refuses a tensor whose storage has shrunk during its call, as when FSDP frees it."""
    end = (int(tensor.storage_offset()) + tensor.numel()) * tensor.itemsize
    if tensor.numel() and end > tensor.untyped_storage().nbytes():
        raise UsageError("the storage of a call's tensor was freed before the call had ended")
    return tensor.data_ptr()


def _drain(queue: deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]
