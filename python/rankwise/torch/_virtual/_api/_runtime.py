"""Stands for the CUDA runtime, below `torch.cuda` and `torch.accelerator`.

Most of what is replaced here are functions of `torch._C`, so PyTorch's own Python runs above them.
A build of PyTorch for the CPU lacks them, and gets them too.
"""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rankwise._core import GpuAction
from rankwise.torch._util._private import C10D, private, replace, update_imported_names, wrap

from .. import _commands
from .._allocation import _memory, _workspaces
from .._commands import current, index_of
from .._operators import _cuda_code
from . import _graphs, _properties, _random, _streams
from ._streams import CUDA

_IS_CUDA_BUILD = torch.backends.cuda.is_built()
_OF_THE_DRIVER = ("caching_allocator_alloc", "current_blas_handle", "get_stream_from_external")


def install() -> None:
    for name, function in _functions().items():
        setattr(torch._C, name, function)
    cuda: Any = torch.cuda
    cuda._initialized, cuda._cached_device_count = False, None
    cuda._queued_calls.clear()  # They would check the driver.
    cuda._lazy_seed_tracker = type(cuda._lazy_seed_tracker)()
    cuda._is_in_bad_fork = lambda: False
    os.register_at_fork(after_in_child=_note_fork)
    cuda._device_count_nvml = lambda: -1
    cuda._exchange_device = cuda._maybe_exchange_device = _exchange_device
    cuda._get_device_properties = _properties.properties
    cuda._cudart = SimpleNamespace(
        cudaMemGetInfo=_properties.memory_info,
        cudaHostRegister=_zero,
        cudaHostUnregister=_zero,
        cudaProfilerStart=_zero,
        cudaProfilerStop=_zero,
        cudaError=SimpleNamespace(success=0),
    )
    cuda.nvtx._nvtx = SimpleNamespace(
        **dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), _zero)
    )
    for owner, name, value in (
        (cuda, "Stream", _streams.Stream),
        (cuda, "Event", _streams.Event),
        (cuda, "CUDAGraph", _graphs.CUDAGraph),
        *((cuda, name, functools.partial(_needs_driver, name)) for name in _OF_THE_DRIVER),
        (cuda, "ExternalStream", _ExternalStream),
        (cuda, "MemPool", _MemPool),
        (cuda, "use_mem_pool", lambda pool, device=None: contextlib.nullcontext()),
        (cuda.nccl, "is_available", lambda tensors: False),  # It would span one process's GPUs.
        (cuda, "graph", _graphs.graph),
        (cuda, "graph_pool_handle", _graphs.pool_handle),
        (cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: _commands.capture is not None),
        (torch, "Stream", _streams.Stream),
        (torch, "Event", _streams.Event),
        (torch, "Generator", _random.Generator),
        (torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        (torch.backends.cudnn, "version", lambda: 91300),
    ):
        replace(getattr(owner, "m", owner), name, value)
    update_imported_names(
        m for name, m in list(sys.modules.items()) if name.startswith("torch.cuda")
    )
    torch.get_device_module.cache_clear()
    wrap(torch.autograd.profiler.profile, "__init__", _profile_host)
    if not _IS_CUDA_BUILD:
        _pass_for_cuda_build()


def enter_on_this_thread() -> None:
    if not _IS_CUDA_BUILD:
        torch._C._push_on_torch_function_stack(_IndexMeansCuda())


class _IndexMeansCuda(TorchFunctionMode):
    """A build for the CPU has no accelerator of which `device=0` could be the first."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if type(kwargs.get("device")) is int:
            kwargs["device"] = torch.device("cuda", kwargs["device"])
        elif function is torch.device and args and type(args[0]) is int:
            args = ("cuda", *args)
        return function(*args, **kwargs)


class _MemPool:
    """All tensors of a virtual GPU come from one pool."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.id = _graphs.pool_handle()


class _ExternalStream:
    def __init__(self, *args: object, **kwargs: object) -> None:
        _needs_driver("ExternalStream")


def _note_fork() -> None:
    """CUDA does not survive a fork, so a DataLoader's worker cannot use it."""
    if torch.cuda.is_initialized():
        torch.cuda._is_in_bad_fork = lambda: True


def _needs_driver(name: str, *args: object, **kwargs: object) -> None:
    raise _cuda_code.refusal(f"torch.cuda.{name}")


def _profile_host(initialize: Any, *args: Any, **kwargs: Any) -> None:
    """The profiler would ask the driver for an event around each operator."""
    initialize(*args, **kwargs | {"use_device": None, "use_cpu": True})


def _scatter(
    tensor: Tensor, gpus: list[int], sizes: Any, dim: int, streams: object
) -> list[Tensor]:
    parts = tensor.chunk(len(gpus), dim) if sizes is None else torch.split(tensor, sizes, dim)
    return [part.to(gpu) for part, gpu in zip(parts, gpus, strict=False)]


def _gather(tensors: list[Tensor], dim: int, gpu: int | None) -> Tensor:
    return torch.cat(
        [each.to("cpu" if gpu == -1 else "cuda" if gpu is None else gpu) for each in tensors], dim
    )


def _pass_for_cuda_build() -> None:
    class ProcessGroupNCCL:
        class Options:
            def __init__(self, is_high_priority_stream: bool = False) -> None:
                self.is_high_priority_stream = is_high_priority_stream
                self.config = SimpleNamespace()

    torch.version.cuda = "13.0"
    torch._C._has_cuda = True
    c10d = sys.modules[C10D]
    vars(c10d).update(_NCCL_AVAILABLE=True, default_pg_nccl_timeout=timedelta(minutes=10))
    vars(dist.constants)["default_pg_nccl_timeout"] = private(C10D, "default_pg_nccl_timeout")
    for module in (c10d, dist):
        vars(module)["ProcessGroupNCCL"] = ProcessGroupNCCL


def _functions() -> dict[str, Callable[..., Any]]:
    first_seed = random.getrandbits(32)

    def initialize() -> None:
        gpus = [torch.device("cuda", gpu) for gpu in range(len(_commands.visible_gpus()))]
        if not gpus:
            raise RuntimeError("No CUDA GPUs are available")
        generators = (_random.GpuGenerator(gpu).manual_seed(first_seed) for gpu in gpus)
        torch.cuda.default_generators = tuple(generators)  # type: ignore[assignment]

    def empty_cache() -> None:
        for allocator in _memory.allocators.values():
            allocator.empty_cache()

    def set_memory_fraction(fraction: float, gpu: int) -> None:
        limit = min(int(fraction * _properties.gpu.memory), _memory.usable_bytes())
        _memory.allocators[index_of(gpu)].limit = limit

    def set_device(gpu: int) -> None:
        torch.cuda.init()
        current.gpu = index_of(gpu)

    def set_stream(stream_id: int, device_index: int, device_type: int) -> None:
        current.gpu, current.streams[device_index] = device_index, stream_id

    def current_stream(gpu: int) -> tuple[int, int, int]:
        return _commands.current_stream(index_of(gpu)), index_of(gpu), CUDA

    def reset_peaks(gpu: int) -> None:
        _memory.allocators[index_of(gpu)].allocated.reset_peak()
        _memory.allocators[index_of(gpu)].reserved.reset_peak()

    def sleep(cycles: int) -> None:
        seconds = cycles / _properties.CLOCK_HZ
        _commands.queue(GpuAction.LAUNCH, current_stream(-1)[0], name="sleep", seconds=seconds)

    return {
        "_cuda_init": initialize,
        "_cuda_getDeviceCount": lambda: len(_commands.visible_gpus()),
        "_cuda_getDevice": lambda: current.gpu,
        "_cuda_setDevice": set_device,
        "_cuda_getCurrentStream": current_stream,
        "_cuda_getCurrentRawStream": lambda gpu: current_stream(gpu)[0],
        "_cuda_getDefaultStream": lambda gpu: (_commands.default_stream(gpu), gpu, CUDA),
        "_cuda_setStream": set_stream,
        "_cuda_synchronize": _commands.synchronize,
        "_cuda_sleep": sleep,
        "_cuda_hasPrimaryContext": _commands.is_in_use,
        "_cuda_canDeviceAccessPeer": lambda gpu, peer: gpu != peer,
        "_cuda_isCurrentStreamCapturing": lambda: _commands.capture is not None,
        "_cuda_getArchFlags": lambda: f"sm_{_properties.kind().major}0",
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_memoryStats": _properties.memory_statistics,
        "_cuda_resetPeakMemoryStats": reset_peaks,
        "_cuda_emptyCache": empty_cache,
        "_cuda_clearCublasWorkspaces": _workspaces.clear,
        "_cuda_setMemoryFraction": set_memory_fraction,
        "_cuda_getMemoryFraction": lambda gpu: 1.0,
        "_cuda_memorySnapshot": lambda *_: {"segments": [], "device_traces": []},
        "_cuda_get_sync_debug_mode": _zero,
        # These four serve nn.DataParallel.
        "_scatter": _scatter,
        "_gather": _gather,
        "_broadcast": lambda tensor, gpus: [tensor.to(gpu) for gpu in gpus],
        "_broadcast_coalesced": lambda tensors, gpus, _: [
            [tensor.to(gpu) for tensor in tensors] for gpu in gpus
        ],
        "_nccl_version": lambda: 2 << 32 | 28 << 16 | 9,
        "_nccl_version_suffix": lambda: b"",
        "_get_accelerator": lambda check=False: torch.device("cuda"),
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_accelerator_getDeviceIndex": torch.cuda.current_device,
        "_accelerator_setDeviceIndex": lambda gpu: set_device(gpu) if gpu >= 0 else None,
        "_accelerator_exchangeDevice": _exchange_device,
        "_accelerator_maybeExchangeDevice": _exchange_device,
        "_accelerator_getStream": lambda gpu: torch.cuda.current_stream(index_of(gpu)),
        "_accelerator_setStream": torch.cuda.set_stream,
        "_accelerator_synchronizeDevice": lambda gpu: _commands.synchronize(),
        "_accelerator_getDefaultGenerator": _default_generator,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_getDeviceStats": _properties.memory_statistics,
        "_accelerator_getMemoryInfo": _properties.memory_info,
        "_accelerator_resetPeakStats": reset_peaks,
        "_accelerator_emptyCache": empty_cache,
        **dict.fromkeys(_WITHOUT_EFFECT, _zero),
    }


# These tune or clear what a virtual GPU does not have.
_WITHOUT_EFFECT = (
    "_accelerator_emptyHostCache",
    "_accelerator_resetAccumulatedStats",
    "_accelerator_setAllocatorSettings",
    "_cuda_ipc_collect",
    "_cuda_record_memory_history",
    "_cuda_record_memory_history_legacy",
    "_cuda_resetAccumulatedMemoryStats",
    "_cuda_set_sync_debug_mode",
    "_host_emptyCache",
)


def _zero(*args: object, **kwargs: object) -> int:
    return 0


def _default_generator(gpu: int) -> torch.Generator:
    torch.cuda.init()
    return torch.cuda.default_generators[index_of(gpu)]


def _exchange_device(gpu: int) -> int:
    if gpu < 0:
        return -1
    torch.cuda.init()
    previous, current.gpu = current.gpu, index_of(gpu)
    return previous
