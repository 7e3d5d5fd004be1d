"""Words the error of a GPU that is full, with what holds its memory."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rankwise.torch._util._text import line_of

from ._allocator import MIB, Allocator, Span

_MOST_LINES = 6


def error(
    gpu: int, size: int, allocator: Allocator, total: int, span_of: Callable[[Tensor], Span | None]
) -> torch.OutOfMemoryError:
    """It begins with PyTorch's own words, for which programs look."""
    allocated, reserved = allocator.allocated.current, allocator.reserved.current
    roles = {span_of(tensor): role for role, tensor in _tensors_with_roles()}
    holders = defaultdict[str, list[int]](list)
    for span in list(allocator.spans):
        holders[roles.get(span) or _made_at(span)].append(span.size)
    largest = sorted(holders.items(), key=lambda each: (-sum(each[1]), each[0]))
    shown = sum(1000 * sum(sizes) > allocated for _, sizes in largest[:_MOST_LINES])
    if rest := [size for _, sizes in largest[shown:] for size in sizes]:
        largest[shown:] = [("others", rest)]
    rows = "".join(
        f"\n  {_text(sum(sizes)):>10}  {holder} ({len(sizes)} tensor{'s' * (len(sizes) > 1)})"
        for holder, sizes in largest
    )
    return torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {_text(size)}. GPU {gpu} has a total capacity of "
        f"{_text(total)}, of which PyTorch can use {_text(allocator.limit)}. Tensors hold "
        f"{_text(allocated)}, and {_text(reserved - allocated)} is reserved in gaps between them."
        f"{rows}"
    )


def _made_at(span: Span) -> str:
    return f"made at {line_of(span.site)}" if span.site[1] else span.site[0]


def _tensors_with_roles() -> Iterator[tuple[str, Tensor]]:
    """Where a tensor has two roles, the later one counts."""
    objects = gc.get_objects()
    for each in objects:
        if issubclass(type(each), torch.optim.Optimizer):
            state = tree_leaves(list(vars(each).get("state", {}).values()))
            yield from (("optimizer state", leaf) for leaf in state if isinstance(leaf, Tensor))
    for each in objects:
        if issubclass(type(each), Tensor) and isinstance(each, torch.nn.Parameter):
            yield "parameters", each
            if each.is_leaf and each.grad is not None:
                yield "gradients", each.grad


def _text(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / MIB:.2f} MiB"
