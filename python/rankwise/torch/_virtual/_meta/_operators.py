"""Runs an operator under "meta": it computes what is small and cheap, and skips all the rest."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._allocation._memory import storage_of
from .._operators._operands import Operand, operands_of, outputs_of
from .._operators._signatures import OperatorCall, call_of
from . import _values
from ._shapes import Given, Layout, Shapes, map_results, shapes_of
from ._values import Unbacked

_CPU = torch.device("cpu")
# Their indices are spread evenly, so that a router gives each expert the same number of tokens.
_CHOOSING = {f"aten::{name}" for name in ("topk", "sort", "argmax", "argmin", "max", "min")}
_CHOOSING |= {"aten::multinomial"}
_OVERWRITING = {"aten::fill_", "aten::zero_", "aten::copy_"}
_MOVING = {f"aten::{name}" for name in ("cat", "stack", "_to_copy", "masked_fill_")}
_MOVING |= {"aten::scatter", "aten::scatter_"}
_COUNTING = {f"aten::{name}" for name in ("histc", "index_add_", "scatter_add", "scatter_add_")}
_DRAWING = {f"aten::{name}" for name in ("bernoulli", "bernoulli_", "uniform_", "normal_")}
_CHEAP = _OVERWRITING | _MOVING | _COUNTING | _DRAWING
_LARGEST_UNPLACED = 2**24

Compute = Callable[[Any, dict[str, Any]], Any]  # It takes an operator's arguments.


def run(call: OperatorCall, compute: Compute, on_gpu: bool) -> Any:
    schema = call.schema
    if schema.name == "aten::index":
        call = _without_masks(call)
    read = _read_operands(call)
    unknown = [o for o in read if o.storage.rankwise_values or (on_gpu and o.tensor.requires_grad)]
    has_unbacked = schema.reads and any(_values.is_unbacked(o.storage) for o in call.operands)
    if unknown and schema.name.startswith("aten::_assert_async"):
        return None
    try:
        shapes = shapes_of(call)
    except Exception:
        if has_unbacked:
            raise
        shapes = None  # The host's kernel may accept the call, or else has the usual message.
    if shapes is None:
        return _compute(call, compute, unknown)
    if has_unbacked or _is_skipped(call, shapes, unknown, on_gpu):
        return _skip(call, shapes, compute)
    result = _compute(call, compute, unknown)
    if on_gpu and schema.is_random and shapes.makes_floats:  # They stand for weights or for data.
        for output in outputs_of(result):
            _values.lose(output.storage)
    return result


def _is_skipped(call: OperatorCall, shapes: Shapes, unknown: list[Operand], on_gpu: bool) -> bool:
    """For an operator whose operands all have memory. Those in `unknown` lack real values."""
    name = call.schema.name
    if not (on_gpu or unknown):  # It may make the buffers of DDP, or a part of the data.
        return shapes.makes_floats and shapes.largest > _LARGEST_UNPLACED
    is_parameter = shapes.makes_floats and not call.schema.fills
    is_strict = is_parameter or any(operand.tensor.dtype is torch.uint8 for operand in unknown)
    if shapes.is_large_without_values if is_strict else shapes.is_large:
        return True
    has_floats = any(operand.tensor.is_floating_point() for operand in unknown)
    return "attention" in name or (has_floats and (name in _CHOOSING or not _is_cheap(call)))


def _read_operands(call: OperatorCall) -> list[Operand]:
    """The old values of a tensor that is overwritten as a whole do not count."""
    if not call.schema.reads:
        return []
    if call.schema.name in _OVERWRITING:
        tensor, storage, _ = call.operands[0]
        if tensor.nbytes == storage.nbytes() and not _values.is_unbacked(storage):
            storage.rankwise_values = None
            return call.operands[1:]
    return call.operands


def _is_cheap(call: OperatorCall) -> bool:
    """These keep the meaning of a count, or of a flag such as that of a check for NaN."""
    tags = call.operator.tags
    return torch.Tag.pointwise in tags or torch.Tag.reduction in tags or call.schema.name in _CHEAP


def _without_masks(call: OperatorCall) -> OperatorCall:
    """With the entries of a mask in its place, the shape of `tensor[mask]` needs no more values."""
    tensor, indices = call.args
    if all(index is None or index.dtype is not torch.bool for index in indices):
        return call
    listed: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype is not torch.bool:
            listed.append(index)
        else:
            _values.note_read(storage_of(index))
            listed += _values.readable(index).nonzero().unbind(1)
    args = tensor, listed
    operands = operands_of(zip(call.schema.argument_names, args, strict=True))
    return call_of(call.operator, call.schema, args, {}, operands)


def _compute(call: OperatorCall, compute: Compute, unknown: list[Operand]) -> Any:
    schema, args, kwargs = call.schema, call.args, call.kwargs
    written = [operand for operand in call.operands if operand.name in schema.written]
    if any(_values.is_unbacked(operand.storage) for operand in written):
        return written[0].tensor if call.operator._schema.returns else None
    if any(_values.is_unbacked(operand.storage) for operand in unknown):
        args, kwargs = tree_map_only(Tensor, _readable, (args, kwargs))
    result = compute(args, kwargs)
    if not schema.fills and not written:
        result.zero_()  # Otherwise it could show a NaN, since what would fill it may be skipped.
    for operand in unknown if schema.reads_values else ():
        _values.lose(operand.storage)
        _values.note_read(operand.storage)
    for tensor, storage, _ in outputs_of(result) + written if unknown else ():
        _values.lose(storage)
        if tensor.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            tensor.nan_to_num_(1, 1, -1)
    return result


def _readable(tensor: Tensor) -> Tensor:
    return _values.readable(tensor) if tensor.layout is torch.strided else tensor


def _skip(call: OperatorCall, shapes: Shapes, compute: Compute) -> Any:
    """An operator without results, such as an optimizer's, leaves small tensors as they are."""
    operands = call.operands
    for place, layout in shapes.resized:
        _resize(operands[place], layout)
    for _, storage, name in operands if call.schema.written else ():
        if name in call.schema.written and name != "found_inf":
            _values.lose(storage)

    def make(described: Any) -> Any:
        if type(described) is Given:
            tensor, storage, _ = operands[described.place]
        elif type(described) is Layout:
            tensor = _new_tensor(described)
            _values.lose(storage := storage_of(tensor))
        else:
            return described
        if type(state := storage.rankwise_values) is Unbacked:
            state.value = _stand_in(call, compute, tensor.dtype)
        elif tensor.dtype is torch.int64 and call.schema.name in _CHOOSING:
            _spread_indices(call, tensor)
        elif not _values.is_large(tensor.dtype, tensor.nbytes, has_values=False):
            tensor.fill_(_stand_in(call, compute, tensor.dtype))
        return tensor

    return map_results(make, shapes.result)


