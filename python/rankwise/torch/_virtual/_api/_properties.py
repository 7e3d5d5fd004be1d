"""What a virtual GPU reports about itself and its memory."""

import functools
import math
import uuid
from types import SimpleNamespace
from typing import Any, NamedTuple

from rankwise import _core

from .. import _commands
from .._allocation import _memory
from .._allocation._allocator import Stat
from .._commands import index_of

CLOCK_HZ = 1.98e9


class Kind(NamedTuple):
    name: str
    major: int  # Of its compute capability.
    flops: float  # In bfloat16.
    bandwidth: float


_KINDS = (
    Kind("A100", 8, 312e12, 2.039e12),
    Kind("H100", 9, 989e12, 3.35e12),
    Kind("H200", 9, 989e12, 4.8e12),
    Kind("B200", 10, 2250e12, 7.7e12),
)
gpu: _core.Gpu  # The cluster's.


def install(cluster: str) -> None:
    global gpu
    gpu = _core.Gpu(cluster)


@functools.cache
def kind() -> Kind:
    """Programs choose kernels and look up peaks by a GPU's name, so it has that of the nearest."""
    flops = gpu.flops.get("bfloat16", gpu.flops["float32"])
    return min(
        _KINDS,
        key=lambda k: math.hypot(math.log(k.flops / flops), math.log(k.bandwidth / gpu.bandwidth)),
    )


def properties(index: int) -> SimpleNamespace:
    """Those that the cluster does not state are an H100's."""
    name = f"NVIDIA {kind().name} (virtual)"
    return SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=kind().major,
        minor=0,
        total_memory=gpu.memory,
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=232448,
        shared_memory_per_multiprocessor=233472,
        warp_size=32,
        clock_rate=int(CLOCK_HZ / 1000),
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        L2_cache_size=50 * 2**20,
        is_integrated=0,
        is_multi_gpu_board=0,
        pci_bus_id=_commands.visible_gpus()[index],
        pci_device_id=0,
        pci_domain_id=0,
        uuid=uuid.UUID(int=_commands.visible_gpus()[index]),
    )


def memory_info(index: int) -> tuple[int, int]:
    reserved = _memory.allocators[index_of(index)].reserved.current
    return max(_memory.usable_bytes() - reserved, 0), gpu.memory


def memory_statistics(index: int) -> dict[str, Any]:
    """Only the bytes, the retries and the failures are counted. All other figures are 0."""

    def counters(of: Stat) -> dict[str, int]:
        return {"current": of.current, "peak": of.peak, "allocated": of.current, "freed": 0}

    def by_pool(of: Stat) -> dict[str, object]:
        return {"all": counters(of), "large_pool": counters(of), "small_pool": counters(Stat())}

    allocator = _memory.allocators[index_of(index)]
    counts = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
    events = ("num_sync_all_streams", "num_device_alloc", "num_device_free", "max_split_size")
    return {
        **dict.fromkeys(counts, by_pool(Stat())),
        **dict.fromkeys(events, 0),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), counters(Stat())),
        **dict.fromkeys(
            ("allocated_bytes", "active_bytes", "requested_bytes"), by_pool(allocator.allocated)
        ),
        "reserved_bytes": by_pool(allocator.reserved),
        "num_alloc_retries": allocator.retries,
        "num_ooms": allocator.failures,
    }
