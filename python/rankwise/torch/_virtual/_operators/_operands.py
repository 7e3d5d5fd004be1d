"""The tensors that an operator touches, and the commands that tell the virtual GPU of that."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise._core import GpuAction
from rankwise.torch._backend._gpu._cuda import HOST

from .. import _commands
from .._allocation import _memory
from .._allocation._memory import Block, PinnedBlock
from .._api import _backward
from .._meta import _values


class Operand(NamedTuple):
    tensor: Tensor
    storage: Any
    name: str  # The argument's.


def access_on_host(name: str, operands: Iterable[Operand], written: set[str]) -> None:
    accesses = [
        _memory.access(tensor, place, argument in written)
        for tensor, storage, argument in operands
        if type(place := storage.rankwise_place) is PinnedBlock and place.address and tensor.numel()
    ]
    if accesses:
        _commands.queue(GpuAction.ACCESS_ON_HOST, name=name, accesses=accesses)
        _commands.member.flush()


def read_on_host(tensor: Tensor, name: str) -> None:
    """Checks a read that is no operator."""
    access_on_host(name, operands_of([("self", tensor)]), set())


def operands_of(arguments: Iterable[tuple[str, Any]]) -> list[Operand]:
    found = []
    for name, value in arguments:
        if type(value) is list or type(value) is tuple:
            found += operands_of((name, each) for each in value if isinstance(each, Tensor))
        elif not isinstance(value, Tensor):
            continue
        elif value.layout is torch.strided:
            found.append(Operand(value, _memory.storage_of(value), name))
        else:
            found += operands_of((name, part) for part in _memory.parts_of(value))
    return found


def outputs_of(result: Any) -> list[Operand]:
    return operands_of(("", each) for each in (result if type(result) is tuple else (result,)))


def place_outputs(result: Any, gpu: int, is_fused: bool = False) -> list[Operand]:
    """Returns the new tensors."""
    new = [each for each in outputs_of(result) if each.storage.rankwise_place is None]
    for output in new:
        if output.storage.rankwise_place is None:
            _memory.put_on_gpu(output.storage, gpu, is_fused)
    return new


def queue_kernel(
    kernel: str, written: set[str], gpu: int, operands: list[Operand], seconds: float
) -> None:
    """An operand without a name is a new tensor."""
    stream, accesses = _commands.current_stream(gpu), []
    for tensor, storage, name in operands:
        block = storage.rankwise_place
        if type(block) is Block:
            _memory.note_stream(block, stream)
            if tensor.requires_grad:
                _backward.note_stream(gpu, stream)
        if block and block.address and tensor.numel():
            accesses.append(_memory.access(tensor, block, not name or name in written))
    _commands.queue(GpuAction.LAUNCH, stream, 0, kernel, accesses, seconds)
    if _commands.capture is not None and _values.is_on:  # A replay has nothing to compute.
        _commands.capture.append(
            lambda: _commands.queue(
                GpuAction.LAUNCH, _commands.current_stream(gpu), 0, kernel, accesses, seconds
            )
        )


def gpu_of(operand: Operand) -> int:
    place = operand.storage.rankwise_place
    return HOST if place is None else int(place.gpu)
