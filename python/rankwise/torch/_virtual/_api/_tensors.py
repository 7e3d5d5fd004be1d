"""Makes tensors say where they are, and move between devices as they do with CUDA.

These replace methods of the class, so they hold on every thread and within every hook.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankwise.torch._backend._gpu._cuda import HOST
from rankwise.torch._util._private import private, replace, wrap

from .. import _commands
from .._allocation import _memory
from .._allocation._memory import Block, PinnedBlock, gpu_of, place_of
from .._commands import as_device
from .._meta import _values
from .._operators import _copies, _operands

_Base: Any = torch._C.TensorBase
_nn: Any = torch._C._nn
_CPU = torch.device("cpu")
_SPARSE = ("coo", "csr", "csc", "bsr", "bsc", "compressed")
_LEGACY_TYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


def install() -> None:
    methods = {
        "device": property(_device),
        "is_cuda": property(lambda self: gpu_of(self) != HOST),
        "is_cpu": property(lambda self: _Base.is_cpu.__get__(self) and gpu_of(self) == HOST),
        "get_device": lambda self: gpu_of(self),
        "__new__": staticmethod(_construct),
        "__setitem__": _set_item,
        "to": _to,
        "cuda": _cuda,
        "cpu": lambda self, **options: _to(self, _CPU, **options),
        "type": _type,
        "type_as": lambda self, other: _to(self, other),
        "new": _new,
        "new_tensor": _new_tensor,
        "numpy": _numpy,
        "tolist": _tolist,
        "pin_memory": _pin_memory,
        "is_pinned": lambda self, device=None: type(place_of(self)) is PinnedBlock,
        "record_stream": _record_stream,
        "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
    }
    for name, method in methods.items():
        setattr(Tensor, name, method)
    private("torch.utils._device", "_device_constructors")()  # It caches the functions as they are.
    for name in (
        "tensor",
        "as_tensor",
        "asarray",
        *(f"sparse_{layout}_tensor" for layout in _SPARSE),
    ):
        wrap(torch, name, _from_data)
        private("torch.jit._builtins", "_register_builtin")(getattr(torch, name), f"aten::{name}")
    wrap(torch, "set_default_tensor_type", _set_default_type)
    wrap(torch, "from_dlpack", _from_dlpack)
    wrap(_nn, "_parse_to", _parse_to)
    wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_tensors)
    for name, dtype in _LEGACY_TYPES.items():
        fields = {"dtype": dtype, "is_cuda": True, "__module__": "torch.cuda"}
        replace(torch.cuda, f"{name}Tensor", _LegacyType(f"{name}Tensor", (), fields))


def _device(tensor: Tensor) -> torch.device:
    gpu = gpu_of(tensor)
    return _Base.device.__get__(tensor) if gpu == HOST else torch.device("cuda", gpu)


def _construct(kind: type, *args: Any, **kwargs: Any) -> Any:
    """It makes a tensor of the host, or an alias. Under a mode, C++ could make no subclass."""
    if torch._C._len_torch_dispatch_stack() > 1:  # The program has a mode of its own.
        return _Base.__new__(kind, *args, **kwargs)
    with torch._C._DisableTorchDispatch():
        return _Base.__new__(kind, *args, **kwargs)


def _set_item(tensor: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, Tensor) and not value.dim() and value.is_cuda and tensor.is_cpu:
        value = value.cpu()
    _commands.current.is_indexing = True
    try:
        _Base.__setitem__(tensor, index, value)
    finally:
        _commands.current.is_indexing = False


def _parse_to(parse: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], int):
        args = (as_device(args[0]), *args[1:])
    elif isinstance(kwargs.get("device"), int):
        kwargs["device"] = as_device(kwargs["device"])
    return parse(*args, **kwargs)


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if len(args) > 2 and type(args[-1]) is type(args[-2]) is bool:
        args, copy = args[:-1], args[-1]
    device, dtype, non_blocking, memory_format = _nn._parse_to(*args, **kwargs)
    options: dict[str, Any] = {} if memory_format is None else {"memory_format": memory_format}
    target = source = gpu_of(tensor)
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        target = _commands.index_of(device)
    elif device is not None and device.type == "cpu":
        target = HOST
    if target == source:
        device = None if device is None or device.type == "cuda" else device
        return _Base.to(tensor, device, dtype, non_blocking, copy, **options)
    options |= {"dtype": dtype, "device": device, "non_blocking": non_blocking}
    if tensor.requires_grad and torch.is_grad_enabled():
        return ToCopy.apply(tensor, options)
    return _copy_to(tensor, options)


def _copy_to(tensor: Tensor, options: dict[str, Any]) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        tensor = tensor.data
    return torch.ops.aten._to_copy.default(tensor, pin_memory=False, **options)


class ToCopy(torch.autograd.Function):
    """Autograd's own node would leave the gradient where it is, since it sees only the host."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, options: dict[str, Any]) -> Any:
        context.origin = tensor.device, tensor.dtype
        return _copy_to(tensor, options)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return gradients[0].to(*context.origin), None


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    device = as_device("cuda" if device is None else device)
    if device.type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return _to(tensor, device, non_blocking=non_blocking, **options)


