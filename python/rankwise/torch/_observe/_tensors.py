"""Reads tensors without a trace. Call these functions within `unseen`."""

import array
import contextlib
import ctypes
import functools
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rankwise import _core
from rankwise.torch._checks._records import WHOLE_UP_TO, Sample, Summary, Sums, Values
from rankwise.torch._util._private import private

_Base: Any = torch._C.TensorBase  # A virtual GPU replaces some of the methods of `Tensor`.
_PLAIN = Tensor.__torch_dispatch__
_without_functorch = private("torch._C", "_DisableFuncTorch")
_SUMMARY_SIZE, _LARGE_SAMPLE_SIZE = 16, 4096


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        _without_functorch(),
        torch.no_grad(),
    ):
        yield


def tensors_in(value: object, depth: int = 5) -> list[Tensor]:
    """Looks into the lists, mappings and dataclasses in which batches come."""
    if isinstance(value, Tensor):
        return [value]
    if hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        value = list(value.values())
    parts = value if depth and isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part, depth - 1)]


def local_part(tensor: Tensor) -> Tensor | None:
    """Returns the plain tensor with this rank's values, or None if there is none."""
    if type(tensor).__torch_dispatch__ is not _PLAIN:
        inner = getattr(tensor, "_local_tensor", None)
        return None if inner is None else local_part(inner)
    if tensor.is_sparse:
        return tensor.coalesce().values()
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    if is_wrapped or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return None
    has_values = not tensor.is_meta and tensor.numel() and tensor.untyped_storage().nbytes()
    return tensor if has_values else None


def flat(tensor: Tensor | None) -> Tensor | None:
    """Returns this rank's values in one row on the host."""
    if tensor is None or (local := local_part(tensor)) is None:
        return None
    return _Base.cpu(local.detach()).contiguous().view(-1)  # type: ignore[no-any-return]


def fingerprint(tensor: Tensor, most_bytes: int = 2**62) -> int:
    values = flat(tensor)
    return (
        0 if values is None else _core.hash_bytes(values.data_ptr(), min(values.nbytes, most_bytes))
    )


def values_of(tensor: Tensor) -> Values | None:
    if (values := flat(tensor)) is None:
        return None
    some = (each if math.isfinite(each) else 0 for each in _some(_real(values), _SUMMARY_SIZE))
    return Values(_core.hash_bytes(values.data_ptr(), values.nbytes), tuple(some))


def row_fingerprints(tensor: Tensor) -> list[int]:
    if (values := flat(tensor)) is None or not tensor.dim() or values.nbytes % len(tensor):
        return []
    begin, size = values.data_ptr(), values.nbytes // len(tensor)
    return [_core.hash_bytes(row, size) for row in range(begin, begin + values.nbytes, size)]


def is_constant(tensor: Tensor) -> bool:
    values = flat(tensor)
    return values is None or len(set(_some(_real(values), _SUMMARY_SIZE))) == 1


def summary(tensor: Tensor | None) -> Summary | None:
    if (values := flat(tensor)) is None:
        return None
    values = _real(values)
    wide = values if values.dtype in (torch.float32, torch.float64) else values.float()
    norm = math.sqrt(torch.dot(wide, wide).item())
    if not math.isfinite(norm):  # NaN would not equal itself.
        return Summary(math.inf, (0.0,), 0.0)
    return Summary(norm, tuple(_some(wide, _SUMMARY_SIZE)), torch.finfo(values.dtype).eps)


def sample(tensor: Tensor | None) -> Sample | None:
    """Call it outside `unseen`, on all ranks. It gathers a DTensor."""
    if tensor is None:
        return None
    with torch.no_grad():
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        whole = whole.to_dense() if whole.is_sparse else whole
    with unseen():
        if (values := flat(whole)) is None:
            return None
        values = _real(values)
        if len(values) > WHOLE_UP_TO:
            values = values[_places(len(values), _LARGE_SAMPLE_SIZE)]
        values = values.double()
        return Sample(tuple(whole.shape), ctypes.string_at(values.data_ptr(), values.nbytes))


def sums(tensor: Tensor) -> Sums:
    if (values := flat(tensor)) is None:
        return Sums(0, 0, 0)
    values = _real(values)
    values = values.double().nan_to_num(0, 0, 0)
    return Sums(len(values), values.sum().item(), values.square().sum().item())


def _real(values: Tensor) -> Tensor:
    return values.abs() if values.is_complex() else values


def _some(values: Tensor, count: int) -> list[float]:
    some = values if len(values) <= count else values[_places(len(values), count)]
    return _Base.tolist(some)  # type: ignore[no-any-return]


@functools.cache
def _places(length: int, count: int) -> Tensor:
    places = sorted(random.Random(length).sample(range(length), count))
    return torch.frombuffer(array.array("q", places), dtype=torch.int64)
