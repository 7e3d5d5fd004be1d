"""Lets the ranks of one attempt find each other in PyTorch's store.

The store may hold the keys of earlier attempts and earlier default groups, and torchrun's agents do
not agree on the number of an attempt. So each rank asks with a fresh random id, and reads only the
answer to that id. Rank 0 answers every id that it sees, old ones too, until each rank has confirmed
an answer of this rank 0. The keys of the answer and the confirmation are never used twice.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from ipaddress import ip_address
from typing import NamedTuple

import torch.distributed as dist

from rankwise import TimeoutError, _core

_HINT = "\nhint: only ranks of one job meet, so give each job a MASTER_PORT of its own"


class JobInfo(NamedTuple):
    address: str  # Where rank 0 listens.
    job: str  # Random, so that no rank of another job or attempt is let in.
    siblings: dict[int, int]  # The pid of each rank that has the same parent process as this one.
    nccl: bool  # Whether all ranks want CUDA tensors to run on NCCL.


class _Question(NamedTuple):
    id: str
    host: str
    parent: int
    pid: int
    nccl: bool


@contextlib.contextmanager
def rendezvous(
    store: dist.Store, config: _core.Config, rank: int, size: int, nccl: bool
) -> Iterator[JobInfo]:
    """Waits for all ranks. Rank 0 keeps its port reserved until the block ends."""
    # Two jobs with one MASTER_PORT reach the same store. The launcher's id keeps their keys apart.
    server = _tcp_store_under(store)
    job = config.find_job(server.host if server is not None else socket.gethostname())
    store, seconds = dist.PrefixStore(f"rankwise/{job}", store), config.timeout_ns / 1e9
    own = _Question(secrets.token_hex(16), socket.gethostname(), os.getppid(), os.getpid(), nccl)
    if rank != 0:
        yield _ask(store, rank, own, seconds)
        return
    # A socket that is bound, but does not listen, keeps the port for the library's.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        yield _answer(store, size, own, reservation.getsockname()[1], seconds)


def _ask(store: dist.Store, rank: int, own: _Question, seconds: float) -> JobInfo:
    store.set(f"question/{rank}", json.dumps(own))
    job = _read(store, f"answer/{own.id}", rank, seconds)
    store.set(f"confirmed/{job}/{rank}", json.dumps(own))
    address, siblings, nccl = json.loads(_read(store, f"job/{own.id}", rank, seconds))
    return JobInfo(address, job, dict(siblings), nccl)


def _read(store: dist.Store, key: str, rank: int, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    try:
        store.wait([key], timedelta(seconds=seconds))
    except RuntimeError as error:
        if time.monotonic() < deadline - 0.01:
            raise
        late = "rank 0" if key.startswith("answer") else "some other rank"
        raise TimeoutError(
            f"timeout: rank {rank} waited {seconds:g} s for {late} to call init_process_group"
            f"{_HINT}",
            [0] if key.startswith("answer") else [],
        ) from error
    return store.get(key).decode()


def _answer(store: dist.Store, size: int, own: _Question, port: int, seconds: float) -> JobInfo:
    job, members = own.id, {0: own}
    start = time.monotonic()
    while missing := [rank for rank in range(size) if rank not in members]:
        waited = time.monotonic() - start
        if waited > seconds:
            raise TimeoutError(
                f"timeout: rank 0 waited {seconds:g} s for ranks {missing} to call "
                f"init_process_group{_HINT}",
                missing,
            )
        time.sleep(min(waited / 8, 0.2))
        for rank in missing:
            if confirmed := _peek(store, f"confirmed/{job}/{rank}"):
                members[rank] = confirmed
            elif question := _peek(store, f"question/{rank}"):
                store.set(f"answer/{question.id}", job)

    host = _host_of_rank_zero(store, one_host=all(m.host == own.host for m in members.values()))
    address = f"{f'[{host}]' if ':' in host else host}:{port}"
    nccl = all(member.nccl for member in members.values())
    by_parent: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for rank, member in members.items():
        by_parent.setdefault((member.host, member.parent), []).append((rank, member.pid))
    for member in members.values():
        siblings = by_parent[member.host, member.parent]
        store.set(f"job/{member.id}", json.dumps((address, siblings, nccl)))
    return JobInfo(address, job, dict(by_parent[own.host, own.parent]), nccl)


def _peek(store: dist.Store, key: str) -> _Question | None:
    return _Question(*json.loads(store.get(key))) if store.check([key]) else None


def _tcp_store_under(store: dist.Store) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def _host_of_rank_zero(store: dist.Store, one_host: bool) -> str:
    if (server := _tcp_store_under(store)) is not None:
        return _own_address_toward(server.host, server.port)
    return "localhost" if one_host else socket.gethostname()


def _own_address_toward(host: str, port: int) -> str:
    """Returns the address from which this host reaches the store.

    The store's own address does not always lead to rank 0: the store may be on another host, or
    behind a service that forwards only one port.
    """
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as route:
                route.connect(address)  # This sends nothing.
                own = str(route.getsockname()[0])
                return host if own == address[0] or ip_address(own).is_loopback else own
    return host
