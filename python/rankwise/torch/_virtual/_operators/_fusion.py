"""Gives a function under torch.compile the time and the memory of its fused kernels.

The function runs eagerly. Memory-bound operators that follow each other form a chain, which counts
as one kernel and reads each input once. A result of the chain takes no memory and no time until
something else needs it. Until then it keeps the blocks from which it was computed, so one that only
the backward pass needs counts as computed again there, as the compiler would have it.
"""

import bisect
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rankwise._core import GpuAction
from rankwise.torch._util._private import private, wrap

from .. import _commands
from .._allocation import _memory
from .._allocation._memory import Block
from . import _costs
from ._operands import Operand, operands_of

# The host's time for the guards and the wrappers of a compiled function, in that of operators.
_OPERATORS_PER_CALL = 12
# A result that is this many times smaller than its input is cheaper to keep than to compute again.
_WORTH_KEEPING = 4
# A later chain computes a result again if its inputs are less than this many times its size.
_WORTH_COMPUTING = 1.25
_MOST_CALLS = 100_000


class _Chain:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.is_backward = _is_backward()
        self.read = weakref.WeakKeyDictionary[Block, int]()  # The bytes of each input so far.
        self.written = weakref.WeakSet[Block]()  # The blocks in memory that it has changed.
        self.results: list[weakref.ref[Block]] = []


_depth = 0  # Of the compiled functions that are running.
_in_graph = False  # Whether the latest of them is captured into a CUDA graph.
# In turn, the first number of autograd's nodes that a compiled call has made, and the next one.
_bounds: list[int] = []
_chain: _Chain | None = None
# The results of the running call, and whether autograd may have saved each.
_results: list[tuple[weakref.ref[Block], bool]] = []
_next_node = torch._C._autograd._get_sequence_nr


def install() -> None:
    torch.compiler.set_stance("force_eager")  # Inductor would write Triton kernels.
    wrap(private("torch._dynamo.eval_frame", "OptimizeContext"), "__call__", _compile)


def is_compiled() -> bool:
    """Whether the present operator is part of a compiled function, or of its backward pass."""
    if _depth or not _bounds:
        return bool(_depth)
    node = torch._C._current_autograd_node()
    return node is not None and bisect.bisect(_bounds, node._sequence_nr()) % 2 == 1


def host_seconds() -> float:
    """The time in which compiled code launches one kernel."""
    return 0 if _in_graph else _commands.operator_seconds


def add(operands: list[Operand], outputs: list[Operand], written: set[str], stream: int) -> float:
    """Adds an operator to the chain, and returns the time that it adds."""
    global _chain
    seconds = 0.0
    if _chain is None or _chain.stream != stream or _chain.is_backward != _is_backward():
        end_chain()
        _chain, seconds = _Chain(stream), _costs.model.memory_seconds(0)
        _commands.take_host_time(host_seconds())
    size, sources = 0, set[Block]()
    changed = [output.storage.rankwise_place for output in outputs]
    for tensor, storage, name in operands:
        if type(block := storage.rankwise_place) is not Block:
            continue
        is_state = name in written and block.chain is not _chain
        if block.sources is not None and (is_state or not _computes(_chain, block, block.sources)):
            write(block)
        for source in (block,) if block.sources is None else block.sources:
            read = _chain.read.get(source, 0)
            more = min(source.size - read, tensor.nbytes if source is block else source.size)
            _chain.read[source], size = read + more, size + more
            sources.add(source)
        if name in written and block.sources is not None:
            changed.append(block)
        elif name in written and block not in _chain.written:
            _chain.written.add(block)
            size += min(tensor.nbytes, block.size)
    largest = max((source.size for source in sources), default=0)
    for block in changed:
        block.sources, block.chain = sources, _chain
        _chain.results.append(weakref.ref(block))
        if _depth:
            _results.append((weakref.ref(block), torch.is_grad_enabled()))
        if block.size * _WORTH_KEEPING <= largest:
            write(block)
    return seconds + _streaming_seconds(size)


def write(block: Block) -> None:
    """Gives a chain's result its memory, and takes the time of writing it."""
    block.allocate()
    block.sources = block.chain = None
    stream, seconds = _commands.current_stream(block.gpu), _streaming_seconds(block.size)
    _commands.queue(GpuAction.LAUNCH, stream, name="fused kernel's result", seconds=seconds)


def end_chain_and_write(operands: list[Operand]) -> None:
    """Puts the tensors into memory, since something other than a fused kernel will use them."""
    end_chain()
    for operand in operands:
        if type(block := operand.storage.rankwise_place) is Block and block.sources is not None:
            write(block)


def end_chain() -> None:
    """In a backward pass it writes each result that is still alive, since all will be needed."""
    global _chain
    chain, _chain = _chain, None
    for result in chain.results if chain is not None and chain.is_backward else ():
        if (block := result()) is not None and block.sources is not None:
            write(block)


def _computes(chain: _Chain, block: Block, sources: set[Block]) -> bool:
    """Whether the chain computes a result that is not in memory, in place of reading it."""
    is_cheap = sum(source.size for source in sources) < _WORTH_COMPUTING * block.size
    return block.chain is chain or chain.is_backward or is_cheap


def _is_backward() -> bool:
    """Activation checkpointing runs a forward pass within the backward pass."""
    return torch._C._current_graph_task_id() >= 0 and not torch.is_grad_enabled()


def _streaming_seconds(size: int) -> float:
    return _costs.model.memory_seconds(size) - _costs.model.memory_seconds(0)


def _compile(make: Any, context: Any, function: Any) -> Any:
    """For a module, PyTorch comes back here with the module's `__call__`."""
    compiled = make(context, function)
    if isinstance(compiled, torch.nn.Module | type):
        return compiled
    uses_graphs = bool((context.compiler_config or {}).get("triton.cudagraphs"))

    @functools.wraps(compiled)
    def run(*args: Any, **kwargs: Any) -> Any:
        if _depth or not _memory.allocators:
            return compiled(*args, **kwargs)
        return _run_compiled(functools.partial(compiled, *args, **kwargs), uses_graphs)

    return run


def _run_compiled(function: Callable[[], Any], uses_graphs: bool) -> Any:
    global _depth, _in_graph
    first_node, _in_graph = _next_node(), uses_graphs
    _commands.take_host_time(_OPERATORS_PER_CALL * _commands.operator_seconds)
    _results.clear()
    _depth += 1
    try:
        result = function()
    finally:
        _depth -= 1
        if first_node >= (_bounds[-1] if _bounds else 0):
            _bounds.extend((first_node, _next_node()))
            del _bounds[: -2 * _MOST_CALLS]
    returned = (("", leaf) for leaf in tree_leaves(result) if type(leaf) is Tensor)
    end_chain_and_write(operands_of(returned))
    has_graph = _next_node() > first_node
    for reference, may_be_saved in _results:  # What else is still alive, the program has kept.
        if (
            (block := reference())
            and block.sources is not None
            and not (has_graph and may_be_saved)
        ):
            write(block)
    return result
