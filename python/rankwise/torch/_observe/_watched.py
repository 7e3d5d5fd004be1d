"""The parameters that the checks have been told of. Nothing here keeps one alive."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankwise.torch._checks._records import Parameter
from rankwise.torch._util._private import wrap

from . import _iteration, _parameters


class Watched:
    def __init__(self, tensor: Tensor, description: Parameter) -> None:
        self.number = next(_numbers)
        self.steps = 0
        self.unsent: Parameter | None = description
        self.tensor: Callable[[], Tensor | None]
        self.follow(tensor)

    def follow(self, tensor: Tensor) -> None:
        key = id(tensor)
        self.tensor, by_id[key] = weakref.ref(tensor, lambda _: by_id.pop(key, None)), self


by_id: dict[int, Watched] = {}
_numbers = itertools.count()


def install() -> None:
    wrap(torch.utils, "swap_tensors", _swap)


def find(tensors: list[Tensor], owner: str) -> list[Watched]:
    """`owner` names the optimizer."""
    if new := [tensor for tensor in tensors if id(tensor) not in by_id]:
        descriptions = _parameters.describe(new, owner, _iteration.backward_passes)
        for tensor, description in zip(new, descriptions, strict=True):
            Watched(tensor, description)
    return [by_id[id(tensor)] for tensor in tensors]


def _swap(swap: Any, t1: Tensor, t2: Tensor) -> None:
    """Drops our weak references during `swap_tensors`, which refuses them. `Module.to` uses it."""
    watched = [(by_id[id(tensor)], tensor) for tensor in (t1, t2) if id(tensor) in by_id]
    for own, _ in watched:
        own.tensor = lambda: None
    try:
        swap(t1, t2)
    finally:
        for own, tensor in watched:
            own.follow(tensor)