def _new_tensor(layout: Layout) -> Tensor:
    dtype, shape, strides, size = layout
    if not _values.is_large(dtype, size, has_values=False):
        return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    storage = _values.unbacked_storage(size, 0)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)


def _resize(operand: Operand, layout: Layout) -> None:
    tensor, storage, _ = operand
    offset = int(tensor.storage_offset())
    size = offset * tensor.itemsize + layout.size
    is_large = _values.is_unbacked(storage) or _values.is_large(tensor.dtype, size, False)
    if size > storage.nbytes() and is_large:
        _values.resize(storage, size)
    tensor.set_(storage, offset, layout.shape, layout.strides)


def _stand_in(call: OperatorCall, compute: Compute, dtype: torch.dtype) -> float:
    """A flag, and what is computed from flags alone, follows from one element of each operand.

    So a gradient is finite and has no NaN, in whichever way the program asks.
    """
    usual = 0 if "zeros" in call.schema.name else _values.usual_stand_in(dtype)
    if not (call.operands and _is_cheap(call)) or call.schema.is_random:
        return usual
    if dtype is not torch.bool and not all(map(_is_flag, call.operands)):
        return usual
    try:
        args, kwargs = tree_map_only(Tensor, _first_element, (call.args, call.kwargs))
        value = outputs_of(compute(args, kwargs))[0].tensor.flatten()[0].item()
    except (RuntimeError, IndexError):  # Its other arguments need the whole shape.
        return usual
    return value if isinstance(value, int | float) and math.isfinite(value) else usual


def _is_flag(operand: Operand) -> bool:
    state = operand.storage.rankwise_values
    return operand.tensor.dtype is torch.bool or (type(state) is Unbacked and not state.value)


def _first_element(tensor: Tensor) -> Tensor:
    return _values.readable(tensor)[(slice(1),) * tensor.dim()].clone()


def _spread_indices(call: OperatorCall, indices: Tensor) -> None:
    """Each row's indices go on where those of the row before have ended."""
    source = call.args[0]
    dim = (dict(zip(call.schema.argument_names, call.args, strict=False)) | call.kwargs).get("dim")
    if dim is None and call.schema.name in ("aten::topk", "aten::sort", "aten::multinomial"):
        dim = -1
    if dim is None or not source.dim() or not source.numel():
        indices.zero_()
        return
    rows = indices.movedim(dim, -1) if indices.dim() == source.dim() else indices.unsqueeze(-1)
    numbers = torch.arange(rows.numel(), device=_CPU).view(rows.shape)
    if call.schema.name == "aten::sort":  # A program takes the first few of each row.
        numbers += numbers // source.shape[dim]
    rows.copy_(numbers % source.shape[dim])
