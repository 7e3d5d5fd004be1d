"""Gives a backward pass the order among streams that it has on CUDA.

There, each operator of the backward pass runs on the stream of its forward operator, and autograd
adds the waits. Here the whole pass runs on the caller's stream. So that stream first waits for the
streams of the forward pass, and those wait for it afterwards.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from .. import _commands

passes = 0  # The number of backward passes that have begun on a GPU.
_streams: dict[int, int] = {}  # The GPU of each stream that has ever added to a graph.


def note_stream(gpu: int, stream: int) -> None:
    if stream not in _streams and torch.is_grad_enabled():
        _streams[stream] = gpu


class _ToOwnDevice:
    __torch_unserializable__ = True  # Otherwise PyTorch warns of the hook when it saves the tensor.

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._device = weakref.ref(tensor), tensor.device

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        tensor = self._tensor()
        device = self._device if tensor is None else tensor.device
        return None if gradient is None else gradient.to(device)


def return_gradient(tensor: Tensor) -> None:
    """An operator on another device uses the tensor. Autograd would leave its gradient there."""
    if tensor.requires_grad and torch.is_grad_enabled():
        hooks = (tensor._backward_hooks or {}).values()
        if not any(isinstance(hook, _ToOwnDevice) for hook in hooks):
            tensor.register_hook(_ToOwnDevice(tensor))


class _Engine:
    def __init__(self, engine: Any, at_end: Callable[[], None]) -> None:
        self._engine, self._at_end = engine, at_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        global passes
        if _streams and torch._C._current_graph_task_id() < 0:
            passes += 1
            _commands.take_host_time(_commands.backward_seconds)
        pairs = [(stream, _commands.current_stream(gpu)) for stream, gpu in _streams.items()]
        for forward, own in pairs:
            _commands.wait_for_stream(own, forward)
        result = self._engine.run_backward(*args, **kwargs)
        self._at_end()
        for forward, own in pairs:
            _commands.wait_for_stream(forward, own)
        return result


def install(at_end: Callable[[], None]) -> None:
    Variable._execution_engine = _Engine(Variable._execution_engine, at_end)  # type: ignore[assignment]
