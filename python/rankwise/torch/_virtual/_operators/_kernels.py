"""Computes a GPU's operators on the host, even some for which PyTorch has only CUDA kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rankwise.torch._backend._gpu._cuda import HOST

from .._allocation._memory import Block
from .._api import _random
from .._meta import _operators, _values
from . import _attention, _cuda_code
from ._signatures import OperatorCall

aten = torch.ops.aten
_HALVES = {torch.float16, torch.bfloat16}


def _per_channel(values: Tensor | None, like: Tensor, otherwise: float = 0) -> Tensor | float:
    return otherwise if values is None else values.view(-1, *[1] * (like.dim() - 2))


def _other_dimensions(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _batch_norm_stats(inputs: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(inputs), _other_dimensions(inputs), correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats(
    inputs: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _widened(counts).sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((inverse_deviations**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    for running, new in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.mul_(1 - momentum).add_(new * momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_elemt(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    eps: float,
) -> Tensor:
    normal = (inputs - _per_channel(mean, inputs)) * _per_channel(scale, inputs)
    return (normal * _per_channel(weight, inputs, 1) + _per_channel(bias, inputs)).type(
        inputs.dtype
    )


def _batch_norm_backward_reduce(
    gradient: Tensor, inputs: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    dimensions, dtype = _other_dimensions(inputs), (mean if weight is None else weight).dtype
    total = _widened(gradient).sum(dimensions)
    moment = (gradient * (inputs - _per_channel(mean, inputs))).sum(dimensions)
    return total, moment, (moment * scale).type(dtype), total.clone().type(dtype)


def _batch_norm_backward_elemt(
    gradient: Tensor,
    inputs: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    count, centred = counts.sum(), inputs - _per_channel(mean, inputs)
    slope, offset = (
        _per_channel(moment / count * scale**2, inputs),
        _per_channel(total / count, inputs),
    )
    factor = _per_channel(scale if weight is None else scale * weight, inputs)
    return ((gradient - offset - centred * slope) * factor).type(inputs.dtype)


def _histogram(values: Tensor, *args: Any) -> Tensor:
    """CUDA counts integers too."""
    return torch.histc(values if values.is_floating_point() else values.double(), *args).type(
        values.dtype
    )


def _with_dtype(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A matrix product whose last argument is the dtype of its result."""

    def multiply(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        result = function(*map(_widened, args[:-1]), **kwargs).type(args[-1])
        return result if out is None else out.resize_(result.shape).copy_(result)

    return multiply


_KERNELS: dict[object, Callable[..., Any]] = {
    **_attention.KERNELS,
    aten.histc.default: _histogram,
    aten.batch_norm_stats.default: _batch_norm_stats,
    aten.batch_norm_gather_stats_with_counts.default: _batch_norm_gather_stats,
    aten.batch_norm_elemt.default: _batch_norm_elemt,
    aten.batch_norm_backward_reduce.default: _batch_norm_backward_reduce,
    aten.batch_norm_backward_elemt.default: _batch_norm_backward_elemt,
    **{
        getattr(getattr(aten, name), overload): _with_dtype(getattr(torch, name))
        for name in ("mm", "bmm", "addmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
}


def compute(call: OperatorCall, gpu: int) -> Any:
    """Returns the results of an operator that runs on that GPU, or on the host."""

    def on_values(args: Any, kwargs: dict[str, Any]) -> Any:
        if gpu == HOST:
            return call.operator(*args, **kwargs)
        function = functools.partial(_on_host, call.operator, gpu)
        if call.schema.is_random:
            return _random.draw(function, call.schema.argument_names, args, kwargs, gpu)
        return function(*args, **kwargs)

    if _values.is_on:
        return _operators.run(call, on_values, on_gpu=gpu != HOST)
    return on_values(call.args, call.kwargs)


def _on_host(operator: Any, gpu: int, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _KERNELS.get(operator, operator)(*args, **kwargs)
    except NotImplementedError as error:
        if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU"):
            what = f"the operator {operator.name()}, which only CUDA has"
            raise _cuda_code.refusal(what) from error
        dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, Tensor)}
        if operator._schema.is_mutable or len(narrow := dtypes & _HALVES) != 1:
            raise
    except RuntimeError:
        if "device" in kwargs and "generator" not in kwargs:
            # The host may have had no room for a tensor for which the GPU has none either.
            wanted = operator(*args, **kwargs | {"device": torch.device("meta")})
            Block(gpu, wanted.nbytes).allocate()
        raise
    # CUDA has more kernels in half precision than the host has.
    (half,) = narrow
    result = operator(
        *tree_map_only(Tensor, lambda t: t.float() if t.dtype is half else t, args), **kwargs
    )
    return tree_map_only(Tensor, lambda t: t.type(half) if t.dtype is torch.float32 else t, result)
