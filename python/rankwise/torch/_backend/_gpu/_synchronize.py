"""Makes `torch.cuda.synchronize()` end the calls on GPU tensors, as it does on NCCL.

The GPU knows nothing of a call that runs on the host, or that has not been launched yet. Nor does
it know that a call has failed.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# torch.cuda and torch.accelerator look these up at each call, however they were imported.
_FUNCTIONS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")


class _AfterCalls:
    def __init__(self, synchronize: Callable[..., Any]) -> None:
        self._synchronize = synchronize

    def __call__(self, *arguments: object) -> Any:
        if endpoint := getattr(dist.group.WORLD, "endpoint", None):
            endpoint.wait_for_gpu_calls()
        return self._synchronize(*arguments)


def install() -> None:
    for name in _FUNCTIONS:
        function = getattr(torch._C, name, None)
        if function is not None and not isinstance(function, _AfterCalls):
            setattr(torch._C, name, _AfterCalls(function))
