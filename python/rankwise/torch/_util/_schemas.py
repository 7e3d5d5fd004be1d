"""What an operator does with its arguments."""

import enum
import functools
from dataclasses import dataclass
from typing import Any

import torch

_Key = torch._C.DispatchKey


class Kind(enum.Enum):
    KERNEL = enum.auto()
    METADATA = enum.auto()  # It touches no element, as a view does.
    COPY = enum.auto()  # It may copy between devices.
    COMPOSITE = enum.auto()  # It is made of other operators, or is not PyTorch's own.


@dataclass(slots=True)
class Schema:
    name: str
    kind: Kind
    argument_names: list[str]
    written: set[str]
    on_any_device: set[str]  # These arguments may be on the host, even if others are on a GPU.
    reads: bool  # It is false if only the shapes of the inputs count.
    fills: bool  # It is false if the new tensors are left uninitialised.
    synchronizes: bool  # The host waits for it, as it needs a value.
    reads_values: bool  # Its result is a number for the host, or has a shape that values decide.
    is_random: bool
    is_elementwise: bool
    tf32_setting: str  # "matmul" or "conv", if that setting may let it use TF32.


_ON_ANY_DEVICE = {
    "index": {"indices"},
    "_unsafe_index": {"indices"},
    "index_put": {"indices"},
    "_index_put_impl": {"indices"},
    "_pack_padded_sequence": {"lengths"},
    "_ctc_loss": {"targets", "input_lengths", "target_lengths"},
    "_ctc_loss_backward": {"targets", "input_lengths", "target_lengths"},
    "_foreach_addcdiv": {"scalars"},
    "_foreach_addcmul": {"scalars"},
}
# These update the running statistics, which their schemas do not say.
_UPDATE_STATISTICS = ("batch_norm_update_stats", "batch_norm_gather_stats_with_counts")
_STATISTICS = {"running_mean", "running_var"}
_METADATA = {
    "is_pinned",
    "is_same_size",
    "is_set_to",
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
}
_TF32_SETTINGS = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation"), "matmul"),
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), "conv"),
}
_SYNCHRONIZING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALSO_SYNCHRONIZING = ("_linalg_check_errors", "index_put", "index_put_", "_index_put_impl_")


@functools.cache
def schema_of(operator: Any, is_training: bool = False) -> Schema:
    """`is_training` is that argument of a batch norm."""
    name, arguments = operator._opname, operator._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    return Schema(
        name=f"{operator.namespace}::{name}",
        kind=_kind_of(operator),
        argument_names=[argument.name for argument in arguments],
        written=written | _STATISTICS if is_training or name in _UPDATE_STATISTICS else written,
        on_any_device=_ON_ANY_DEVICE.get(name.removesuffix("_"), set()),
        reads=not (name.endswith("_like") or name.startswith("new_")),
        fills=not name.removeprefix("new_").startswith(("empty", "resize")),
        synchronizes=bool(_SYNCHRONIZING & {*operator.tags}) or name in _ALSO_SYNCHRONIZING,
        reads_values=bool(_SYNCHRONIZING & {*operator.tags}) and name != "index",
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_elementwise=torch.Tag.pointwise in operator.tags
        or name.startswith(("_foreach", "_fused_ada", "_fused_sgd", "fill")),
        tf32_setting=_TF32_SETTINGS.get(name.removesuffix("_"), ""),
    )


def has_kernel(operator: Any, key: Any) -> bool:
    name = operator.name()
    return bool(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def _kind_of(operator: Any) -> Kind:
    name = operator._opname
    if operator.namespace in ("prim", "profiler"):
        return Kind.METADATA
    # Autograd takes a composite operator apart before the mode sees it, but not in inference mode.
    is_composite = has_kernel(operator, _Key.CompositeImplicitAutograd)
    if operator.namespace != "aten" or (is_composite and not has_kernel(operator, _Key.CPU)):
        return Kind.COMPOSITE
    if name in ("copy_", "_to_copy"):
        return Kind.COPY
    if name.startswith("resize"):
        return Kind.KERNEL
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _METADATA:
        return Kind.METADATA
    return Kind.KERNEL
