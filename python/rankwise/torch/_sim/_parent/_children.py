"""The processes that the simulator forks."""

import contextlib
import os
import signal
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

from rankwise import BackendError

from ._output import Output


class Children:
    def __init__(self) -> None:
        self.exits: list[Future[int]] = []  # Each one's status, which is negative for a signal.
        self._pids: list[int] = []
        self._outputs: list[Output] = []
        self._forked = threading.Event()
        self._stopped = False
        self._error: Exception | None = None

    def fork(self, labels: list[str], run: Callable[[int], NoReturn]) -> None:
        """Starts a process for each label. The label begins each line of that process's output.

        A new thread does that. OpenMP keeps a pool of workers for each thread that has computed,
        and the fork of such a thread would wait for workers that it does not have.
        """
        thread = threading.Thread(target=self._fork_all, args=(labels, run), daemon=False)
        thread.start()
        try:
            thread.join()
        finally:
            self._stopped = True
            self._forked.wait()
        if self._error is not None:
            raise BackendError(f"{len(labels)} ranks need a process each: {self._error}")

    def send_signal(self, number: int) -> None:
        for pid, ended in zip(self._pids, self.exits, strict=True):
            if not ended.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def end(self) -> None:
        self.send_signal(signal.SIGKILL)
        for ended in self.exits:
            ended.result()
        for output in self._outputs:
            output.finish()

    def _fork_all(self, labels: list[str], run: Callable[[int], NoReturn]) -> None:
        try:
            for number, label in enumerate(labels):
                if not self._stopped:
                    self._fork(number, label, run)
        except Exception as error:
            self._error = error
        finally:
            for pid, ended in zip(self._pids, self.exits, strict=True):
                threading.Thread(target=_reap, args=(pid, ended), daemon=True).start()
            for output in self._outputs:
                output.start()
            self._forked.set()

    def _fork(self, number: int, label: str, run: Callable[[int], NoReturn]) -> None:
        own = [Output(name, label) for name in ("stdout", "stderr")]
        self._outputs += own
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()  # Python 3.12 warns of the threads.
        if pid == 0:
            for output in own:
                output.use_in_child()
            for output in self._outputs:
                output.close_in_child()
            run(number)
        self.exits.append(Future())
        self._pids.append(pid)


def _reap(pid: int, ended: Future[int]) -> None:
    try:
        ended.set_result(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except ChildProcessError:  # The program ignores SIGCHLD.
        ended.set_result(0)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"its process was killed by {signal.Signals(-status).name}"
    return f"its process was killed by signal {-status}"
