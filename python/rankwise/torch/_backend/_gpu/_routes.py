"""Decides whether calls on CUDA tensors run on NCCL or go through the host.

A rank's GPU is that of the first CUDA tensor that it passes. NCCL needs a different GPU for each
partner of a call, so all partners must learn each other's, and come to the same decision.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from rankwise import BackendError, UsageError, _core

from . import _cuda, _synchronize
from ._cuda import HOST


class GpuInfo(NamedTuple):
    identity: int  # It differs between any two GPUs that NCCL tells apart.
    nccl_version: int  # It is 0 if the rank cannot use NCCL.


class Routes:
    """A route is the index of the rank's GPU, or HOST."""

    def __init__(self, native: _core.Rank, rank: int, store: dist.Store, required: bool) -> None:
        """If NCCL is `required`, an obstacle is an error, and otherwise a warning."""
        self.gpu = HOST
        self._native = native
        self._rank = rank
        self._store = store
        self._required = required
        self._warned = False
        self._known: dict[int, GpuInfo] = {}  # By rank in the world.
        self._transfers = Counter[str]()  # Of each series that has no route yet.
        self._settled: dict[str, int] = {}

    def bind(self, tensor: Tensor) -> GpuInfo:
        """Makes the tensor's GPU the rank's, unless it has one."""
        if self.gpu == HOST:
            gpu = _cuda.gpu_of(tensor)
            try:
                identity, version = self._native.bind_gpu(gpu)
            except BackendError as error:
                self._give_up(str(error), [self._rank])
                identity, version = 0, 0
            self._known[self._rank] = own = GpuInfo(identity % 2**63, version)
            self._store.set(f"gpu/{self._rank}", f"{own.identity} {own.nccl_version}")
            self.gpu = gpu
            _synchronize.install()
        return self._known[self._rank]

    def for_collectives(self, members: list[int], gpus: list[GpuInfo]) -> int:
        self._known.update(zip(members, gpus, strict=True))
        return self._choose(members)

    def for_transfer(self, series: str, peer: int) -> int:
        """`series` names a group's transfers in one direction, alike at both ends.

        A transfer must not block, so it goes through the host unless both GPUs are known. The end
        that comes first notes in the store whether they are, and the other end follows that note.
        """
        if (route := self._settled.get(series)) is None:
            self._transfers[series] += 1
            own_note = "known" if self._look_up(peer) else "unknown"
            note = self._store.compare_set(f"{series}/{self._transfers[series]}", "", own_note)
            if note != b"known":
                return HOST
            self._look_up(peer)
            route = self._settled[series] = self._choose([self._rank, peer])
        return route

    def require_host_for_any_source(self, members: list[int]) -> None:
        if any(
            self._look_up(member) and not self._obstacle([self._rank, member])
            for member in members
            if member != self._rank
        ):
            raise UsageError(
                "NCCL has no receive without `src`. Give `src`, or pass tensors on the host, or "
                'set "backend" to "tcp" in the config, which copies CUDA tensors through the host'
            )

    def _look_up(self, rank: int) -> bool:
        if rank not in self._known and self._store.check([f"gpu/{rank}"]):
            self._known[rank] = GpuInfo(*map(int, self._store.get(f"gpu/{rank}").split()))
        return rank in self._known

    def _choose(self, ranks: list[int]) -> int:
        if obstacle := self._obstacle(ranks):
            self._give_up(*obstacle)
            return HOST
        return self.gpu

    def _obstacle(self, ranks: Iterable[int]) -> tuple[str, list[int]] | None:
        """What keeps these ranks from using NCCL together, and whom to blame."""
        owners: dict[int, int] = {}
        for rank in sorted(ranks):
            identity, version = self._known[rank]
            if not version:
                return f"rank {rank} cannot use NCCL", [rank]
            if (owner := owners.setdefault(identity, rank)) != rank:
                return f"ranks {owner} and {rank} share a GPU", [owner, rank]
            if version != self._known[first := next(iter(owners.values()))].nccl_version:
                return f"ranks {first} and {rank} have different versions of NCCL", [first, rank]
        return None

    def _give_up(self, reason: str, ranks: list[int]) -> None:
        if self._required:
            raise BackendError(f'the config asks for "nccl", but {reason}', ranks)
        if not self._warned:
            self._warned = True
            print(
                f"rankwise: warning: rank {self._rank} copies CUDA tensors through the host, "
                f"because {reason}",
                file=sys.stderr,
            )
