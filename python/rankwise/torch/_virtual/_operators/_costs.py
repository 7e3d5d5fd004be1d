"""Asks the library's cost model for the time of each operator, and keeps the answers."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise import _core
from rankwise.torch._util._text import dtype_name

from ._operands import outputs_of
from ._signatures import OperatorCall

_MOST_KEPT = 100_000  # A program whose shapes always change must not fill the memory.
_precision_of = torch._C._get_fp32_precision_getter


class Cost(NamedTuple):
    seconds: float
    kernels: int
    is_modelled: bool
    is_fusable: bool


model: _core.KernelModel
unmodelled = Counter[str]()  # The nanoseconds of each operator that has no model.
_kept: dict[Hashable, Cost] = {}


def install(cluster: str) -> None:
    global model
    model = _core.KernelModel(cluster)


def cost_of(call: OperatorCall, result: Any) -> Cost:
    schema = call.schema
    tf32 = bool(schema.tf32_setting) and _precision_of("cuda", schema.tf32_setting) == "tf32"
    key = (call.signature, tf32) if tf32 else call.signature
    if (cost := _kept.get(key)) is None:
        cost = _ask(call, result, tf32)
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        if not schema.synchronizes:  # Otherwise its values may decide the size of its results.
            _kept[key] = cost
    if not cost.is_modelled:
        note_unmodelled(schema.name, cost.seconds)
    return cost


def of_unknown_kernel(name: str, tensors: list[Tensor]) -> float:
    """Returns the time of reading or writing each of the tensors once."""
    seconds = model.memory_seconds(sum(tensor.nbytes for tensor in tensors))
    note_unmodelled(name, seconds)
    return seconds


def note_unmodelled(name: str, seconds: float) -> None:
    unmodelled[name] += round(seconds * 1e9)


def _ask(call: OperatorCall, result: Any, tf32: bool) -> Cost:
    schema = call.schema
    given = dict(zip(schema.argument_names, call.args, strict=False)) | call.kwargs
    arguments = [
        _argument(given.get(each.name, each.default_value), each.name in schema.written)
        for each in call.operator._schema.arguments
    ]
    inputs = {id(operand.storage) for operand in call.operands}
    results = [_spec(o.tensor, False) for o in outputs_of(result) if id(o.storage) not in inputs]
    is_pointwise = torch.Tag.pointwise in call.operator.tags
    return Cost(*model.cost(schema.name, arguments, results, is_pointwise, tf32))


def _argument(value: Any, is_written: bool) -> object:
    if isinstance(value, Tensor):
        return _spec(value, is_written) if value.layout is torch.strided else None
    if isinstance(value, int | float):
        return float(value)
    if not isinstance(value, list | tuple):
        return None
    if all(isinstance(each, int) for each in value):
        return [int(each) for each in value]
    tensors = [each for each in value if isinstance(each, Tensor) and each.layout is torch.strided]
    return [_spec(each, is_written) for each in tensors] or None


def _spec(tensor: Tensor, is_written: bool) -> _core.TensorSpec:
    name = dtype_name(tensor.dtype)
    return _core.TensorSpec(name, tensor.itemsize, tensor.shape, tensor.stride(), is_written)
