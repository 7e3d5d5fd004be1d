"""Says where each storage is, and gives those on a GPU their memory and their addresses.

The memory comes from `_allocator`. The addresses serve only to find races, and are handed out apart
from it. PyTorch's allocator gives freed memory at once to the next tensor of the same stream. If
another stream may still use the memory, the two tensors' accesses race. Which tensor gets the
memory depends on the whole run, so here such an address goes to the first one that could get it.
"""

import os
import re
from collections import defaultdict
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage

from rankwise._core import GpuAction
from rankwise.torch._backend._buffers import NATIVE_DTYPES
from rankwise.torch._backend._gpu._cuda import HOST
from rankwise.torch._sim._rank._addresses import Addresses, capacity_for
from rankwise.torch._sim._rank._member import Member
from rankwise.torch._util._site import Site, call_site, innermost_site
from rankwise.torch._util._text import dtype_name

from .. import _commands
from .._meta import _values
from . import _out_of_memory
from ._allocator import LARGEST_SMALL, Allocator, Span, round_up

# The driver, the context and NCCL's buffers take one part in this many. That is 1.25 of 80 GiB.
_DRIVERS_SHARE = 64
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_DTYPE_NAMES = {dtype: dtype_name(dtype) for dtype in NATIVE_DTYPES}
_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("values", "crow_indices", "col_indices")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("values", "ccol_indices", "row_indices")
    ),
}
_functorch = torch._C._functorch


class _Allocators(dict[int, Allocator]):
    def __missing__(self, gpu: int) -> Allocator:
        options = " ".join(os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES)
        is_expandable = bool(re.search(r"expandable_segments\s*:\s*True", options))
        self[gpu] = Allocator(usable_bytes(), is_expandable, _have_fired)
        return self[gpu]


allocators = _Allocators()  # By GPU.
_total: int
# Calls pass a storage's values through the arena. One without values has its address beyond that.
_addresses: Addresses
_beyond_arena: Addresses
# The free addresses, by their range, stream and capacity.
_free = defaultdict[tuple[Addresses, int, int], list[int]](list)
# By range and stream, the address, capacity and name of each free block that others have used.
_shared = defaultdict[tuple[Addresses, int], list[tuple[int, int, str]]](list)


class Block:
    """The memory of a storage on a GPU. The storage holds it."""

    __slots__ = (
        "__weakref__",
        "address",
        "addresses",
        "capacity",
        "chain",
        "gpu",
        "name",
        "other_streams",
        "recorded",
        "size",
        "sources",
        "span",
        "stream",
    )

    def __init__(self, gpu: int, size: int) -> None:
        self.gpu, self.size, self.address, self.capacity, self.name = gpu, round_up(size), 0, 0, ""
        self.stream = _commands.current_stream(gpu)
        self.span: Span | None = None
        self.other_streams: set[int] | None = None  # Those that have used it.
        self.recorded: set[int] | None = None  # Those that record_stream() has named.
        # For a result that a fused kernel has not written yet: its inputs, and that kernel.
        self.sources: set[Block] | None = None
        self.chain: object = None

    def __del__(self) -> None:
        if self.span is not None:
            others = sorted(self.recorded - {self.stream}) if self.recorded else ()
            allocators[self.gpu].free(self.span, [*map(_record_in_destructor, others)])
        if not self.address:
            return
        if self.other_streams and self.other_streams <= (self.recorded or set()):
            _forget(self.address, self.capacity)
        elif self.other_streams:
            file, line = call_site()
            name = f"reuses memory freed at {os.path.basename(file)}:{line}"
            _shared[self.addresses, self.stream].append((self.address, self.capacity, name))
            return
        _free[self.addresses, self.stream, self.capacity].append(self.address)

    def allocate(self, site: Site | None = None) -> Self:
        """`site` names the block if memory runs out. It is the program's line by default."""
        if self.size and self.span is None:
            if (span := allocators[self.gpu].allocate(self.size, self.stream)) is None:
                raise _out_of_memory.error(
                    self.gpu, self.size, allocators[self.gpu], _total, _span_of
                )
            self.span, span.site = span, site or innermost_site()
        return self

    def give_address(self, addresses: Addresses) -> None:
        self.addresses, shared = addresses, _shared[addresses, self.stream]
        for entry in shared:
            if self.size <= entry[1] and (self.size <= LARGEST_SMALL) == (
                entry[1] <= LARGEST_SMALL
            ):
                shared.remove(entry)
                self.address, self.capacity, self.name = entry
                return
        self.capacity = capacity_for(self.size)
        free = _free[addresses, self.stream, self.capacity]
        self.address = free.pop() if free else addresses.take(self.capacity)


