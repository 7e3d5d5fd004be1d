"""The handle that PyTorch gets for a call."""

import sys
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._endpoint import Call, Endpoint
from ._private import private


class Work(dist.Work):
    """What PyTorch waits on. It stands for any number of calls."""

    def __init__(
        self, endpoint: Endpoint, calls: list[Call], outputs: list[Tensor], alone: bool
    ) -> None:
        super().__init__()
        self.calls = calls
        self.source = -1  # Of a receive.
        self._endpoint = endpoint
        self._outputs = outputs
        self._alone = alone
        self._future: torch.futures.Future[list[Tensor]] | None = None
        for call in calls:
            call.work = weakref.ref(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.calls:
            for call in self.calls:
                self._endpoint.wait(call)
            self.calls = []
            if not self._alone:
                self._endpoint.end_dropped()
        return True

    def is_completed(self) -> bool:
        return all(self._endpoint.test(call) for call in self.calls)

    def is_success(self) -> bool:
        return self.is_completed()

    def _source_rank(self) -> int:
        return self.source

    source_rank = _source_rank

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        # A future is waited for in PyTorch's C++, unseen, so it must be complete by then. DDP waits
        # in a callback at the end of the backward pass, which it queues after this one.
        if self._future is None:
            future = self._future = torch.futures.Future[list[Tensor]]()

            def complete() -> None:
                future.set_result(self.result())

            if self.calls and _is_ddp(sys._getframe().f_back):
                engine = private("torch.autograd", "Variable._execution_engine")
                engine.queue_callback(complete)
            else:
                complete()
        return self._future


def _is_ddp(caller: Any) -> bool:
    """Whether the caller is C++ code in a hook on a parameter's gradient."""
    if caller is not None and caller.f_code.co_name != "_engine_run_backward":
        return False
    node = private("torch._C", "_current_autograd_node")()
    return node is not None and node.name().endswith("AccumulateGrad")
