"""Attention on a virtual GPU.

DTensor, context parallelism and selective checkpointing know attention by the names of CUDA's
operators. So a GPU's tensors go to those, and their values are computed on the host.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from rankwise.torch._util._private import private, replace, wrap

from .._api import _properties
from .._meta import _values
from . import _cuda_code

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LARGEST_HEAD = 256
_forward_on_host = aten._scaled_dot_product_flash_attention_for_cpu
_backward_on_host = aten._scaled_dot_product_flash_attention_for_cpu_backward
_library: torch.library.Library


def install() -> None:
    global _library
    _library = torch.library.Library("aten", "IMPL")
    _library.impl("scaled_dot_product_attention", _choose_kernel, "AutogradCPU")
    # Plain attention serves whichever kernel the program asks for.
    wrap(torch._C, "_set_sdp_use_math", lambda enable, _: enable(True))
    # FlexAttention has no backward pass on the host, but autograd can take its reference apart.
    reference = private("torch._higher_order_ops.flex_attention", "math_attention")
    replace(flex_attention, "flex_attention_hop", functools.partial(_flex, reference))
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
    # That function only chooses among CUDA kernels for the same operators.
    if hasattr(torch.nn.attention, "activate_flash_attention_impl"):
        replace(torch.nn.attention, "activate_flash_attention_impl", lambda name: None)


def _choose_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    arguments = query, key, value, mask, dropout, is_causal
    if not query.is_cuda:
        return aten.scaled_dot_product_attention.default._op_dk(_COMPOSITE, *arguments, **options)
    scale, grouped = options.get("scale"), bool(options.get("enable_gqa"))
    keeps_sums = torch.is_grad_enabled() and any(each.requires_grad for each in arguments[:3])
    match _backend_for(query, key, value, mask, dropout, is_causal, grouped):
        case SDPBackend.FLASH_ATTENTION:
            flash = aten._scaled_dot_product_flash_attention
            return flash(query, key, value, dropout, is_causal, scale=scale)[0]
        case SDPBackend.CUDNN_ATTENTION:
            fused = aten._scaled_dot_product_cudnn_attention
        case SDPBackend.EFFICIENT_ATTENTION:
            fused = aten._scaled_dot_product_efficient_attention
        case _:
            with sdpa_kernel(SDPBackend.MATH):
                plain = aten.scaled_dot_product_attention.default
                return plain._op_dk(_COMPOSITE, *arguments, **options)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    if mask is not None:
        mask = mask.type(query.dtype).expand(*query.shape[:3], key.shape[2])
    return fused(query, key, value, mask, keeps_sums, dropout, is_causal, scale=scale)[0]


def _backend_for(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    grouped: bool,
) -> SDPBackend:
    """Chooses as PyTorch does on CUDA. With values, the host must be able to compute it too."""
    if not (
        all(
            each.dim() == 4 and each.stride(-1) == 1 and each.numel()
            for each in (query, key, value)
        )
        and query.dtype is key.dtype is value.dtype
        and query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1])
        and (mask is None or not (mask.requires_grad or is_causal))
        and (_values.is_on or (not dropout and key.shape == value.shape))
    ):
        return SDPBackend.MATH
    cuda = torch.backends.cuda
    is_half = query.dtype is not torch.float32 and query.shape[3] <= _LARGEST_HEAD
    can_use = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled()
        and is_half
        and mask is None
        and key.shape == value.shape,
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled()
        and query.shape[1] == key.shape[1],
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled() and is_half,
    }
    if _properties.kind().major >= 9 and can_use[SDPBackend.CUDNN_ATTENTION]:
        return SDPBackend.CUDNN_ATTENTION
    return next((backend for backend, can in can_use.items() if can), SDPBackend.MATH)


def _flex(reference: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Any:
    """Under "meta" it is FlashAttention, which is causal if the first query misses the last key."""
    if not (_values.is_on and query.is_cuda and key.shape == value.shape):
        return reference(query, key, value, *args)
    mask_mod, scale = args[1][-1], args[2]
    with torch._C._DisableTorchDispatch():
        first, last = torch.arange(key.shape[2], device="cpu")[[0, -1]]
        is_causal = not mask_mod(first, first, first, last)
    flash = aten._scaled_dot_product_flash_attention
    output, sums = flash(query, key, value, 0.0, is_causal, scale=scale)[:2]
    return output, sums, sums


def _unused_state() -> tuple[Tensor, Tensor, Tensor]:
    """The generator's state for dropout, and the mask for debugging."""
    seed, offset = (torch.zeros(shape, dtype=torch.uint64, device="cpu") for shape in ((2,), ()))
    return seed, offset, torch.empty(0, device="cpu")


