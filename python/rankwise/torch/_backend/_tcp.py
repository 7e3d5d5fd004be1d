"""A rank that is a process: how it joins, shares the library among its threads, and exits."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from rankwise import ConfigError, DeadlockError, Error, PeerError, UsageError, _core
from rankwise.torch._util._site import frames, origin

from . import _timeouts
from ._endpoint import Endpoint, T, failure_in
from ._gpu import _cuda
from ._gpu._gpu_calls import GpuCalls
from ._gpu._routes import Routes
from ._group import Group
from ._rendezvous import rendezvous

_DISTRIBUTED = os.path.dirname(dist.__file__)
_THREAD_START_NS = 500_000_000  # By then, a thread that was just started shows what it runs.
_LONGEST_LINGER_S = 10
_REAPING_S = 2  # torchrun looks at its processes every 0.1 s.


class TcpEndpoint(Endpoint):
    group_class = Group

    def __init__(
        self, native: _core.Rank, rank: int, timeout_ns: int, siblings: dict[int, int]
    ) -> None:
        super().__init__(native, rank, timeout_ns)
        self.lock = threading.RLock()
        self._siblings = siblings
        self._callers = weakref.WeakSet[threading.Thread]()
        self._told = False  # The program has had the world's error, and may have handled it.
        self._blamed: list[int] = []  # The pids of the siblings that caused that error.
        # Unlike atexit's, this runs at the end of a multiprocessing child too, and not in a fork.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    def block(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return function(*arguments)
        except Error as error:
            if not self._told and not isinstance(error, UsageError):
                self._told = True
                self._note_blame(error)
            raise

    def destroy(self, error: BaseException | None) -> None:
        self._at_exit.cancel()
        with contextlib.suppress(Error) if error or self._told else contextlib.nullcontext():
            try:
                super().destroy(error)
            finally:
                self.close(error)

    def _other_threads_may_call(self, waited_ns: int) -> bool:
        # The library takes a rank that waits in it for blocked, and so finds deadlocks early. That
        # is true only if no other thread of the rank can make a call.
        if threading.active_count() == 1:
            return False
        self._callers.add(threading.current_thread())
        if waited_ns < _THREAD_START_NS:
            return True
        timers = (thread for thread in threading.enumerate() if isinstance(thread, threading.Timer))
        callers = {thread.ident for thread in (*self._callers, *timers) if thread.is_alive()}
        return any(
            ident in callers or any(_may_call(frame.f_code.co_filename) for frame in frames(top))
            for ident, top in sys._current_frames().items()
            if ident != threading.get_ident()
        )

    def _pause(self, handle: _core.Handle | None, waited_ns: int) -> None:
        # In a world with NCCL, only a test or a wait finishes a call, so nothing ends the sleep.
        must_look = self._held or self._unmatched or self.gpu
        limit_ns = min(20_000 + waited_ns // 16, 5_000_000) if must_look else 20_000_000
        if handle is None:
            time.sleep(limit_ns / 1e9)
        else:
            self.native.sleep_on(handle, limit_ns)

    def fail(self, error: Error) -> NoReturn:
        self._told = True
        super().fail(error)

    def _note_blame(self, error: Error) -> None:
        if isinstance(error, PeerError | DeadlockError) and self.rank not in error.ranks:
            self._blamed = [self._siblings[rank] for rank in error.ranks if rank in self._siblings]
            multiprocessing.util.Finalize(
                None, _wait_until_reaped, (self._blamed,), exitpriority=-1
            )

    def _exit(self) -> None:
        status = 0
        try:
            self.destroy(failure_in(sys.exception() or getattr(sys, "last_value", None)))
        except Error:  # Python would print it, and still exit with status 0.
            traceback.print_exc()
            status = 1
        _wait_until_reaped(self._blamed)
        if status:
            os._exit(status)


def _may_call(file: str) -> bool:
    return origin(file) == "user" or file.startswith(_DISTRIBUTED)


def _wait_until_reaped(pids: list[int]) -> None:
    """Waits until the parent has reaped these, since a launcher blames the first rank to exit."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    deadline = time.monotonic() + _LONGEST_LINGER_S
    while pids and time.monotonic() < deadline:
        try:
            with open(f"/proc/{pids[-1]}/stat", "rb") as file:
                exited = file.read().rpartition(b") ")[2].startswith(b"Z")
        except OSError:
            pids.pop()
            continue
        if exited:  # The parent may be waiting for this rank first.
            deadline = min(deadline, time.monotonic() + _REAPING_S)
        time.sleep(0.02)
    pids.clear()


def join(store: dist.Store, rank: int, size: int, timeout_ns: int | None) -> Endpoint:
    file = os.environ.get("RANKWISE_CONFIG")
    config = _core.Config.load(file) if file else _core.Config.parse("{}")
    if config.backend not in ("", "tcp", "nccl"):
        raise ConfigError(
            f'{file}: "backend" is "{config.backend}", but PyTorch\'s backend "rankwise" runs only '
            'on TCP and NCCL. Remove the key, or set it to "tcp" or "nccl". For the simulator, run '
            "python -m rankwise simulate"
        )
    config.timeout_ns = _timeouts.of_default_group(timeout_ns, config.timeout_ns if file else None)
    config.device, config.rank, config.world_size = "cpu", rank, size
    required = config.backend == "nccl"
    wanted = required or (not config.backend and _cuda.has_gpu())
    with rendezvous(store, config, rank, size, wanted) as job_info:
        if required and not job_info.nccl:
            raise ConfigError(f'{file}: "backend" is "nccl", but not in the configs of all ranks')
        config.backend, config.binds_gpu_late = "nccl" if job_info.nccl else "tcp", job_info.nccl
        config.address, config.job = config.address or job_info.address, job_info.job
        endpoint = TcpEndpoint(_core.connect(config)[0], rank, config.timeout_ns, job_info.siblings)
    if job_info.nccl:
        own_store = dist.PrefixStore(f"rankwise/{job_info.job}", store)
        endpoint.gpu = GpuCalls(endpoint, Routes(endpoint.native, rank, own_store, required))
    return endpoint
