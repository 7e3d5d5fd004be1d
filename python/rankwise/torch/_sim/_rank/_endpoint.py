"""The endpoint of a simulated rank."""

import contextlib
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from time import sleep as really_sleep
from typing import cast

from torch import Tensor

from rankwise import Error, RaceError, _core
from rankwise.torch import _observe
from rankwise.torch._backend import _timeouts
from rankwise.torch._backend._call import Call
from rankwise.torch._backend._endpoint import Endpoint, failure_in
from rankwise.torch._backend._group_base import on_checkpoint_thread
from rankwise.torch._util._site import call_site

from .._protocol import Settings
from .._store import Store
from . import _in_flight, _saves
from ._caller import Caller, caller_of_call
from ._group import SimulatedGroup
from ._race_check import RaceCheck
from ._remote import RemoteRank

_LONGEST_PAUSE_NS = 20_000_000


class SimulatedRank(Endpoint):
    finds_races = True
    group_class = SimulatedGroup

    def __init__(
        self,
        remote: RemoteRank,
        settings: Settings,
        rank: int,
        size: int,
        on_leave: Callable[["SimulatedRank", bool], None],
    ) -> None:
        super().__init__(cast(_core.Rank, remote), rank, settings.timeout_ns)
        self.remote = remote
        self.size = size
        self.lock = threading.RLock()
        self.has_left = False
        self.settings = settings
        self._on_leave = on_leave
        self._save: Future[object] | None = None  # The latest of `async_save`.
        self._save_site = ("", 0)
        self._waits_for_save = False
        self._race_checks: dict[Call, RaceCheck] = {}
        self._idle_since_ns = self._idle_until_ns = 0
        # A forked rank stays in its world to its end. One that a script has started leaves with
        # its default group. This runs at the end of a multiprocessing child too, unlike atexit's.
        if settings.spawns:
            self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    @staticmethod
    def lend(tensor: Tensor) -> object:
        return tensor

    def set_default_timeout(self, given_ns: int | None) -> None:
        self.timeout_ns = _timeouts.of_default_group(given_ns, self.settings.timeout_ns)

    def store(self, name: object) -> Store:
        return Store(self.remote.request, name, self.settings.timeout_ns)

    def sleep(self, seconds: float) -> None:
        """Lets that time pass on the clock, while the other ranks go on."""
        self.native.elapse_ns(max(round(seconds * 1e9), 1000))
        self.native.let_others_run(self.settings.timeout_ns)

    def start_save(self, start: Callable[[], "Future[object]"]) -> "Future[object]":
        """The save gets time to end before the rank goes on, so that the run repeats."""
        self._save, self._save_site, self._waits_for_save = Future(), call_site(), True
        try:
            self._save = start()
            futures.wait([self._save], self.settings.stuck_after_ns / 2e9)
        finally:
            self._waits_for_save = False
        return self._save

    def submit(self, call: Call) -> None:
        if call.is_transfer or self._save is None or not on_checkpoint_thread():
            super().submit(call)
            if not (call.blocking or call.ended) and caller_of_call() is Caller.PROGRAM:
                _in_flight.add(call, self.rank, self.fail)
            return
        call.site = self._save_site
        call.buffers.prepare()
        transfers = _saves.as_transfers(call)
        for transfer in transfers:
            super().submit(transfer)
        for transfer in transfers:
            self.wait(transfer)
        call.buffers.finish()
        call.ended = True

    def destroy(self, error: BaseException | None) -> None:
        if self.has_left:
            return
        if error is None:
            _observe.end_world()
        if not self.settings.spawns:
            super().destroy(error)
            return
        self._at_exit.cancel()
        with contextlib.suppress(Error) if error else contextlib.nullcontext():
            try:
                super().destroy(error)
            finally:
                self.close(error)

    def wait_for_all(self) -> None:
        super().wait_for_all()
        self.remote.request("flush")

    def close(self, error: BaseException | None) -> None:
        with contextlib.suppress(Error):  # The close reports the world's failure.
            self._on_leave(self, error is not None)
        self.has_left = True
        super().close(error)

    def _exit(self) -> None:
        with contextlib.suppress(Error):  # The simulator reports it.
            self.destroy(failure_in(sys.exception() or getattr(sys, "last_value", None)))

    def _other_threads_may_call(self, waited_ns: int) -> bool:
        if self._save is None:
            return False
        return on_checkpoint_thread() or not self._save.done()

    def _pause(self, handle: _core.Handle | None, waited_ns: int) -> None:
        if self._other_threads_may_call(waited_ns) and not self._waits_for_save:
            # The simulator cannot know when the other thread will call. So that no deadlock and no
            # timeout is declared meanwhile, the clock moves on, but no faster than real time.
            pause_ns = min(max(waited_ns // 8, 1000), _LONGEST_PAUSE_NS)
            self.native.idle_ns(pause_ns)
            really_sleep(pause_ns / 1e9)
        elif self._unmatched:
            # Testing a handle moves the clock to the next event, but an unmatched send has none.
            now = self.native.now_ns()
            if now != self._idle_until_ns:  # Otherwise the program polls in a loop of its own.
                self._idle_since_ns = now
            waited_ns = max(waited_ns, now - self._idle_since_ns)
            self.native.idle_ns(max(waited_ns // 64, 1000))
            self._idle_until_ns = self.native.now_ns()

    def _start(self, call: Call, blocking: bool = False) -> None:
        super()._start(call, blocking)
        if call.buffers.staged and not blocking:
            self._race_checks[call] = RaceCheck(call)

    def _end(self, call: Call) -> None:
        if check := self._race_checks.pop(call, None):
            try:
                check.verify(call, self.rank)
            except RaceError as error:
                self.fail(error)
        super()._end(call)

    def _forget(self, call: Call) -> None:
        super()._forget(call)
        _in_flight.remove(call)