class PinnedBlock:
    """Pinned memory of the host. It has an address once a copy that does not block has used it."""

    gpu = HOST
    name = "pinned"
    address = 0

    def __init__(self, size: int) -> None:
        self.size = size

    def give_address(self) -> None:
        self.address = self.address or _addresses.take(capacity_for(self.size))

    def __del__(self) -> None:
        if self.address:  # PyTorch keeps it until the copies have ended.
            _forget(self.address, self.size)
            _addresses.give_back(self.address, capacity_for(self.size))


class Unplaced:
    """Stands for the block of a storage that C++ has made on the device of some other tensor.

    That device was the host for all that C++ knows. The storage takes that of the first tensors
    that it meets.
    """

    gpu = HOST
    address = 0


UNPLACED = Unplaced()
Place = Block | PinnedBlock | Unplaced | None  # It is None for ordinary memory of the host.


def install(member: Member, total: int) -> None:
    global _addresses, _beyond_arena, _total
    _addresses, _total = member.addresses, total
    _beyond_arena = Addresses(_values.MAPPED_BYTES, start=member.settings.arena_bytes)
    UntypedStorage.rankwise_place = None  # type: ignore[attr-defined]


def usable_bytes() -> int:
    return _total - _total // _DRIVERS_SHARE


def storage_of(tensor: Tensor) -> Any:
    """For a tensor without a storage of its own, that of the tensor that holds its values."""
    try:
        return torch._C.TensorBase.untyped_storage(tensor)
    except (NotImplementedError, RuntimeError):
        if _functorch.is_functorch_wrapped_tensor(tensor):
            return storage_of(_functorch.get_unwrapped(tensor))
        return storage_of(parts_of(tensor)[0]) if tensor.layout in _PARTS else UntypedStorage()


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The values and the indices of a sparse tensor."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        return [getattr(tensor, name)() for name in _PARTS.get(tensor.layout, ())]


def place_of(tensor: Tensor) -> Place:
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return storage_of(tensor).rankwise_place  # type: ignore[no-any-return]
    with torch._C.DisableTorchFunction():
        if hasattr(type(tensor), "__tensor_flatten__"):  # It wraps others, as a DTensor does.
            for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
                if isinstance(inner := getattr(tensor, name), Tensor):
                    return place_of(inner)
        return storage_of(tensor).rankwise_place  # type: ignore[no-any-return]


def gpu_of(tensor: Tensor) -> int:
    """In a backward pass, an unplaced tensor is a gradient that autograd has filled with zeros."""
    if (place := place_of(tensor)) is None:
        return HOST
    if place is UNPLACED and torch._C._current_graph_task_id() >= 0 and allocators:
        return _commands.current.gpu
    return place.gpu


def put_on_gpu(storage: Any, gpu: int, is_fused: bool = False) -> Block:
    """A fused kernel's result gets its memory later, if at all."""
    storage.rankwise_place = None
    block = Block(gpu, storage.nbytes())
    if not is_fused:
        block.allocate()
    if block.size:
        block.give_address(_beyond_arena if _values.is_unbacked(storage) else _addresses)
    storage.rankwise_place = block
    return block


def pin(storage: Any) -> None:
    storage.rankwise_place = PinnedBlock(storage.nbytes())


def note_stream(block: Block, stream: int) -> None:
    if stream != block.stream:
        block.other_streams = {stream, *(block.other_streams or ())}


def record_stream(block: Block, stream: int) -> None:
    block.recorded = {stream, *(block.recorded or ())}


def address_of(tensor: Tensor, block: Block | PinnedBlock) -> int:
    return block.address + int(tensor.storage_offset()) * tensor.itemsize


def access(tensor: Tensor, block: Block | PinnedBlock, writes: bool) -> tuple[object, ...]:
    """Returns the `GpuAccess` of the binding. A dtype that the library lacks counts as bytes."""
    address, dtype = address_of(tensor, block), _DTYPE_NAMES.get(tensor.dtype)
    unit = 1 if dtype else tensor.itemsize
    if tensor.is_contiguous():
        return address, tensor.numel() * unit, dtype or "uint8", writes, block.name, ()
    steps = sorted(zip(tensor.stride(), tensor.shape, strict=True))
    dimensions = [(unit, 1), *((length, step * unit) for step, length in steps)]
    extent = 1 + sum((length - 1) * step for length, step in dimensions)
    return address, extent, dtype or "uint8", writes, block.name, dimensions


def _span_of(tensor: Tensor) -> Span | None:
    return place.span if type(place := place_of(tensor)) is Block else None


def _record_in_destructor(stream: int) -> int:
    _commands.queue_in_destructor(GpuAction.RECORD, stream, event := _commands.new_event())
    return event


def _have_fired(events: list[int]) -> list[bool]:
    return list(_commands.request("have_fired", events, otherwise=[True] * len(events)))


def _forget(address: int, size: int) -> None:
    _commands.queue_in_destructor(
        GpuAction.FORGET, accesses=[(address, size, "uint8", True, "", ())]
    )
