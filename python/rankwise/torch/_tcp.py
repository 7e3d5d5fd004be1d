"""Joins a TCP world, whose address the ranks learn from PyTorch's store."""

import contextlib
import multiprocessing.util
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist

from .. import Error, UsageError, _core
from ._endpoint import Endpoint, T, failure_in

_LONGEST = timedelta(days=365)


class TcpEndpoint(Endpoint):
    def __init__(self, native: _core.Rank) -> None:
        super().__init__(native)
        self._told = False  # The program has had the world's error, and may have handled it.
        # Unlike atexit's, this runs at the end of a multiprocessing child too, and not in a fork.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    def block(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return function(*arguments)
        except Error as error:
            self._told |= not isinstance(error, UsageError)
            raise

    def destroy(self, error: BaseException | None) -> None:
        self._at_exit.cancel()
        with contextlib.suppress(Error) if error or self._told else contextlib.nullcontext():
            try:
                super().destroy(error)
            finally:
                self.close(error)

    def _exit(self) -> None:
        try:
            self.destroy(failure_in(sys.exception() or getattr(sys, "last_value", None)))
        except Error:  # Python would print it, and still exit with status 0.
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Endpoint:
    file = os.environ.get("RANKWISE_CONFIG")
    config = _core.Config.load(file) if file else _core.Config.parse("{}")
    timeout_ns = round(min(timeout, _LONGEST).total_seconds() * 1e9)
    config.timeout_ns = min(config.timeout_ns, timeout_ns) if file else timeout_ns
    config.backend, config.device, config.rank, config.world_size = "tcp", "cpu", rank, size
    with contextlib.ExitStack() as stack:
        config.address = config.address or stack.enter_context(_address(store, rank, size))
        return TcpEndpoint(_core.connect(config)[0])


@contextlib.contextmanager
def _address(store: dist.Store, rank: int, size: int) -> Iterator[str]:
    # torchrun's store outlives a restart, and any store may outlive a default group.
    key = f"rankwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    key += f"/{(store.add(key, 1) - 1) // size}"
    store.set(f"{key}/host/{rank}", socket.gethostname())
    if rank != 0:
        yield store.get(key).decode()
        return
    host = _host_of_rank_zero(store, [f"{key}/host/{other}" for other in range(size)])
    # A socket that is bound, but does not listen, keeps the port for the library's.
    with socket.socket() as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("", 0))
        address = f"{f'[{host}]' if ':' in host else host}:{keeper.getsockname()[1]}"
        store.set(key, address)
        yield address


def _host_of_rank_zero(store: dist.Store, keys_of_hosts: list[str]) -> str:
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    if isinstance(inner, dist.TCPStore):
        return inner.host
    one_host = len({store.get(key) for key in keys_of_hosts}) == 1
    return "localhost" if one_host else socket.gethostname()