def _unused_seed_and_offset() -> list[Tensor]:
    return [torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2)]


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    _: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    results = _forward_on_host(query, key, value, dropout, is_causal, scale=scale)
    return *results, None, None, query.shape[2], key.shape[2], *_unused_state()


def _flash_backward(*args: Any, scale: float | None = None) -> Any:
    return _backward_on_host(*args[:6], *args[10:12], scale=scale)


def _with_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    _: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    return _forward_on_host(query, key, value, dropout, is_causal, attn_mask=mask, scale=scale)


def _cudnn(*args: Any, scale: float | None = None) -> tuple[object, ...]:
    output, sums = _with_mask(*args[:7], scale=scale)
    lengths = args[0].shape[2], args[1].shape[2]
    return output, sums.unsqueeze(-1), None, None, *lengths, *_unused_seed_and_offset(), None


def _cudnn_backward(*args: Any, scale: float | None = None) -> Any:
    sums = args[5].view(args[1].shape[:3])
    return _backward_on_host(*args[:5], sums, *args[13:15], attn_mask=args[8], scale=scale)


def _efficient(*args: Any, scale: float | None = None) -> tuple[object, ...]:
    """Its sums are padded to a multiple of 32 queries."""
    output, sums = _with_mask(*args, scale=scale)
    return (
        output,
        torch.nn.functional.pad(sums, (0, -sums.shape[2] % 32)),
        *_unused_seed_and_offset(),
    )


def _efficient_backward(*args: Any, scale: float | None = None) -> Any:
    sums, is_causal = args[6][..., : args[1].shape[2]], any(args[11:])
    options = {"attn_mask": args[4], "scale": scale}
    return *_backward_on_host(*args[:4], args[5], sums, 0.0, is_causal, **options), None


def _sequences(
    query: Tensor,
    key: Tensor,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **rest: object,
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Yields the rows of each packed sequence, and the options for the host's kernel."""
    rest.pop("num_splits", None)
    if (
        dropout
        or query_ends is None
        or key_ends is None
        or any(v is not None for v in rest.values())
    ):
        raise _cuda_code.refusal("a form of aten::_flash_attention_forward that only CUDA has")
    left, right = (-1 if size is None else size for size in (window_size_left, window_size_right))
    right = 0 if is_causal else right
    bounds = (
        itertools.pairwise(torch._C.TensorBase.tolist(ends)) for ends in (query_ends, key_ends)
    )
    for (begin, end), (key_begin, key_end) in zip(*bounds, strict=True):
        if end > begin and key_end > key_begin:
            rows, columns = end - begin, key_end - key_begin
            seen = torch.ones(rows, columns, dtype=torch.bool, device="cpu")
            seen = seen if right < 0 else seen.tril(columns - rows + right)
            seen = seen if left < 0 else seen.triu(columns - rows - left)
            mask = torch.zeros(rows, columns, dtype=query.dtype, device="cpu")
            options = {"attn_mask": mask.masked_fill_(~seen, -torch.inf), "scale": scale}
            yield slice(begin, end), slice(key_begin, key_end), options


def _as_batch(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]


def _packed(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """Attention within each of the sequences that lie end to end, as `varlen_attn` asks for."""
    output = torch.zeros_like(query)
    sums = query.new_zeros(query.shape[1], query.shape[0], dtype=torch.float32)
    for rows, keys, own in _sequences(query, key, *args[:2], *args[4:6], **options):
        inputs = map(_as_batch, (query[rows], key[keys], value[keys]))
        result, logsumexp = _forward_on_host(*inputs, **own)
        _as_batch(output[rows]).copy_(result)
        sums[:, rows] = logsumexp[0]
    return output, sums, *_unused_state()


def _packed_backward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    gradient, query, key, value, output, sums = args[:6]
    totals = tuple(map(torch.zeros_like, (query, key, value)))
    for rows, keys, own in _sequences(query, key, *args[6:8], *args[10:12], **options):
        inputs = map(_as_batch, (gradient[rows], query[rows], key[keys], value[keys], output[rows]))
        parts = _backward_on_host(*inputs, sums[None, :, rows], 0.0, False, **own)
        for total, place, part in zip(totals, (rows, keys, keys), parts, strict=True):
            _as_batch(total[place]).copy_(part)
    return totals


KERNELS: dict[object, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._flash_attention_forward.default: _packed,
    aten._flash_attention_backward.default: _packed_backward,
}
