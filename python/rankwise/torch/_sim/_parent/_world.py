"""A simulated world in the parent. For each rank, a thread makes the calls of its process."""

import itertools
import mmap
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from rankwise import Error, UsageError, _core
from rankwise.torch._checks._checker import Checker
from rankwise.torch._checks._order import StartedCall

from .._prediction import RankPrediction
from .._protocol import Extent, receive, send
from .._store import Values
from ._recorder import Recorder

RecordTaker = Checker | Recorder
_storage_at = torch._C._construct_storage_from_data_pointer
_CHANGES_TO_A_STORE = ("__setitem__", "append", "add", "compare_set", "pop")


class World:
    def __init__(self, config: _core.Config, taker: RecordTaker) -> None:
        self.taker = taker
        self.size = config.world_size or 1
        played = sorted(config.play) or range(self.size)
        self.natives = dict(zip(played, _core.connect(config), strict=True))
        self.predictions: dict[int, RankPrediction] = {}
        self.stores = defaultdict[object, Values](Values)
        self.cause: Error | None = None  # Why it failed first.
        self._ends_ns = dict.fromkeys(played, 0)
        self._timeout_ns = config.timeout_ns
        self._stuck_after_ns = config.stuck_after_ns
        self.is_complete = threading.Event()  # No rank is absent any more.
        self._absent = set(played)
        self._lock = threading.Lock()

    @property
    def end_ns(self) -> int:
        return max(self._ends_ns.values())

    def admit(self, rank: int, arena: int) -> "ServedRank":
        memory = mmap.mmap(arena, 0)
        with self._lock:
            if rank not in self._absent:
                raise UsageError(
                    f"two processes have called init_process_group as rank {rank}", [rank]
                )
            self._absent.remove(rank)
            if not self._absent:
                self.is_complete.set()
        return ServedRank(self, rank, memory)

    def watch_start(self) -> None:
        """Warns of absent ranks, and then gives up on them.

        It counts real time, since nothing tells whether the script will still start a process.
        """
        if not self.is_complete.wait(min(self._stuck_after_ns, self._timeout_ns) / 1e9):
            with self._lock:
                ranks = ", ".join(map(str, sorted(self._absent)))
            print(
                f"rankwise: no process has called init_process_group as rank {ranks} yet",
                file=sys.stderr,
            )
            if not self.is_complete.wait(self._timeout_ns / 1e9):
                self.give_up_on_absent()

    def give_up_on_absent(self) -> None:
        with self._lock:
            absent, self._absent = self._absent, set()
            self.is_complete.set()
        why = "no process called init_process_group as that rank"
        with ThreadPoolExecutor(len(absent) or 1) as pool:  # Each close waits for the others.
            list(pool.map(lambda rank: self.close(rank, why), absent))

    def close(self, rank: int, failure: str | None = None) -> Error | None:
        native = self.natives[rank]
        if failure is not None:
            native.fail(failure)
        self._ends_ns[rank] = native.now_ns()
        try:
            native.close(self._timeout_ns)
        except Error as error:
            self.cause = error
        return self.cause


