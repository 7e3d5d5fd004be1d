"""Takes operators apart for a GPU's tensors as PyTorch does on CUDA, and not as on the host.

Their kernels, their times and what they save for the backward pass all differ.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_library: torch.library.Library


def install() -> None:
    global _library
    _library = torch.library.Library("aten", "IMPL")
    _library.impl("dropout", _dropout, "AutogradCPU")
    _library.impl("one_hot", _one_hot, "AutogradCPU")
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is replaced.
        # An operator that has a kernel of its own is not taken apart.
        _library.impl("_fused_rms_norm", _rms_norm, "CPU", allow_override=True)
        _library.impl("_fused_rms_norm_backward", _rms_norm_backward, "CPU", allow_override=True)
    _library.impl("rms_norm", _choose_rms_norm, "AutogradCPU")


def _dropout(tensor: Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and tensor.is_cuda and tensor.numel():
        return aten.native_dropout(tensor, p, train)[0]
    return aten.dropout.default._op_dk(_COMPOSITE, tensor, p, train)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    """On the host it checks the values, for which the host would wait for the GPU."""
    if num_classes < 0 or tensor.dtype is not torch.int64 or not tensor.is_cuda:
        return aten.one_hot.default._op_dk(_COMPOSITE, tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _choose_rms_norm(
    tensor: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if tensor.is_cuda and (weight is None or weight.dtype is tensor.dtype):
        return aten._fused_rms_norm(tensor, shape, weight, eps)[0]
    return _rms_norm(tensor, shape, weight, eps)[0]


def _rms_norm(*args: Any) -> Any:
    return aten._fused_rms_norm.default._op_dk(_COMPOSITE, *args)


def _rms_norm_backward(
    gradient: Tensor,
    tensor: Tensor,
    shape: list[int],
    scale: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    inner = list(range(-len(shape), 0))
    normal, gradient = tensor * scale, gradient.type(scale.dtype)
    scaled = gradient if weight is None else gradient * weight
    of_input = (scaled - normal * (scaled * normal).mean(inner, keepdim=True)) * scale
    of_weight = (gradient * normal).reshape(-1, *shape).sum(0)
    return (
        of_input.type(tensor.dtype) if wanted[0] else None,
        of_weight.type(weight.dtype) if wanted[1] and weight is not None else None,
    )
