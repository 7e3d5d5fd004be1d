"""Autocast with CUDA's rules.

PyTorch applies them only to tensors that its C++ knows to be on CUDA. So each thread includes their
dispatch key, which still counts only within `autocast("cuda")`, and the kernels at that key are
replaced.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rankwise.torch._util._private import wrap

_KEY = torch._C.DispatchKey.AutocastCUDA
_library: torch.library.Library
_cast_weights: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}

# The operators under each of the rules, which have the names that PyTorch gives them.
OPERATORS = {
    "LOWER_PRECISION_FP": """
        _convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul
        einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
        _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
        _scaled_dot_product_flash_attention scaled_dot_product_attention
    """,
    "FP32": """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
        pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm
        rms_norm group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity
        poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div
        l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss
        soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist
        pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
        _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
        upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa
    """,
    "PROMOTE": """
        addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    """,
    "FP32_SET_OPT_DTYPE": """
        prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
    """,
    "DIFFERENT_REDISPATCH_SIGNATURE": """
        norm.Scalar norm.ScalarOpt_dim
    """,
}

# Changes an operator's arguments. It may return another operator, which takes a dtype.
Policy = Callable[[Any, Any, dict[str, Any]], tuple[Any, Any, dict[str, Any]]]


def install() -> None:
    global _library
    _library = torch.library.Library("aten", "IMPL")
    policies: dict[str, Policy] = {
        "LOWER_PRECISION_FP": functools.partial(_cast_all, lambda _: _lower_precision()),
        "FP32": functools.partial(_cast_all, lambda _: torch.float32),
        "PROMOTE": functools.partial(_cast_all, _widest),
        "FP32_SET_OPT_DTYPE": _set_dtype,
        "DIFFERENT_REDISPATCH_SIGNATURE": _append_dtype,
    }
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is replaced.
        for name, policy in policies.items():
            for operator in _operators_in(name):
                kernel = functools.partial(_run, policy, operator)
                _library.impl(operator, kernel, _KEY.name, allow_override=True)
    wrap(torch, "clear_autocast_cache", _clear_cache)


def enter_on_this_thread() -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)


def _clear_cache(clear: Callable[[], None]) -> None:
    _cast_weights.clear()
    clear()


def _operators_in(rule: str) -> Iterator[Any]:
    for entry in OPERATORS[rule].split():
        name, _, overload = entry.partition(".")
        if operator := getattr(getattr(torch.ops.aten, name, None), overload or "default", None):
            yield operator


def _run(policy: Policy, operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        operator, args, kwargs = policy(operator, args, kwargs)
        return operator(*args, **kwargs)


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and value.is_cuda
    )


def _lower_precision() -> torch.dtype:
    return torch.get_autocast_dtype("cuda")


def _widest(args: Any) -> torch.dtype:
    values = (each for arg in args for each in (arg if type(arg) is list else (arg,)))
    has_float32 = any(_is_eligible(value) and value.dtype is torch.float32 for value in values)
    return torch.float32 if has_float32 else _lower_precision()


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is list:
        return [_cast(each, dtype) for each in value]
    if not _is_eligible(value) or value.dtype is dtype:
        return value
    is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf
    if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
        return value.to(dtype)
    if (id(value), dtype) not in _cast_weights:
        _cast_weights[id(value), dtype] = value, value.to(dtype)
    return _cast_weights[id(value), dtype][1]


def _cast_all(choose: Callable[[Any], torch.dtype], operator: Any, args: Any, kwargs: Any) -> Any:
    dtype = choose(args)
    return operator, _cast(list(args), dtype), {k: _cast(v, dtype) for k, v in kwargs.items()}


def _set_dtype(operator: Any, args: Any, kwargs: Any) -> Any:
    place = [argument.name for argument in operator._schema.arguments].index("dtype")
    if _is_eligible(args[0]) and len(args) <= place and kwargs.get("dtype") is None:
        kwargs = kwargs | {"dtype": torch.float32}
    return operator, args, kwargs


def _append_dtype(operator: Any, args: Any, kwargs: Any) -> Any:
    """For the old overloads of `norm`."""
    if not _is_eligible(args[0]):
        return operator, args, kwargs
    if operator is torch.ops.aten.norm.Scalar:
        return torch.ops.aten.norm.ScalarOpt_dtype, (*args, 2)[:2], {"dtype": torch.float32}
    return torch.ops.aten.norm.ScalarOpt_dim_dtype, (*args, False)[:4], {"dtype": torch.float32}
