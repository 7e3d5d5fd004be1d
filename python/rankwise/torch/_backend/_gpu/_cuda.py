"""All that the calls on NCCL ask of torch.cuda. A GPU is known by its index."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.cuda import Stream
from torch.futures import Future

HOST = -1  # Stands where a GPU's index would.


def has_gpu() -> bool:
    """It asks NVML, and so starts no CUDA context."""
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def gpu_of(tensor: Tensor) -> int:
    return tensor.get_device() if tensor.is_cuda else HOST


def empty(elements: int, dtype: torch.dtype, gpu: int) -> Tensor:
    return torch.empty(elements, dtype=dtype, device=torch.device("cuda", gpu))


def current_stream(gpu: int) -> Stream:
    return torch.cuda.current_stream(gpu)


def current_handle(gpu: int) -> int:
    """The current stream's cudaStream_t. This is quicker than making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def new_stream(gpu: int) -> Stream:
    return torch.cuda.Stream(gpu)


def on_stream(stream: Stream) -> AbstractContextManager[object]:
    return torch.cuda.stream(stream)


def record_stream(tensor: Tensor, stream: Stream) -> None:
    """Once the tensor is freed, the allocator keeps its memory until `stream` has caught up."""
    tensor.data.record_stream(stream)  # Its schema declares a write, which autograd need not see.


def completed_future(tensors: list[Tensor], gpus: Iterable[int]) -> "Future[list[Tensor]]":
    """Its waits and callbacks follow the work that is on the current streams of `gpus` now."""
    future = Future[list[Tensor]](devices=[torch.device("cuda", gpu) for gpu in gpus])
    future.set_result(tensors)
    return future
