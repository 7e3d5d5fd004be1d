"""Simulated ranks are threads that take turns, so that each can have the process to itself."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import UsageError, _core
from ._endpoint import Endpoint, T

_RANK = "_rankwise_rank"  # An attribute of threads.


class Slot(NamedTuple):
    """Some of the process's state. What `load` gets is never changed, and may come twice."""

    save: Callable[[], Any]
    load: Callable[[Any], object]


class Interrupted(KeyboardInterrupt):
    """Unwinds the ranks of a simulation that was stopped from outside."""


class Turns:
    """Swaps the state when the turn passes to another rank."""

    def __init__(self, slots: Sequence[Slot], before_leaving: Callable[[], None]) -> None:
        self.holder: SimulatedRank | None = None
        self.count = 0
        self.stopped = False
        self._slots = slots
        self._before_leaving = before_leaving
        self._lock = threading.Lock()
        self._loaded: SimulatedRank | None = None
        self._saved: dict[SimulatedRank | None, list[Any]] = {None: self._save()}

    def take(self, rank: "SimulatedRank") -> None:
        self._lock.acquire()
        self.holder = rank
        self.count += 1
        if self.stopped:
            raise Interrupted
        self._switch_to(rank)

    def give_up(self) -> None:
        self._before_leaving()
        self.holder = None
        self._lock.release()

    def stop(self) -> None:
        """Gives the process its own state back."""
        self.stopped = True
        self._switch_to(None)

    def _switch_to(self, rank: "SimulatedRank | None") -> None:
        if rank is self._loaded:
            return
        if self._loaded is not None:
            self._saved[self._loaded] = self._save()
        self._loaded = rank
        for slot, value in zip(self._slots, self._saved.get(rank, self._saved[None]), strict=True):
            slot.load(value)

    def _save(self) -> list[Any]:
        return [slot.save() for slot in self._slots]


class SimulatedRank(Endpoint):
    def __init__(self, native: _core.Rank, rank: int, size: int, turns: Turns) -> None:
        super().__init__(native)
        self.rank = rank
        self.size = size
        self.thread: threading.Thread | None = None
        self.variables: dict[bytes, bytes] = {}  # Its os.environ.
        self.torch_world: object = None
        self.exit_calls: list[functools.partial[object]] = []
        self.default_group_is_ours = False  # simulate() made it, so the program may make another.
        self._turns = turns

    def has_turn(self) -> bool:
        """False in the threads that it has started."""
        return threading.current_thread() is self.thread and self._turns.holder is self

    def block(self, function: Callable[..., T], *arguments: object) -> T:
        if threading.current_thread() is not self.thread:
            raise UsageError(
                f"rank {self.rank} made a call from a thread that it started, or another rank used "
                "its group; a simulated rank makes its calls itself",
                [self.rank],
            )
        if not self.has_turn():
            return function(*arguments)
        self._turns.give_up()
        try:
            return function(*arguments)
        finally:
            self._turns.take(self)

    def sleep(self, seconds: float, really_sleep: Callable[[float], None]) -> None:
        """Sleeps on both clocks, while the others go on."""

        def on_both_clocks() -> None:
            really_sleep(seconds)
            self.native.elapse_ns(max(round(seconds * 1e9), 1000))
            self.native.let_others_run()

        self.block(on_both_clocks)


def this_rank() -> SimulatedRank | None:
    """The simulated rank that this thread is, or that started it."""
    return getattr(threading.current_thread(), _RANK, None)


def adopt(thread: threading.Thread, rank: SimulatedRank | None) -> None:
    setattr(thread, _RANK, rank)
