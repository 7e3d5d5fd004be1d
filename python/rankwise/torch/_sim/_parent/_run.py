"""Runs a function once as every rank of a simulated world."""

import concurrent.futures
import contextlib
import importlib
import resource
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from rankwise import ConfigError, PeerError, _core
from rankwise.torch._backend._endpoint import T
from rankwise.torch._checks._checker import STEP_CHECKS, Checker
from rankwise.torch._checks._findings import Finding
from rankwise.torch._util._site import module_origin

from .. import _backups
from .._prediction import Prediction
from .._protocol import Purpose, Settings
from .._rank import _process
from ._children import Children, describe_exit
from ._recorder import Recorder
from ._server import Server

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_INTERRUPT_GRACE_S = 3
_one_at_a_time = threading.Lock()


class Run:
    def __init__(
        self,
        config: _core.Config,
        size: int,
        spawns: bool,
        label: bool = False,
        purpose: Purpose = Purpose.RUN,
        times_steps: bool = False,
    ) -> None:
        self.seconds = 0.0  # When the last rank finished, on the virtual clock.
        self.has_simulated = False
        self.was_signalled = False
        self.prediction = Prediction([])
        self.has_restored_files = False
        # Each rank that has raised or has left early, except those that the simulator has killed.
        self.failures: dict[int, BaseException] = {}
        self._config = config if purpose is Purpose.RUN else config.without_trace()
        self._size = size
        self._spawns = spawns
        self._purpose = purpose
        self._times_steps = times_steps
        # The rank of each forked process. With `spawns`, the one process is no rank.
        self._ranks = sorted(config.play) or list(range(1 if spawns else size))
        self._labels = [f"[rank {rank}] " if label else "" for rank in self._ranks]
        self._children = Children()
        self._forwarded: list[signal.Signals] = []
        self._checkers: list[Checker] = []  # One for each world.
        self._recorders: list[Recorder] = []  # They take their place in a further run.

    def run(
        self,
        main: Callable[[], T],
        forward_signals: bool = False,
        is_enough: Callable[[list[list[object]]], bool] = lambda _: False,
        limit_s: float | None = None,
    ) -> list[T]:
        """A further run is cut off once its records are enough or at the limit."""
        _allow_open_files(8 * (self._size if self._spawns else len(self._ranks)) + 256)
        cut_off = concurrent.futures.Future[None]()

        def take_records(size: int) -> Checker | Recorder:
            if self._purpose is Purpose.RUN:
                self._checkers.append(Checker(self._config, size))
                return self._checkers[-1]
            self._recorders.append(Recorder(size, is_enough, cut_off))
            return self._recorders[-1]

        with contextlib.ExitStack() as stack:
            if forward_signals:  # They must not end this process before it has restored the files.
                stack.enter_context(self._forwarding_signals())
            backups = ""
            if self._purpose is not Purpose.RUN:
                backups = tempfile.mkdtemp(prefix="rankwise-")
                stack.callback(_backups.restore, backups)
            elif self._config.device == "meta":
                backups = tempfile.mkdtemp(prefix="rankwise-")
                stack.callback(self._undo_checkpoints, backups)
            stack.callback(self._children.end)
            stack.enter_context(_one_at_a_time)
            server = stack.enter_context(Server(self._config, self._explain_exit, take_records))
            self._fork(server, main, backups)
            server.start()
            unfinished = self._wait(server, cut_off, limit_s)
            failed = self._failed_children(server)
            self.failures = self._early_exits(server) | failed
        if cut_off.done():
            return []
        self.prediction = Prediction(
            [each for world in server.worlds for _, each in sorted(world.predictions.items())]
        )
        self._raise_first_cause(server, failed, unfinished)
        self.seconds = sum(world.end_ns for world in server.worlds) / 1e9
        outcomes = [server.outcomes.get(rank) for rank in self._ranks]
        self.has_simulated = (
            bool(server.worlds) if self._spawns else any(not o or o.has_simulated for o in outcomes)
        )
        return [outcome and outcome.load_result() for outcome in outcomes]  # type: ignore[misc]

    def findings(self) -> list[Finding]:
        """Returns each finding once, although a script may repeat a mistake in several worlds."""
        return list({str(f): f for checker in self._checkers for f in checker.findings()}.values())

    def records(self) -> list[list[object]]:
        """Returns each rank's records from the last world of a further run."""
        return self._recorders[-1].records if self._recorders else []

    def _undo_checkpoints(self, backups: str) -> None:
        self.has_restored_files = _backups.restore_if_required(backups)

    def _fork(self, server: Server, main: Callable[[], object], backups: str) -> None:
        config = self._config
        settings = Settings(
            address=server.address,
            virtual=config.device in ("virtual", "meta"),
            has_values=config.device != "meta",
            spawns=self._spawns,
            size=self._size,
            play=config.play,
            ranks_per_node=config.ranks_per_node,
            seed=config.seed,
            cluster=config.cluster_json,
            timeout_ns=config.timeout_ns,
            stuck_after_ns=config.stuck_after_ns,
            purpose=self._purpose,
            checks_steps=config.device != "meta"
            and not all(config.ignores(kind, "") for kind in STEP_CHECKS),
            checks_files=not config.ignores("file-race", ""),
            times_steps=self._times_steps,
            backups=backups,
        )
        if not self._spawns:
            server.add_world(self._size)
        # The ranks share what is imported now.
        importlib.import_module("torch.distributed._symmetric_memory")
        if settings.virtual:
            importlib.import_module("rankwise.torch._virtual")
        modules = [each for each in list(sys.modules.values()) if module_origin(each) == "user"]

        def run(number: int) -> NoReturn:
            server.listener.close()
            for forwarded in self._forwarded:
                signal.signal(forwarded, signal.SIG_DFL)
            _process.run_forked(settings, self._ranks[number], main, modules)

        self._children.fork(self._labels, run)
        for ended in self._children.exits:
            ended.add_done_callback(lambda done: server.note_failure() if done.result() else None)

    def _wait(
        self, server: Server, cut_off: "concurrent.futures.Future[None]", limit_s: float | None
    ) -> bool:
        """Returns whether processes are left that did not end after another had failed.

        Those learn of the failure at their next call, but they may never make one.
        """
        exits: set[concurrent.futures.Future[Any]] = set(self._children.exits)
        try:
            while exits and not server.failure.done():
                first = concurrent.futures.FIRST_COMPLETED
                done, _ = concurrent.futures.wait({*exits, server.failure, cut_off}, limit_s, first)
                if cut_off.done() or not done:
                    return True
                exits -= done
            grace = 3 * self._config.stuck_after_ns / 1e9
            while exits := concurrent.futures.wait(exits, grace).not_done:
                if not server.terminal.locked():
                    return True
        except KeyboardInterrupt:
            # The terminal has signalled the ranks too, but a notebook or `kill` has not.
            if concurrent.futures.wait(exits, _INTERRUPT_GRACE_S / 3).not_done:
                self._children.send_signal(signal.SIGINT)
                concurrent.futures.wait(exits, _INTERRUPT_GRACE_S)
            raise
        return False

    @contextlib.contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        """Passes signals on to the ranks, as torchrun does, so that they can save a checkpoint."""

        def forward(number: int, _: object) -> None:
            self.was_signalled = True
            self._children.send_signal(number)

        handled = self._forwarded = [
            number for number in _FORWARDED if signal.getsignal(number) is signal.SIG_DFL
        ]
        for number in handled:
            signal.signal(number, forward)
        try:
            yield
        finally:
            for number in handled:
                signal.signal(number, signal.SIG_DFL)

    def _explain_exit(self, rank: int) -> str | None:
        status = self._children.exits[self._ranks.index(rank)].result()
        return describe_exit(status) if status else None

    def _early_exits(self, server: Server) -> dict[int, BaseException]:
        """A script may call os._exit(0), so by themselves these do not fail the run."""
        return {
            rank: PeerError(f"rank {rank} failed: {describe_exit(ended.result())}", [rank])
            for rank, ended in zip(self._ranks, self._children.exits, strict=False)
            if ended.done() and rank not in server.outcomes
        }

    def _failed_children(self, server: Server) -> dict[int, BaseException]:
        failed: dict[int, BaseException] = {}
        for number, ended in zip(self._ranks, self._children.exits, strict=False):
            who = "the script" if self._spawns else f"rank {number}"
            if (outcome := server.outcomes.get(number)) and outcome.error is not None:
                failed[number] = outcome.load_error()
                if not self._spawns:
                    failed[number].add_note(f"It was raised on {who}.")
            elif ended.done() and (status := ended.result()):
                ranks = [] if self._spawns else [number]
                failed[number] = PeerError(f"{who} failed: {describe_exit(status)}", ranks)
        return failed

    def _raise_first_cause(
        self, server: Server, failed: dict[int, BaseException], unfinished: bool
    ) -> None:
        world = next((world for world in server.worlds if world.cause), None)
        if world is not None and world.cause is not None:
            blamed = [rank for rank, native in world.natives.items() if native.caused_failure()]
            if not blamed:
                # A rank's own copy of the world's error has the traceback.
                copies = (error for error in failed.values() if error.args == world.cause.args)
                world.cause.__cause__ = next(copies, world.cause).__cause__
                raise world.cause
            if blamed[0] in failed and not self._spawns:
                raise failed[blamed[0]]
            if not (failed and (unfinished or self._spawns)):
                raise world.cause
        for error in failed.values():
            raise error


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > hard:
        raise ConfigError(f"this many ranks need {count} open files, but `ulimit -Hn` is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))
