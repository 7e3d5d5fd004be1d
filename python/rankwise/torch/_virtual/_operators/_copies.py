"""Copies between the host and a GPU, and between two GPUs."""

from typing import Any

import torch
from torch import Tensor

from rankwise.torch._backend._gpu._cuda import HOST

from .. import _commands
from .._allocation import _memory
from .._allocation._memory import PinnedBlock
from .._api import _backward, _graphs
from . import _costs, _fusion, _kernels
from ._operands import Operand, gpu_of, outputs_of, place_outputs, queue_kernel
from ._signatures import OperatorCall


def read_back(tensor: Tensor) -> None:
    """Stands for the copy of a GPU's tensor to the host, where PyTorch reads it without one."""
    operand = Operand(tensor, _memory.storage_of(tensor), "self")
    gpu = gpu_of(operand)
    _begin([operand])
    seconds = _costs.model.copy_seconds(tensor.nbytes, False)
    queue_kernel("aten::_to_copy", set(), gpu, [operand], seconds)
    _commands.await_values(_commands.current_stream(gpu))


def copy_across(call: OperatorCall, target: int) -> Any:
    """A copy between the host and a GPU makes the host wait, unless it is left to the stream."""
    _, schema, args, kwargs, operands, _ = call
    makes_tensor, source = not schema.written, operands[-1]
    origin = gpu_of(source)
    non_blocking = bool(kwargs.get("non_blocking") or any(args[2:]))
    gpu = target if origin == HOST else origin
    stream = _commands.current_stream(gpu)
    if _commands.capture is not None and not makes_tensor:
        _graphs.save([operands[0].storage])
    _begin(operands)
    result = _kernels.compute(call, gpu)
    destination = outputs_of(result)[0]
    if not makes_tensor:
        _backward.return_gradient(source.tensor)
    elif target != HOST:
        place_outputs(result, target)
    elif non_blocking:
        _memory.pin(destination.storage)

    if HOST not in (origin, target):  # PyTorch makes each GPU's stream wait for the other's.
        other = _commands.current_stream(target)
        _commands.wait_for_stream(stream, other)
        seconds = _costs.model.copy_seconds(destination.tensor.nbytes, True)
        queue_kernel(schema.name, schema.written, gpu, [source, destination], seconds)
        _commands.wait_for_stream(other, stream)
        _memory.record_stream(destination.storage.rankwise_place, stream)
    else:
        place = (source if origin == HOST else destination).storage.rankwise_place
        is_pinned = type(place) is PinnedBlock
        if is_pinned and non_blocking:
            place.give_address()
        seconds = _costs.model.copy_seconds(destination.tensor.nbytes, is_pinned)
        queue_kernel(schema.name, schema.written, gpu, [source, destination], seconds)
        # CUDA stages pageable memory, which makes the host wait only for a copy to the host.
        # A compiled function, which runs eagerly here, would have a scalar as a constant.
        is_constant = _commands.capture is not None and origin == HOST and not source.tensor.dim()
        if target == HOST and not (non_blocking and is_pinned):
            _commands.await_values(stream)
        elif not (non_blocking or is_constant):
            _commands.synchronize_stream(stream)
    if _commands.capture is not None:
        copy = torch.ops.aten.copy_.default
        _graphs.add_operator(copy, (result, source.tensor, True), {}, result, gpu)
    return result


def _begin(operands: list[Operand]) -> None:
    _fusion.end_chain_and_write(operands)
    _commands.take_host_time(_commands.operator_seconds)
