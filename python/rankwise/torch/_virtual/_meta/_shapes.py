"""Gets the shapes of an operator's results from PyTorch's meta kernels, once for each signature."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

from .._operators._operands import operands_of
from .._operators._signatures import OperatorCall
from . import _values

_META = torch.device("meta")
_MOST_KEPT = 100_000
# The arguments whose format in memory these operators' results follow.
_FOLLOWED = {
    "aten::convolution": slice(0, 2),
    "aten::convolution_backward": slice(1, 3),
    "aten::native_batch_norm_backward": slice(1, 2),
}


class Layout(NamedTuple):
    """A new tensor."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    size: int  # Of its storage, in bytes.


class Given(NamedTuple):
    """A result that is one of the call's operands."""

    place: int


class Shapes(NamedTuple):
    result: Any  # It has a Layout or a Given in place of each tensor.
    resized: list[tuple[int, Layout]]  # The operands whose shapes the operator changes.
    is_large: bool  # Whether some operand or result is too large to be computed.
    is_large_without_values: bool  # The same, if the operands hold stand-ins.
    makes_floats: bool
    largest: int  # The bytes of the largest operand or result.


_kept: dict[Hashable, Shapes | None] = {}


def shapes_of(call: OperatorCall) -> Shapes | None:
    """Returns None if the shapes depend on values, or the operator has no meta kernel."""
    try:
        return _kept[call.signature]
    except KeyError:
        pass
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    shapes = _kept[call.signature] = _infer(call)
    return shapes


def map_results(function: Callable[[Any], Any], result: Any) -> Any:
    if type(result) is tuple or type(result) is list:
        return type(result)([map_results(function, each) for each in result])
    return function(result)


def _infer(call: OperatorCall) -> Shapes | None:
    if call.schema.reads_values:
        return None
    try:
        args, kwargs = tree_map_only(Tensor, _on_meta, (call.args, call.kwargs))
        operands = operands_of([*zip(call.schema.argument_names, args, strict=False)])
        tensors = [each.tensor for each in operands + operands_of(kwargs.items())]
        kwargs.pop("generator", None)
        if "device" in call.schema.argument_names[len(args) :]:
            kwargs["device"] = _META
        result = _as_cudnn_lays_out(call, call.operator(*args, **kwargs))
    except NotImplementedError:
        return None
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    new: list[Layout] = []

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in places:
            return Given(places[id(value)])
        new.append(_layout_of(value))
        return new[-1]

    result = map_results(describe, result)
    resized = [
        (place, _layout_of(tensor))
        for place, (tensor, operand) in enumerate(zip(tensors, call.operands, strict=True))
        if tensor.shape != operand.tensor.shape
    ]
    sizes = [(each.dtype, each.size) for each in (*new, *(layout for _, layout in resized))]
    used = tensors if call.schema.reads else []
    sizes += [(each.dtype, min(each.nbytes, each.untyped_storage().nbytes())) for each in used]
    written = [o.tensor.dtype for o in call.operands if o.name in call.schema.written]
    return Shapes(
        result,
        resized,
        is_large=any(_values.is_large(*each, has_values=True) for each in sizes),
        is_large_without_values=any(_values.is_large(*each, has_values=False) for each in sizes),
        makes_floats=any(each.is_floating_point for each in [n.dtype for n in new[:1]] + written),
        largest=max((size for _, size in sizes), default=0),
    )


def _as_cudnn_lays_out(call: OperatorCall, result: Any) -> Any:
    """Its results have the channels last if its input or weight has, which meta kernels forget."""
    for tensor in call.args[_FOLLOWED.get(call.schema.name, slice(0))]:
        if (layout := suggest_memory_format(tensor)) is not torch.contiguous_format:
            break
    else:
        return result

    def laid_out(each: Tensor | None) -> Tensor | None:
        if each is None or each.dim() != tensor.dim():
            return each
        return each.contiguous(memory_format=layout)

    return map_results(laid_out, result)


def _on_meta(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise NotImplementedError
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _layout_of(tensor: Tensor) -> Layout:
    """A meta kernel may return a view of something larger, which a real kernel would not make."""
    if tensor.layout is not torch.strided:
        raise NotImplementedError
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((length - 1) * stride for length, stride in steps) if tensor.numel() else 0
    return Layout(tensor.dtype, tensor.shape, tensor.stride(), extent * tensor.itemsize)