class _LegacyType(type):
    """The class of torch.cuda.FloatTensor and its like."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype is cls.dtype


def _set_default_type(set_type: Any, kind: Any) -> None:
    kind = private("torch", kind.removeprefix("torch.")) if isinstance(kind, str) else kind
    on_gpu = isinstance(kind, _LegacyType)
    set_type(getattr(torch, kind.__name__) if on_gpu else kind)
    torch.set_default_device("cuda" if on_gpu else None)


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if dtype is None:
        name = _Base.type(tensor)
        return name.replace("torch.", "torch.cuda.") if tensor.is_cuda else name
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype, non_blocking, **options)
    if isinstance(dtype, str):
        dtype = private("torch", dtype.removeprefix("torch."))
    if dtype is Tensor:
        return _to(tensor, _CPU, torch.get_default_dtype())
    device = _CPU if not dtype.is_cuda else tensor.device if tensor.is_cuda else "cuda"
    return _to(tensor, device, dtype.dtype, non_blocking, **options)


def _new(tensor: Tensor, *args: Any, device: Any = None) -> Any:
    made = _Base.new(tensor, *args)
    if place_of(made) is _memory.UNPLACED:
        _memory.storage_of(made).rankwise_place = None
    return made.to(tensor.device if device is None else device)


def _new_tensor(
    tensor: Tensor, data: Any, dtype: Any = None, device: Any = None, **rest: Any
) -> Any:
    device = tensor.device if device is None else device
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device, **rest)


def _from_data(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """These functions copy to the GPU where no dispatch mode sees it."""
    if make.__name__ == "as_tensor":
        kwargs, args = dict(zip(("dtype", "device"), args[1:], strict=False)) | kwargs, args[:1]
    device, pins = kwargs.get("device"), kwargs.pop("pin_memory", False)
    if device is None and torch._C._len_torch_function_stack():
        default = torch.empty(0).device
        device = None if default == _CPU else default
    if device is None or (device := as_device(device)).type not in ("cpu", "cuda"):
        made = make(*args, **kwargs)
    else:
        requires_grad = kwargs.pop("requires_grad", False)
        made = make(*args, **kwargs | {"device": _CPU}).to(device)
        made = made.requires_grad_() if requires_grad else made
    if pins:
        _memory.pin(_memory.storage_of(made))
    return made


def _from_dlpack(convert: Any, source: Any, **options: Any) -> Any:
    on_gpu = isinstance(source, Tensor) and source.is_cuda
    return source.detach().to(**options) if on_gpu else convert(source, **options)


def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if tensor.is_cuda and not force:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() to copy "
            "the tensor to host memory first."
        )
    _operands.read_on_host(tensor, "numpy")
    _values.note_read(_memory.storage_of(tensor))
    return _Base.numpy(tensor.detach().cpu() if tensor.is_cuda else tensor, force=force)


def _tolist(tensor: Tensor) -> Any:
    if type(place_of(tensor)) is Block and type(tensor) in (Tensor, torch.nn.Parameter):
        _copies.read_back(tensor)
    _operands.read_on_host(tensor, "tolist")
    _values.note_read(storage := _memory.storage_of(tensor))
    return _Base.tolist(_values.readable(tensor) if _values.is_unbacked(storage) else tensor)


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    if tensor.is_cuda:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    if tensor.is_pinned():
        return tensor
    torch.cuda.init()
    pinned = tensor.clone()
    _memory.pin(_memory.storage_of(getattr(pinned, "_local_tensor", pinned)))
    return pinned


def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    if isinstance(place := place_of(tensor), Block):
        _memory.record_stream(place, stream.stream_id)
    elif place is not _memory.UNPLACED:
        raise NotImplementedError(
            "Could not run 'aten::record_stream' with arguments from the 'CPU' backend."
        )


def _make_wrapper_subclass(*args: Any, **kwargs: Any) -> Any:
    device = as_device(kwargs.get("device") or _CPU)
    if device.type != "cuda":
        return _Base._make_wrapper_subclass(*args, **kwargs)
    wrapper = _Base._make_wrapper_subclass(*args, **kwargs | {"device": _CPU})
    with torch._C.DisableTorchFunction():
        _memory.storage_of(wrapper).rankwise_place = Block(_commands.index_of(device), 0)
    return wrapper


def _group_tensors(group: Any, lists: list[list[Any]], with_indices: bool) -> dict[Any, Any]:
    """Optimizers sort their tensors by this function's keys, and move scalars to those devices."""
    by_device: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(lists[0]):
        by_device.setdefault(tensor.device, []).append(index)
    groups = {}
    for device, indices in by_device.items():
        own = [[each[index] for index in indices] if each else each for each in lists]
        for (_, dtype), (grouped, places) in group(own, with_indices).items():
            groups[device, dtype] = grouped, [indices[place] for place in places]
    return groups or group(lists, with_indices)
