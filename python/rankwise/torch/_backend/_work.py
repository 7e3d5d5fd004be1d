"""The handle that PyTorch gets for a call."""

import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._core import Kind

from . import _futures, _timeouts
from ._call import ANY_SOURCE, Call
from ._endpoint import Endpoint
from ._gpu._gpu_calls import Batch


class Work(dist.Work):
    """What PyTorch waits on. It stands for any number of calls."""

    calls: Sequence[Call] = ()  # On the host.
    batches: Sequence[Batch] = ()  # On the GPU. Any number of streams may wait for them.
    parts: Sequence["Work"] = ()  # Their calls are among its own, and so not dropped.
    source = -1  # The sender, once its receive is no longer among `calls`.
    _future: "torch.futures.Future[list[Tensor]] | None" = None

    def __init__(
        self, endpoint: Endpoint, calls: list[Call], outputs: list[Tensor], alone: bool
    ) -> None:
        super().__init__()
        self.calls = calls
        self._endpoint = endpoint
        self._outputs = outputs
        self._alone = alone

    def __del__(self) -> None:
        if self.calls:
            self._endpoint.dropped.extend(call for call in self.calls if not call.ended)
        if self.batches and (gpu := self._endpoint.gpu):
            gpu.dropped.extend(batch for batch in self.batches if batch.started and batch.calls)

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        if self.batches:
            self._wait_on_gpu(_timeouts.given(timeout))
        if calls := self.calls:
            timeout_ns = _timeouts.given(timeout)
            for call in calls:
                self._endpoint.wait(call, timeout_ns)
            self.source, self.calls = self._source_rank(), []
            if not self._alone:
                self._endpoint.end_dropped()
        return True

    def _wait_on_gpu(self, timeout_ns: int | None = None) -> None:
        if gpu := self._endpoint.gpu:
            for batch in self.batches:
                gpu.wait(batch, timeout_ns)

    synchronize = block_current_stream = _wait_on_gpu

    def is_completed(self) -> bool:
        if (gpu := self._endpoint.gpu) and not all(map(gpu.test, self.batches)):
            return False
        return all(self._endpoint.test(call) for call in self.calls)

    def is_success(self) -> bool:
        return self.is_completed()

    def _source_rank(self) -> int:
        """The sender's rank in the group, or -1 if there is none yet."""
        for call in self.calls:
            if call.is_transfer and call.kind is Kind.RECV and call.peer != ANY_SOURCE:
                return call.peer
        return self.source

    source_rank = _source_rank

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._future is None:
            caller = sys._getframe().f_back
            gpu, outputs = self._endpoint.gpu, self._outputs
            only_on_gpu = self.batches and outputs and not self.calls
            if gpu and gpu.has_futures and only_on_gpu and not _futures.needs_type(outputs, caller):
                self._future = gpu.future(self.batches, outputs)
            else:
                may_defer = gpu is not None and not gpu.has_futures
                in_flight = bool(self.calls) or (may_defer and any(b.calls for b in self.batches))
                joining = self._endpoint.join_work is not None
                self._future = _futures.make(self.wait, in_flight, joining, outputs, caller)
        return self._future
