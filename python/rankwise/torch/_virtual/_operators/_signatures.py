"""Sums up an operator's call by all that its time and the shapes of its results depend on."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, strided

from rankwise.torch._util._schemas import Schema

from ._operands import Operand

_PLAIN = (int, bool, type(None), str)


class OperatorCall(NamedTuple):
    operator: Any
    schema: Schema
    args: Any
    kwargs: dict[str, Any]
    operands: list[Operand]
    signature: Hashable


def call_of(
    operator: Any, schema: Schema, args: Any, kwargs: dict[str, Any], operands: list[Operand]
) -> OperatorCall:
    # A learning rate changes in every step, and changes nothing here.
    keeps_floats = not schema.is_elementwise
    signature = operator, *kwargs, _summary((*args, *kwargs.values()), keeps_floats)
    return OperatorCall(operator, schema, args, kwargs, operands, signature)


def _summary(values: Iterable[Any], keeps_floats: bool) -> tuple[object, ...]:
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts += kind, value
        elif isinstance(value, Tensor):
            parts += value.dtype, value.shape, value.layout is strided and value.stride()
        elif kind is list or kind is tuple:
            parts.append(_summary(value, keeps_floats))
        elif kind is float:
            parts.append(repr(value) if keeps_floats else kind)
        else:  # A dtype, a layout or a format counts by its value, and a generator does not.
            parts.append(kind if kind.__name__.endswith("Generator") else str(value))
    return tuple(parts)
