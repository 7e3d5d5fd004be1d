"""Says which storages have values, and makes those that have none.

A storage is in one of three states. It has real values. Or it is small, and holds stand-ins in real
memory, so that whatever reads it finds harmless numbers. Or it is large and has no memory: it
points into one huge mapping that is never written, and so costs nothing.
"""

import ctypes
import mmap
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rankwise.torch._sim._rank._addresses import Addresses, capacity_for
from rankwise.torch._util._private import private, wrap
from rankwise.torch._util._site import Site, call_site

MAPPED_BYTES = 2**43
_MAP_NORESERVE = 0x4000
# The bytes of the largest tensors that are computed.
_LARGEST_FLOAT_STAND_INS = 2**16  # These are losses and norms.
_LARGEST_FLOATS = 2**20  # A router may count its tokens in floats.
_LARGEST_PICKLE = 2**28  # PyTorch's calls on objects send them as tensors of bytes.
_MOST_INTEGERS = 2**25  # In elements. These are tokens, masks and a router's choices.
_LARGEST_HOST_PARAMETER = 2**20
_CPU = torch.device("cpu")
_storage_at = torch._C._construct_storage_from_data_pointer

is_on = False  # Whether the device is "meta".
first_read_at: Site | None = None  # The first line that has read a stand-in.
_mapping: mmap.mmap
_base: int
_addresses: Addresses


class Unbacked:
    """The state of a storage without memory. `value` stands for each of its elements."""

    __slots__ = ("address", "capacity", "value")

    def __init__(self, size: int, value: float) -> None:
        self.value, self.capacity = value, 0
        self.address = _addresses.take(capacity_for(size))
        self.capacity = capacity_for(size)

    def __del__(self) -> None:
        if self.capacity:
            _addresses.give_back(self.address, self.capacity)


STAND_INS = object()  # The state of a small storage whose values are not the real ones.
UntypedStorage.rankwise_values = None  # type: ignore[attr-defined]


def install() -> None:
    global is_on, _mapping, _base, _addresses
    is_on, _addresses = True, Addresses(MAPPED_BYTES)
    _mapping = mmap.mmap(-1, MAPPED_BYTES, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    _base = ctypes.addressof(ctypes.c_char.from_buffer(_mapping))
    private("torch", "UntypedStorage._swap_data_ptr_")
    wrap(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)
    wrap(torch.nn.Parameter, "__new__", _new_parameter)
    torch.nn.Parameter.__new__ = staticmethod(torch.nn.Parameter.__new__)  # type: ignore[method-assign]


def is_large(dtype: torch.dtype, size: int, has_values: bool) -> bool:
    """Whether a tensor of that many bytes is too large to be computed."""
    if dtype.is_floating_point or dtype.is_complex:
        return size > (_LARGEST_FLOATS if has_values else _LARGEST_FLOAT_STAND_INS)
    is_pickle = has_values and dtype is torch.uint8
    return size > (_LARGEST_PICKLE if is_pickle else _MOST_INTEGERS * dtype.itemsize)


def is_unbacked(storage: Any) -> bool:
    return type(storage.rankwise_values) is Unbacked


def usual_stand_in(dtype: torch.dtype) -> float:
    """A program can divide by a float and take its logarithm, and index by an integer."""
    return 1 if dtype.is_floating_point or dtype.is_complex else 0


def unbacked_storage(size: int, value: float) -> Any:
    state = Unbacked(size, value)
    storage: Any = _storage_at(_base + state.address, _CPU, size)
    storage.rankwise_values = state
    return storage


def resize(storage: Any, size: int, value: float = 1) -> None:
    """Gives a storage that size, and no memory. PyTorch swaps only with an empty storage."""
    new = unbacked_storage(size, value)
    storage._swap_data_ptr_(_storage_at(_base, _CPU, 0))
    storage._swap_data_ptr_(new)
    storage.rankwise_values = new.rankwise_values


def lose(storage: Any) -> None:
    """Something without real values has been written to the storage."""
    if storage.rankwise_values is None:
        storage.rankwise_values = STAND_INS


def readable(tensor: Tensor) -> Tensor:
    """Returns the tensor, or if it has no memory, one of the same shape with its stand-in."""
    state = torch._C.TensorBase.untyped_storage(tensor).rankwise_values  # type: ignore[attr-defined]
    if type(state) is not Unbacked:
        return tensor
    with torch._C._DisableTorchDispatch():
        return torch.full((), state.value, dtype=tensor.dtype, device=_CPU).expand(tensor.shape)


def note_read(storage: Any) -> None:
    """The program is about to see the storage's values."""
    global first_read_at
    if first_read_at is None and storage.rankwise_values is not None:
        first_read_at = call_site()


def _new_parameter(make: Any, kind: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Frees a large parameter's memory, since the host may have no room for the whole model."""
    is_plain = type(data) is Tensor and data.layout is torch.strided and data.is_cpu
    if is_plain and data.nbytes > _LARGEST_HOST_PARAMETER and data.is_floating_point():
        storage = data.untyped_storage()
        if storage.nbytes() == data.nbytes and storage.rankwise_place is None:
            resize(storage, data.nbytes)
    return make(kind, data, *args, **kwargs)


def _truncated_normal(draw: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Draws once for a tensor without values. PyTorch would redraw a stand-in for ever."""
    is_on_host = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu
    if is_on_host and tensor.untyped_storage().rankwise_values is None:  # type: ignore[attr-defined]
        return draw(tensor, *args, **kwargs)
    with torch.no_grad():
        return tensor.normal_()
