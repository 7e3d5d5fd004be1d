"""Stands in for torch.cuda, on the test double of CUDA and NCCL. It is no evidence about a GPU.

CPU tensors play CUDA tensors. The calls on them run late, on the double's streams. An operator of
PyTorch first waits for the current stream and then runs on the host, so it sees what a kernel on
that stream would see.
"""

import contextlib
import importlib.util
import os
import sys
import threading

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


def _load(name):
    spec = importlib.util.spec_from_file_location(name, os.environ["PYTHON_ON_DOUBLE"])
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_load("rankwise._core")  # In place of the package's own, so it must come first.
controls = _load("_double")

from rankwise.torch._backend._gpu import _cuda  # noqa: E402


class _InStreamOrder(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # They may wait for a call first. Their operators come back.
        if not operator.is_view:
            self._gpu.stream.synchronize()
        return operator(*args, **(kwargs or {}))


class _Future(torch.futures.Future):
    """Like a CUDA-aware one, it orders the stream that uses it after the one that completed it."""

    def wait(self):
        self.follow()
        return super().wait()

    def then(self, callback):
        self.follow()
        return super().then(callback)


class Gpu:
    """It has the methods of on_device.Gpu, and replaces those of the module `_cuda`."""

    device = "cpu"
    reference = "gloo"
    timed_runs = 1

    def __init__(self, index):
        self.index = index
        self.stream = controls.default_stream(index)
        self.recorded = []  # The address and the stream of each record_stream.
        self._streams = [self.stream]
        self._on_host = False
        self._storages = {}  # As under the caching allocator, freed memory stays mapped.

    @contextlib.contextmanager
    def installed(self, patch):
        def in_stream_order(read):
            return lambda tensor: self.stream.synchronize() or read(tensor)

        for name in ("numpy", "tolist"):  # These are no operators.
            patch.setattr(torch.Tensor, name, in_stream_order(getattr(torch.Tensor, name)))
        for name, function in {
            "has_gpu": lambda: True,
            "is_gpu": lambda device: not self._on_host,
            "gpu_of": self._gpu_of,
            "empty": lambda elements, dtype, gpu: self._kept(torch.empty(elements, dtype=dtype)),
            "current_stream": lambda gpu: self.stream,
            "current_handle": lambda gpu: self.stream.cuda_stream,
            "new_stream": lambda gpu: self.new_stream(),
            "on_stream": self.on_stream,
            "record_stream": lambda tensor, s: self.recorded.append((tensor.data_ptr(), s)),
            "completed_future": self._completed_future,
        }.items():
            patch.setattr(_cuda, name, function)
        with _InStreamOrder(self):
            yield

    def new_stream(self):
        self._streams.append(controls.new_stream(self.index))
        return self._streams[-1]

    @contextlib.contextmanager
    def on_stream(self, stream):
        outer, self.stream = self.stream, stream or self.stream
        try:
            yield
        finally:
            self.stream = outer

    @contextlib.contextmanager
    def cpu_tensors(self):
        self._on_host = True
        try:
            yield
        finally:
            self._on_host = False

    def synchronize(self):
        try:
            torch._C._cuda_synchronize()  # torch.cuda.synchronize() comes here.
        except RuntimeError as error:  # Without a GPU, PyTorch's own part fails.
            if type(error).__module__ == "rankwise":
                raise
        for stream in self._streams:
            stream.synchronize()

    @contextlib.contextmanager
    def busy(self, tensor, value):
        """A host that waits for the stream within the block hangs. The stream goes on later."""
        array = tensor.numpy()
        array.fill(-1)
        hold = controls.Hold(self.stream)
        try:
            yield
        finally:
            threading.Timer(0.05, lambda: (array.fill(value), hold.release())).start()

    def record_event(self):
        return self.stream.record_event()

    def capture(self, step):
        self.synchronize()
        with self.on_stream(self.new_stream()):
            graph = controls.Graph.capture(self.stream, step)
        return lambda: graph.launch(self.stream)

    def copies_through_host(self, step):
        """All memory is the host's here, so this lists the calls that the host has carried."""
        endpoint, calls = torch.distributed.group.WORLD.endpoint, []
        endpoint.submit = lambda call: (calls.append(call), type(endpoint).submit(endpoint, call))
        step()
        del endpoint.submit
        return calls

    def _gpu_of(self, tensor):
        if self._on_host:
            return _cuda.HOST
        self._kept(tensor)
        return self.index

    def _kept(self, tensor):
        storage = tensor.untyped_storage()
        self._storages[id(storage)] = storage
        return tensor

    def _completed_future(self, tensors, gpus):
        assert set(gpus) == {self.index}
        future, done = _Future(), self.stream.record_event()
        future.follow = lambda: self.stream.wait_event(done)
        future.set_result(tensors)
        # DDP's C++ goes past the methods above, and then runs operators on the default stream.
        if "get_future" not in sys._getframe(3).f_code.co_names:
            self._streams[0].wait_event(done)
        return future
