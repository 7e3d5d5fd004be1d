"""Calls on the tensors of virtual GPUs. They follow the rules of those on NCCL, in `_gpu_calls`."""

# mypy: disable-error-code="override"

import os
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import BackendError
from rankwise._core import Kind
from rankwise.torch._backend._buffers import Buffers
from rankwise.torch._backend._call import ANY_SOURCE, Call
from rankwise.torch._backend._gpu._cuda import HOST
from rankwise.torch._backend._gpu._gpu_calls import GpuCalls
from rankwise.torch._backend._gpu._routes import Routes
from rankwise.torch._sim._rank import _remote
from rankwise.torch._sim._rank._endpoint import SimulatedRank
from rankwise.torch._sim._rank._group import SimulatedGroup
from rankwise.torch._sim._rank._member import Member
from rankwise.torch._util._private import wrap
from rankwise.torch._util._site import call_site

from . import _commands
from ._allocation import _memory
from ._allocation._memory import UNPLACED, Block
from ._api import _graphs
from ._meta import _values
from ._operators import _fusion, _operands

_OPERATORS_PER_CALL = 2  # The host's time to start a call, in that of operators.


def install(member: Member) -> None:
    def give_gpu(endpoint: SimulatedRank) -> None:
        endpoint.group_class = _Group
        endpoint.gpu = _GpuCalls(endpoint, cast(Routes, _Routes()))

    def wrap_model(initialize: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        """PyTorch's manual has DDP made on a side stream, and programs do not wait for that."""
        initialize(model, *args, **kwargs)
        if getattr(model, "device_type", None) == "cuda":
            torch.cuda.current_stream(model.device).synchronize()

    member.remote_class, member.on_join = _RemoteRank, give_gpu
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", wrap_model)


class _Routes:
    gpu = HOST  # That of the rank's first call. Tensors on its other GPUs are copied through it.


class _GpuCalls(GpuCalls):
    has_futures = False
    # A test that finds a call finished orders later work after it, and would hide a missing wait.
    _kept_dropped = 64

    def synchronize(self) -> None:
        super().synchronize()
        for stream in _commands.all_streams():
            _commands.synchronize_stream(stream)


class _RemoteRank(_remote.RemoteRank):
    """A GPU's tensor has its address in the arena, where its values pass during a call."""

    _moves_data = False  # Under "meta", whether the simulator moves the data of the next call.

    def request(self, method: str, *arguments: object) -> Any:
        _commands.queue_host_time()
        return super().request(method, *arguments)

    def capture_id(self, stream: int) -> int | None:
        return None if _commands.capture is None else id(_commands.capture)

    def submit_on_gpu(
        self,
        group: _remote.Group,
        calls: list[tuple[Any, ...]],
        stream: int,
        blocking: bool,
        timeout_ns: int,
    ) -> _remote.Handle | None:
        def locate(tensor: Tensor) -> int:
            if not isinstance(block := _memory.place_of(tensor), Block):  # It is unplaced.
                block = _memory.put_on_gpu(_memory.storage_of(tensor), _commands.current.gpu)
            if block.sources is not None:
                _fusion.write(block)
            _memory.note_stream(block, stream)
            return _memory.address_of(tensor, block)

        _fusion.end_chain()
        _commands.take_host_time(_OPERATORS_PER_CALL * _commands.operator_seconds)
        tensors = [tensor for call in calls for tensor in call[1:3] if tensor is not None]
        moves_data = not _values.is_on or all(map(_is_small, tensors))
        if _values.is_on and moves_data != self._moves_data:
            self.request("move_call_data", moves_data)
            self._moves_data = moves_data
        sent, copies = [], []
        for call in calls:
            arguments, own = self._copy_in(group, locate, *call, has_data=moves_data)
            sent.append(arguments)
            copies += own
        if _commands.capture is not None:
            _graphs.save(copy.tensor.untyped_storage() for copy in copies if copy.is_written)
        number = self.request("submit_on_gpu", group.number, sent, stream, blocking, timeout_ns)
        handle = None if number is None else _remote.Handle(number, copies, True, self._dropped)
        if handle is None:
            self._copy_out(copies)
        if _commands.capture is not None:
            gpu = tensors[0].get_device()

            def replay() -> None:
                current = _commands.current_stream(gpu)
                again = self.submit_on_gpu(group, calls, current, blocking, timeout_ns)
                if handle is not None:
                    handle.replayed = again

            _commands.capture.append(replay)
        return handle

    def _copy_in(
        self, *arguments: Any, has_data: bool = True
    ) -> tuple[tuple[object, ...], list[_remote.Copy]]:
        """The outputs of a call have real values only if all its tensors had them."""
        sent, copies = super()._copy_in(*arguments, has_data=has_data)
        storages = [_memory.storage_of(copy.tensor) for copy in copies] if _values.is_on else []
        if not has_data or any(storage.rankwise_values for storage in storages):
            for storage, copy in zip(storages, copies, strict=True):
                if copy.is_written:
                    _values.lose(storage)
        return sent, copies if has_data else []

    def wait_on_stream(self, handle: _remote.Handle, stream: int, *rest: object) -> None:
        self.request("wait_on_stream", handle.number, stream, *rest)
        self._finish(handle)
        if _commands.capture is not None:

            def replay() -> None:
                if handle.replayed is not None:
                    current = _commands.current_stream(_commands.current.gpu)
                    self.wait_on_stream(handle.replayed, current, *rest)

            _commands.capture.append(replay)


def _is_small(tensor: Tensor) -> bool:
    storage = _memory.storage_of(tensor)
    has_values = storage.rankwise_values is None
    is_large = _values.is_large(tensor.dtype, tensor.nbytes, has_values)
    return not (is_large or _values.is_unbacked(storage))


class _Group(SimulatedGroup):
    _backends = {"cpu": "rankwise", "cuda": "rankwise"}  # noqa: RUF012
    _checked_gpus: frozenset[int] = frozenset()

    def stand_in_for(self, backend: str) -> None:
        if backend == dist.Backend.UNDEFINED:
            self._backends = {"cuda": "nccl"}
        elif ":" in backend:
            self._backends = dict(pair.strip().split(":") for pair in backend.split(","))
        else:
            devices = dist.Backend.backend_capability.get(backend, ["cpu", "cuda"])
            self._backends = dict.fromkeys(devices, str(backend))

    def split_group(self, *args: Any, **kwargs: Any) -> Self | None:
        if (group := super().split_group(*args, **kwargs)) is not None:
            group._backends = self._backends
        return group

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in self._backends] if super()._device_types else []

    def _buffers(self, tensor: Tensor) -> Buffers:
        if _memory.place_of(tensor) is UNPLACED and ("cpu" not in self._backends or tensor.is_cuda):
            _memory.put_on_gpu(_memory.storage_of(tensor), self._usual_gpu())
        gpu = tensor.get_device()
        if (kind := "cpu" if gpu == HOST else "cuda") not in self._backends:
            raise RuntimeError(f"No backend type associated with device type {kind}")
        if gpu == HOST:
            return Buffers()
        if gpu not in self._checked_gpus and self._backends["cuda"] != "gloo":
            self._require_own_gpu(gpu)
        routes = cast(GpuCalls, self.endpoint.gpu).routes
        routes.gpu = gpu if routes.gpu == HOST else routes.gpu
        return Buffers(routes.gpu)

    def _transfer_buffers(self, tensor: Tensor, kind: Kind, peer: int, tag: int) -> Buffers:
        buffers = self._buffers(tensor)
        if peer == ANY_SOURCE and buffers.gpu != HOST and self._backends["cuda"] == "nccl":
            raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
        is_lone_copy = peer == self._rank and self._coalesced is None
        return Buffers() if peer == ANY_SOURCE or is_lone_copy else buffers

    def _submit(
        self, kind: Kind, opts: Any, buffers: Buffers, *args: Any, **kw: Any
    ) -> Sequence[Call]:
        if buffers.gpu != HOST and any(
            type(place := _memory.place_of(tensor)) is not Block and place is not UNPLACED
            for tensor, _ in buffers.accesses
        ):
            raise ValueError("Tensors must be CUDA and dense")
        for tensor, _ in buffers.accesses if buffers.gpu == HOST else ():
            _operands.read_on_host(tensor, kind.name.lower())
        return super()._submit(kind, opts, buffers, *args, **kw)

    def _usual_gpu(self) -> int:
        """Guesses the rank's GPU, since a program may name it for each tensor and never set it."""
        own = cast(GpuCalls, self.endpoint.gpu).routes.gpu
        used = [gpu for gpu, each in _memory.allocators.items() if each.allocated.current]
        return own if own != HOST else used[0] if len(used) == 1 else _commands.current.gpu

    def _require_own_gpu(self, gpu: int) -> None:
        """Fails if another member uses the same GPU, as NCCL does."""
        settings, rank = _commands.member.settings, self.endpoint.rank
        node = 0 if settings.spawns else rank // settings.ranks_per_node
        file, line = call_site()
        own = f"rank {rank}  cuda:{gpu}  {os.path.basename(file)}:{line}"
        key, store = f"{self._key}/{node}/{_commands.visible_gpus()[gpu]}", "GPUs"
        entry = (key, b"", own.encode())
        first = _commands.request(
            "use_store", store, 0, "compare_set", *entry, otherwise=b""
        ).decode()
        if (other := int(first.split()[1])) != rank:
            ranks, rows = zip(*sorted([(other, first), (rank, own)]), strict=True)
            self.endpoint.fail(
                BackendError(
                    f"ranks {ranks[0]} and {ranks[1]} use the same GPU in one group, which NCCL "
                    f"refuses\n  {rows[0]}\n  {rows[1]}\n"
                    'hint: call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the '
                    "first use of a GPU",
                    ranks,
                )
            )
        self._checked_gpus |= {gpu}