class ServedRank:
    """Its public methods are those of `RemoteRank`, with numbers for groups and handles."""

    def __init__(self, world: World, rank: int, arena: mmap.mmap) -> None:
        self._world = world
        self._rank = rank
        self._native = world.natives[rank]
        self._arena = arena  # It stays mapped as long as the rank is served.
        self._base = torch.frombuffer(arena, dtype=torch.uint8, count=1).data_ptr()
        self._groups = [self._native.world]
        self._members = [(-1, list(range(world.size)))]  # Each group's key and members.
        self._order = world.taker.order
        self._started: dict[int, list[StartedCall]] = {}  # By the handle.
        self._handles: dict[int, _core.Handle] = {}
        self._numbers = itertools.count()
        self._closed = False

    def serve(self, connection: socket.socket, explain_exit: Callable[[], str | None]) -> None:
        with connection:
            while not self._closed and (request := receive(connection)):
                send(connection, self._answer(*request))
        if not self._closed:
            self._world.close(self._rank, explain_exit())
        self._handles.clear()  # Before the world's end, that would wait for their calls.

    def _answer(
        self,
        records: list[object],
        commands: list[Any],
        dropped: list[int],
        method: str,
        arguments: tuple[Any, ...],
    ) -> tuple[object, Exception | None]:
        try:
            if records:
                self._world.taker.take(self._rank, records)
            for handle in dropped:
                del self._handles[handle]
                self._end(handle)
            if commands:
                self._native.run_on_gpu(self._base, commands)
            function = getattr(self, method, None) or getattr(self._native, method)
            return function(*arguments), None
        except Exception as error:
            if not isinstance(error, UsageError):
                self._world.taker.note_failure(self._rank)
            return None, error

    def flush(self) -> None:
        """The request carries only records, or commands for the GPU."""

    def group(self, key: int, name: str, members: list[int]) -> int:
        self._groups.append(self._native.group(key, name, members))
        self._members.append((key, members))
        return len(self._groups) - 1

    def submit(self, group: int, call: tuple[Any, ...], *rest: Any) -> int | None:
        return self._submit(group, [call], self._native.submit, *self._call(*call), *rest)

    def submit_on_gpu(self, group: int, calls: list[tuple[Any, ...]], *rest: Any) -> int | None:
        batch = [self._call(*call) for call in calls]
        return self._submit(group, calls, self._native.submit_on_gpu, batch, *rest)

    def wait(self, handle: int, timeout_ns: int) -> None:
        self._native.wait(self._handles[handle], timeout_ns)
        self._end(handle)

    def test(self, handle: int, timeout_ns: int) -> bool:
        if has_finished := self._native.test(self._handles[handle], timeout_ns):
            self._end(handle)
        return has_finished

    def wait_on_stream(self, handle: int, *rest: Any) -> None:
        self._native.wait_on_stream(self._handles[handle], *rest)
        self._end(handle)

    def senders(self, group: int, timeout_ns: int) -> list[int]:
        self._native.let_others_run(timeout_ns)
        return self._native.senders(self._groups[group])

    def have_fired(self, events: list[int]) -> list[bool]:
        """The other ranks first come as far as this one, so that the clock alone decides."""
        self._native.idle_ns(1)
        self._native.let_others_run(2**60)
        return [self._native.event_has_fired(event) for event in events]

    def report(self, prediction: RankPrediction) -> None:
        self._world.predictions[self._rank] = prediction

    def use_store(self, store: object, delay_ns: int, method: str, *arguments: object) -> object:
        """No two ranks use a store in the same nanosecond, so the clock alone gives their order."""
        earliest = self._native.now_ns() + delay_ns
        self._native.idle_ns(delay_ns + (self._rank - earliest) % self._world.size)
        self._native.let_others_run(2**60)
        keys: Any = arguments[0] if method == "get_all" else arguments[:1]
        for key in keys:
            self._order.acquire(self._rank, (store, key))
            if method in _CHANGES_TO_A_STORE:
                self._order.release(self._rank, (store, key))
        return getattr(self._world.stores[store], method)(*arguments)

    def close(self) -> None:
        self._closed = True
        if cause := self._world.close(self._rank):
            raise cause

    def _call(self, kind: int, source: Any, target: Any, op: int, *rest: Any) -> tuple[Any, ...]:
        return _core.Kind(kind), self._capsule(source), self._capsule(target), _core.Op(op), *rest

    def _capsule(self, extent: Extent | None) -> object:
        if extent is None:
            return None
        count, name, offset = extent
        dtype = getattr(torch, name)
        # A tensor without values lies beyond the arena, and the simulator never touches it.
        storage = _storage_at(self._base + offset, torch.device("cpu"), count * dtype.itemsize)
        return to_dlpack(torch.empty(0, dtype=dtype, device="cpu").set_(storage))

    def _submit(
        self,
        group: int,
        calls: list[tuple[Any, ...]],
        submit: Callable[..., _core.Handle | None],
        *arguments: object,
    ) -> int | None:
        started = [
            self._order.start(self._rank, *self._members[group], _core.Kind(kind), peer)
            for kind, _, _, _, peer, *_ in calls
        ]
        try:
            handle = submit(self._groups[group], *arguments)
        except UsageError:
            for call in started:
                self._order.withdraw(self._rank, call)
            raise
        self._started[number := next(self._numbers)] = started
        if handle is None:
            self._end(number)
            return None
        self._handles[number] = handle
        return number

    def _end(self, handle: int) -> None:
        for call in self._started.pop(handle, ()):
            self._order.end(self._rank, call)
