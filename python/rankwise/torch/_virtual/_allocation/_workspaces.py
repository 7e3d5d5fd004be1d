"""The memory that CUDA's libraries take from PyTorch's allocator besides an operator's results."""

import torch

from .. import _commands
from .._api import _properties
from .._operators._signatures import OperatorCall
from ._allocator import MIB
from ._memory import Block

_FUSED_ATTENTION_BACKWARD = {
    f"aten::_scaled_dot_product_{kernel}_attention_backward" for kernel in ("flash", "cudnn")
}
_for_cublas: dict[tuple[int, bool], Block] = {}


def take(call: OperatorCall, gpu: int) -> None:
    """Call it while the operator's results have their memory."""
    if call.schema.tf32_setting == "matmul":
        # Each thread has one for each stream, and autograd has a thread of its own.
        key = _commands.current_stream(gpu), torch._C._current_graph_task_id() >= 0
        if key not in _for_cublas:
            size = 32 * MIB if _properties.kind().major >= 9 else 8 * MIB + 128 * 1024
            _for_cublas[key] = Block(gpu, size).allocate(("cuBLAS workspaces", 0))
    elif call.schema.name in _FUSED_ATTENTION_BACKWARD:
        # The queries' gradient is summed in float32. Grouped heads first get a gradient each.
        query, key = call.args[1:3]
        repeats = query.shape[1] // key.shape[1]
        Block(gpu, 4 * query.numel() + (2 * repeats * key.nbytes if repeats > 1 else 0)).allocate()


def clear() -> None:
    _for_cublas.clear()
