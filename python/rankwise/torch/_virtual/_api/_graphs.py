"""CUDA graphs on a virtual GPU.

A capture computes nothing on CUDA. Here its operators run, so that their results have shapes and
their races are found, and at its end the tensors that they changed get their old values back.
Under "meta", a replay only queues the same kernels again.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _commands
from .._allocation import _memory
from .._meta import _values
from . import _random

_saved: dict[int, tuple[Any, bytes]] = {}  # Each written storage and its old bytes, by its id.
_pools = itertools.count(1)


def pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


def save(storages: Iterable[Any]) -> None:
    for storage in () if _values.is_on else storages:
        if id(storage) not in _saved:
            _saved[id(storage)] = storage, ctypes.string_at(storage.data_ptr(), storage.nbytes())


def add_operator(operator: Any, args: Any, kwargs: dict[str, Any], result: Any, gpu: int) -> None:
    """The graph keeps the memory of the tensors, and a scalar of the host keeps today's value."""
    if _values.is_on:
        return

    def kept(tensor: Tensor) -> Tensor:
        return tensor.detach() if tensor.is_cuda or tensor.dim() else tensor.clone()

    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cuda", gpu)}
    args, kwargs, result = tree_map_only(Tensor, kept, (args, kwargs, result))

    storages = [
        _memory.storage_of(t) for t in tree_leaves((args, kwargs, result)) if isinstance(t, Tensor)
    ]
    sizes = [storage.nbytes() for storage in storages]

    def replay() -> None:
        if any(storage.nbytes() < size for storage, size in zip(storages, sizes, strict=True)):
            raise RuntimeError(f"a graph is replayed after the memory of its {operator} was freed")
        again = operator(*args, **kwargs)
        for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
            if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)

    assert _commands.capture is not None
    _commands.capture.append(replay)


class CUDAGraph:
    def __init__(self, *_: object, **__: object) -> None:
        self._steps: list[Callable[[], object]] | None = None
        self._pool: object = None
        self._random_states: list[tuple[list[int], list[int]]] = []

    def capture_begin(self, pool: object = None, *_: object, **__: object) -> None:
        gpu = torch.cuda.current_device()
        if _commands.current_stream(gpu) == _commands.default_stream(gpu):
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        _commands.synchronize()
        self._pool = pool or pool_handle()
        self._random_states = [(each.state, list(each.state)) for each in _random.all_generators()]
        _commands.capture = []

    def capture_end(self) -> None:
        self._steps, _commands.capture = _commands.capture, None
        _commands.synchronize()
        for storage, old in _saved.values():
            ctypes.memmove(storage.data_ptr(), old, min(len(old), storage.nbytes()))
        _saved.clear()
        for state, old_state in self._random_states:
            state[:] = old_state

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        _commands.take_host_time(_commands.operator_seconds)
        _commands.current.is_replaying = True
        try:
            with (
                torch.no_grad(),
                torch._C._AutoDispatchBelowADInplaceOrView(),
                torch._C._DisableAutocast(),
            ):
                for step in self._steps:
                    step()
        finally:
            _commands.current.is_replaying = False

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> object:
        return self._pool

    def instantiate(self) -> None:
        """There is nothing to prepare."""

    def register_generator_state(self, generator: object) -> None:
        """Every generator goes on from replay to replay."""


class graph:
    """It takes the place of torch.cuda.graph."""

    default_capture_stream: Any = None

    def __init__(
        self, cuda_graph: CUDAGraph, pool: object = None, stream: Any = None, *_: Any, **__: Any
    ) -> None:
        graph.default_capture_stream = graph.default_capture_stream or torch.cuda.Stream()
        self.cuda_graph, self.pool = cuda_graph, pool
        self.capture_stream = stream or graph.default_capture_stream
        self._on_stream = torch.cuda.stream(self.capture_stream)

    def __enter__(self) -> Self:
        self._on_stream.__enter__()
        self.cuda_graph.capture_begin(self.pool)
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self.cuda_graph.capture_end()
        finally:
            self._on_stream.__exit__(*exception)
