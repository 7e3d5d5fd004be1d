"""A process group without its calls: its members, its timeout, and how it hands a call on."""

# PyTorch's stubs give these methods the overloads of its own bindings.
# mypy: disable-error-code="override, assignment"

import hashlib
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import UsageError, _core
from rankwise._core import Kind
from rankwise.torch._util._private import C10D, private
from rankwise.torch._util._site import as_utf8, call_site

from . import _timeouts
from ._buffers import Buffers
from ._call import ANY_SOURCE, Call
from ._endpoint import Endpoint, failure_in
from ._gpu import _cuda, _synchronize
from ._gpu._cuda import HOST
from ._gpu._gpu_calls import Batch, GpuCalls
from ._gpu._routes import GpuInfo
from ._work import Work

CHECKPOINT_THREAD = "AsyncCheckpointExecutor"  # The name that `async_save` gives its thread.
_TRANSFERS = (Kind.SEND, Kind.RECV)


class _GpuBackend:
    """A group's backend for CUDA tensors, to which `batch_isend_irecv` hands its calls together."""

    supports_coalescing = True

    def __init__(self, group: "GroupBase") -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


class GroupBase(dist.ProcessGroup):
    # PyTorch asks these of a group's backend, which is the group itself.
    supports_coalescing = False
    supports_splitting = True

    def __init__(
        self,
        endpoint: Endpoint,
        store: dist.Store,
        members: list[int],
        name: str,
        label: str | None,
        timeout_ns: int | None,
        identity: object = None,
    ) -> None:
        """`members` count in the world. Errors show `label`, which the default group has not.

        All members must give the same `identity`, which is the name unless it is given.
        """
        rank = members.index(endpoint.rank)
        super().__init__(rank, len(members))
        self.endpoint = endpoint
        self._store = store
        self._rank = rank
        self._members = members
        self._name = name
        self._label = label
        self._timeout_ns = timeout_ns or endpoint.timeout_ns
        self._identity = identity or (endpoint.generation, name)
        self._splits = 0
        self._natives = {(0, False): endpoint.native.world} if label is None else {}
        self._key = _key_of((self._identity, members))
        self._routes: dict[_core.Group, int] = {}  # Of the collectives on CUDA tensors.
        self._coalesced: list[Work] | None = None
        self._open_batches: dict[_core.Group, Batch] = {}  # They collect the coalesced calls.

    def stand_in_for(self, backend: str) -> None:
        """The simulator has made this group in place of one of that backend."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_ns = _timeouts.given(timeout) or self.endpoint.timeout_ns

    _set_default_timeout = set_timeout  # Its name in older releases.

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> Self | None:
        """Every member calls it. `ranks` count in this group, and those outside them get None."""
        if any(not 0 <= rank < len(self._members) for rank in ranks):
            raise UsageError(f"split_group: {ranks} are not all among {len(self._members)} members")
        self._splits += 1
        if self._rank not in ranks:
            return None
        label = f"{self._label or 'world'}, split {self._splits}"
        name = group_name or f"{self._name}:split:{self._splits}"
        group = type(self)(
            self.endpoint,
            dist.PrefixStore(f"{name}/", self._store),
            [self._members[rank] for rank in ranks],
            name,
            group_desc or label,
            _timeouts.given(timeout) or self._timeout_ns,
            (self._identity, self._splits),
        )
        group.wait_for_members()
        return group

    def wait_for_members(self, timeout: timedelta | None = None) -> None:
        """A barrier that concerns no GPU."""
        self._work(self._submit(Kind.BARRIER, None, Buffers()), []).wait(timeout)

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The members meet on the host at once, and on NCCL at their first call there."""

    def get_group_store(self) -> dist.Store:
        return self._store

    def shutdown(self) -> None:
        if self._label is None:
            self.endpoint.destroy(failure_in(sys.exception()))

    def abort(self) -> None:
        self.endpoint.block(self.endpoint.native.fail, "it aborted a process group")

    def getBackendName(self) -> str:
        return "rankwise"

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._label or "default_pg"

    @property
    def _device_types(self) -> list[torch.device]:
        """monitored_barrier needs a device type, but a new group must have none.

        Otherwise PyTorch would look for a backend of that type while it registers the group.
        """
        known = private(C10D, "_world").pg_names
        return [torch.device("cpu")] if self in known else []

    def _get_backend(self, device: torch.device) -> Any:
        return _GpuBackend(self) if self.endpoint.gpu and _cuda.is_gpu(device) else self

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        calls = [call for work in works for call in work.calls]
        whole = Work(self.endpoint, calls, [], len(self._members) == 1)
        whole.parts = works
        if gpu := self.endpoint.gpu:
            whole.batches = list(dict.fromkeys(batch for work in works for batch in work.batches))
            self._open_batches.clear()
            for batch in whole.batches:
                if not batch.started:
                    gpu.start(batch)
        return whole

    def _native(self, tag: int) -> _core.Group:
        """Each tag's transfers have a group of their own in the library.

        So have the calls of `async_save`, which ranks mix with their other calls in any order.
        """
        saves = on_checkpoint_thread()
        if (tag, saves) not in self._natives:
            label = (self._label or "world") + (f", tag {tag}" if tag else "")
            label += ", async_save" if saves else ""
            key = _key_of((self._identity, self._members, tag, saves))
            made = self.endpoint.native.group(key, as_utf8(label), self._members)
            self._natives.setdefault((tag, saves), made)
        return self._natives[tag, saves]

    def _buffers(self, tensor: Tensor) -> Buffers:
        """Returns a collective's buffers. `tensor` decides whether it runs on the GPU."""
        gpu = self.endpoint.gpu
        if gpu is None or _cuda.gpu_of(tensor) == HOST:
            return Buffers()
        native = self._native(0)
        if (route := self._routes.get(native)) is None:
            gpus = self._gather_gpus(gpu.bind(tensor))
            route = self._routes[native] = gpu.routes.for_collectives(self._members, gpus)
        return Buffers(route)

    def _transfer_buffers(self, tensor: Tensor, kind: Kind, peer: int, tag: int) -> Buffers:
        gpu = self.endpoint.gpu
        if gpu is None or _cuda.gpu_of(tensor) == HOST:
            return Buffers()
        gpu.bind(tensor)
        if peer == self._rank:  # Outside a batch, the two ends may be on different streams.
            return Buffers(HOST if self._coalesced is None else gpu.routes.gpu)
        if peer == ANY_SOURCE:
            gpu.routes.require_host_for_any_source(self._members)
        if not 0 <= peer < len(self._members):
            return Buffers()
        ends = (self._rank, peer) if kind is Kind.SEND else (peer, self._rank)
        return Buffers(gpu.routes.for_transfer(f"{self._key}/{tag}/{ends}", self._members[peer]))

    def _gather_gpus(self, own: GpuInfo) -> list[GpuInfo]:
        """Returns all members' GPUs. It waits for them, as a first call on "nccl" does."""
        buffers = Buffers()
        buffers.name = "the GPU of a first call on CUDA tensors"  # A mismatch shows this.
        source = buffers.read(torch.tensor(own, device="cpu"))
        target = buffers.write(source.new_empty(len(self._members), len(own)))
        for call in self._submit(Kind.ALLGATHER, None, buffers, source, target):
            self.endpoint.wait(call)
        return [GpuInfo(*row) for row in target.tolist()]

    def _submit(
        self,
        kind: Kind,
        opts: Any,
        buffers: Buffers,
        source: Tensor | None = None,
        target: Tensor | None = None,
        peer: int = 0,
        rows: Sequence[int] = (),
        recv_rows: Sequence[int] = (),
        tag: int = 0,
    ) -> list[Call]:
        """Returns the call, or nothing if it has ended. `_work` starts one that is on the GPU."""
        timeout_ns = _timeouts.given(getattr(opts, "timeout", None)) or self._timeout_ns
        group, site, transfer = self._native(tag), call_site(), kind in _TRANSFERS
        blocking = not getattr(opts, "asyncOp", True)
        call = Call(
            group,
            kind,
            buffers,
            source,
            target,
            peer,
            rows,
            recv_rows,
            site,
            timeout_ns,
            transfer,
            blocking,
        )
        if buffers.through_host and not blocking:
            _synchronize.install()
        if transfer and peer == self._rank:
            self.endpoint.submit_to_self(call)
        elif buffers.gpu != HOST:
            return [call]
        else:
            self.endpoint.submit(call)
        if blocking and len(self._members) > 1:
            self.endpoint.end_dropped()
        return [] if blocking else [call]

    def _work(self, calls: list[Call], outputs: list[Tensor]) -> Work:
        work = Work(self.endpoint, calls, outputs, len(self._members) == 1)
        if calls and self.endpoint.gpu is not None:
            self._start_on_gpu(self.endpoint.gpu, work)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _start_on_gpu(self, gpu: GpuCalls, work: Work) -> None:
        """Moves the work's calls on the GPU into one batch, and starts that unless it coalesces."""
        calls = [call for call in work.calls if call.buffers.gpu != HOST]
        if not calls:
            return
        work.calls = [call for call in work.calls if call.buffers.gpu == HOST]
        first = calls[0]
        if first.kind is Kind.RECV:
            work.source = first.peer
        if self._coalesced is None:
            batch = Batch(first.group, first.timeout_ns, calls)
            gpu.start(batch, first.blocking)
            work.batches = () if first.blocking else (batch,)
            return
        if first.group not in self._open_batches or self._open_batches[first.group].started:
            self._open_batches[first.group] = Batch(first.group, first.timeout_ns)
        work.batches = (self._open_batches[first.group],)
        if first.is_transfer and first.peer == self._rank:
            work.calls = calls  # The endpoint pairs it with its other end.
        else:
            work.batches[0].calls += calls


def on_checkpoint_thread() -> bool:
    return threading.current_thread().name.startswith(CHECKPOINT_THREAD)


def _key_of(identity: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8])
