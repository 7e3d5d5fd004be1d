"""The dispatch mode that makes each operator on a GPU's tensors a kernel of the virtual GPU."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.torch._backend._gpu._cuda import HOST
from rankwise.torch._util._private import private, wrap
from rankwise.torch._util._schemas import Kind, Schema, schema_of

from .. import _commands
from .._allocation import _memory, _workspaces
from .._allocation._memory import UNPLACED, Block
from .._api import _autocast, _backward, _graphs, _random, _runtime
from .._meta import _values
from . import _costs, _cuda_code, _fusion, _kernels
from ._copies import copy_across, read_back
from ._operands import (
    Operand,
    access_on_host,
    gpu_of,
    operands_of,
    outputs_of,
    place_outputs,
    queue_kernel,
)
from ._signatures import call_of

_CPU = torch.device("cpu")
_BATCH_NORM = torch.ops.aten.native_batch_norm.default
_TENSORS_PER_VIEW = 4  # So many tensors of a list take the host as long as one view does.
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN = Tensor.__torch_dispatch__
_TRACED = (FakeTensor, FunctionalTensor)
_is_meta = torch._C.TensorBase.is_meta.__get__  # type: ignore[attr-defined]


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and skipping would cost time.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        subclasses = types and [kind for kind in types if kind.__torch_dispatch__ is not _PLAIN]
        if subclasses and not all(issubclass(kind, _TRACED) for kind in subclasses):
            if _memory.allocators:
                _commands.take_host_time(_commands.operator_seconds)
            return NotImplemented  # A subclass such as DTensor goes first. Its operators come back.
        if subclasses or torch._C._get_dispatch_mode(_FAKE):
            if _is_cuda(kwargs.get("device")):
                kwargs["device"] = _CPU
            return operator(*args, **kwargs)
        if not isinstance(operator, torch._ops.OpOverload):
            return _run_higher_order(operator, args, kwargs)
        schema = (
            schema_of(operator, True)
            if operator is _BATCH_NORM and args[5]
            else schema_of(operator)
        )
        if schema.kind is Kind.METADATA:
            if args and _is_on_gpu(args[0]) and not _fusion.is_compiled():
                _commands.take_host_time(_commands.view_seconds)
            return operator(*args, **kwargs)
        return run(operator, schema, args, kwargs)


_mode = _Mode()  # type: ignore[no-untyped-call]


def install() -> None:
    def start_thread(bootstrap: Any, thread: threading.Thread) -> None:
        _enter_on_this_thread()
        bootstrap(thread)

    wrap(threading.Thread, "_bootstrap_inner", start_thread)
    _enter_on_this_thread()


def _enter_on_this_thread() -> None:
    private("torch._C", "_push_on_torch_dispatch_stack")(_mode)
    _autocast.enter_on_this_thread()
    _runtime.enter_on_this_thread()


def run(operator: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = operands_of(zip(schema.argument_names, args, strict=False))
    if kwargs:
        operands += operands_of(kwargs.items())
    gpu = HOST
    for operand in operands:
        if type(place := operand.storage.rankwise_place) is Block:
            gpu = place.gpu
            break
    device = kwargs.get("device")
    if schema.kind is Kind.COMPOSITE and (
        gpu != HOST or _is_cuda(device) or any(o.storage.rankwise_place for o in operands)
    ):
        return _run_composite(operator, schema, args, kwargs, operands, gpu)

    # Python's functions always pass `pin_memory`. C++ that copies a tensor's options never does.
    target, pins = gpu, kwargs.get("pin_memory")
    if device is not None and (device.type != "cpu" or pins is not None):
        target = _commands.index_of(device) if device.type == "cuda" else HOST
    if target != HOST and device is not None:
        torch.cuda.init()
        kwargs["device"] = _CPU
    if pins:
        kwargs["pin_memory"] = False

    if target == HOST and gpu != HOST and schema.reads and schema.kind is not Kind.COPY:
        for operand in operands:  # It makes a tensor of the host from a GPU's scalars.
            if type(operand.storage.rankwise_place) is Block:
                read_back(operand.tensor)
    elif target != HOST or (gpu != HOST and schema.reads):
        if schema.kind is Kind.COPY:
            return _copy(operator, schema, args, kwargs, operands, target)
        if schema.reads and not _on_one_device(schema, operands, target):
            return _run_apart(operator, schema, args, kwargs, operands, target)
        return _launch(operator, schema, args, kwargs, operands, target)
    if schema.is_random:
        _random.require_of_host(kwargs.get("generator"))
    may_be_unplaced = _memory.allocators and (pins is None or (device is None and operands))
    if _values.is_on and _may_lack_values(operands, bool(may_be_unplaced)):
        result = _kernels.compute(call_of(operator, schema, args, kwargs, operands), HOST)
    else:
        result = operator(*args, **kwargs)
    if pins:
        _memory.pin(_memory.storage_of(result))
    elif may_be_unplaced:
        _place_on_host(schema, operands, result)
    if schema.reads:
        access_on_host(schema.name, operands, schema.written)
    return result


def _is_cuda(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and type(_memory.storage_of(value).rankwise_place) is Block


def _may_lack_values(operands: list[Operand], may_be_unplaced: bool) -> bool:
    """Whether "meta" may skip a host operator. One without operands is mostly meant for a GPU."""
    if not operands:
        return may_be_unplaced and _commands.member.rank is not None
    lacks_values = any(operand.storage.rankwise_values for operand in operands)
    return lacks_values and not any(_is_meta(operand.tensor) for operand in operands)


def _place_on_host(schema: Schema, operands: list[Operand], result: Any) -> None:
    """Results are unplaced if they come from unplaced tensors and scalars, or from C++ alone."""
    unplaced = [o for o in operands if o.storage.rankwise_place is UNPLACED]
    if not unplaced and operands:
        return
    if any(o.storage.rankwise_place is not UNPLACED and o.tensor.dim() for o in operands):
        for operand in unplaced:
            if operand.name in schema.written:
                operand.storage.rankwise_place = None
        return
    inputs = [operand.storage for operand in operands]
    for tensor, storage, _ in outputs_of(result):
        if not _is_meta(tensor) and all(storage is not each for each in inputs):
            storage.rankwise_place = UNPLACED


def _misplaced(schema: Schema, operand: Operand, gpu: int) -> bool:
    """An operator on a GPU takes scalars of the host, but does not write to them."""
    place = operand.storage.rankwise_place
    if type(place) is Block:
        return place.gpu != gpu
    if place is UNPLACED or operand.name in schema.on_any_device or _is_meta(operand.tensor):
        return False
    if _commands.current.is_indexing and operand.name in ("index", "mask"):
        return False  # C++ has taken a shortcut that is meant for tensors on one device.
    return bool(operand.tensor.dim() or operand.name in schema.written)


def _on_one_device(schema: Schema, operands: list[Operand], gpu: int) -> bool:
    return not any(_misplaced(schema, operand, gpu) for operand in operands)


def _run_apart(
    operator: Any, schema: Schema, args: Any, kwargs: Any, operands: list[Operand], gpu: int
) -> Any:
    """The lists of a _foreach operator may span devices. Any other operator's tensors may not."""
    if schema.name == "aten::_foreach_copy_":
        copy = torch.ops.aten.copy_.default
        for pair in zip(*args[:2], strict=True):
            run(copy, schema_of(copy), (*pair, *args[2:]), dict(kwargs))
        return None
    if schema.name.startswith("aten::_foreach") and len(args[0]) > 1:
        parts = [
            run(operator, schema, [a[i : i + 1] if type(a) is list else a for a in args], kwargs)
            for i in range(len(args[0]))
        ]
        return parts[0] and [part[0] for part in parts]
    other = next(operand for operand in operands if _misplaced(schema, operand, gpu))
    raise RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"cuda:{gpu} and {other.tensor.device}! (when checking argument for argument {other.name} "
        f"in method {schema.name})"
    )


def _with_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the function with the mode on. PyTorch turns it off while it handles an operator."""
    torch._C._push_on_torch_dispatch_stack(_mode)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _run_higher_order(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Those that only set up a generator, as DTensor's does, have a kernel for any device."""
    if kernel := operator.py_kernels.get(torch._C.DispatchKey.BackendSelect):
        return _with_mode(kernel, *args, **kwargs)
    raise _cuda_code.refusal(f"the higher-order operator {operator.name()}")


def _run_composite(
    operator: Any, schema: Schema, args: Any, kwargs: Any, operands: list[Operand], gpu: int
) -> Any:
    """Runs its body with the mode on. If that shows no operator, it counts as one kernel."""
    if gpu != HOST and _values.is_on and _cuda_code.has_only_shapes(operator):
        return _launch(operator, schema, args, kwargs, operands, gpu)
    launched = _commands.queued
    result = _with_mode(operator.redispatch, _cuda_code.keys_for(operator), *args, **kwargs)
    outputs = [each for each in outputs_of(result) if not _is_meta(each.tensor)]
    if gpu != HOST:
        for output in outputs:
            if output.storage.rankwise_place is UNPLACED:
                _memory.put_on_gpu(output.storage, gpu)
        is_opaque = _commands.queued == launched and "c10d" not in operator.namespace
        if is_opaque and operator.namespace != "aten" and (outputs or schema.written):
            _cuda_code.queue_unknown_kernel(schema.name, schema.written, gpu, operands + outputs)
    return result


def _launch(
    operator: Any, schema: Schema, args: Any, kwargs: Any, operands: list[Operand], gpu: int
) -> Any:
    for operand in operands:
        if operand.storage.rankwise_place is UNPLACED and operand.name not in schema.on_any_device:
            _memory.put_on_gpu(operand.storage, gpu)
        elif operand.storage.rankwise_place is None:
            _backward.return_gradient(operand.tensor)
    synchronizes = schema.synchronizes and _needs_values(schema, args, kwargs, operands)
    if synchronizes:
        _commands.require_no_capture()
    if _commands.capture is not None:
        _graphs.save(o.storage for o in operands if o.name in schema.written)
    call = call_of(operator, schema, args, kwargs, operands)
    result = _kernels.compute(call, gpu)
    cost = _costs.cost_of(call, result) if schema.fills else None
    is_compiled = _fusion.is_compiled()
    is_fused = is_compiled and cost is not None and cost.is_fusable and not synchronizes
    if cost is not None and not is_fused:
        _fusion.end_chain_and_write(operands)

    # The second result of packing is the batch sizes, which stay on the host.
    is_packing = schema.name == "aten::_pack_padded_sequence"
    outputs = place_outputs(result[0] if is_packing else result, gpu, is_fused)
    for _, storage, name in operands if schema.written else ():
        block = storage.rankwise_place
        if name in schema.written and type(block) is Block and storage.nbytes() > block.size:
            _memory.put_on_gpu(storage, gpu)
    if cost is None:
        _commands.take_host_time(0 if is_compiled else _commands.view_seconds)
    else:
        read, seconds = operands if schema.reads else [], cost.seconds
        if is_fused:
            seconds = _fusion.add(read, outputs, schema.written, _commands.current_stream(gpu))
        else:
            _commands.take_host_time(_host_seconds(len(operands), is_compiled))
            _workspaces.take(call, gpu)
        queue_kernel(schema.name, schema.written, gpu, read + outputs, seconds)
        if _commands.capture is not None:
            _graphs.add_operator(operator, args, kwargs, result, gpu)
    if synchronizes:
        _commands.await_values(_commands.current_stream(gpu))
    return result


def _host_seconds(tensors: int, is_compiled: bool) -> float:
    """An operator on lists takes time for each of their tensors, as does the Python around it."""
    if is_compiled:
        return _fusion.host_seconds()
    return _commands.operator_seconds + tensors // _TENSORS_PER_VIEW * _commands.view_seconds


def _copy(
    operator: Any, schema: Schema, args: Any, kwargs: Any, operands: list[Operand], target: int
) -> Any:
    if schema.written:
        for operand in operands:
            if operand.storage.rankwise_place is UNPLACED:
                _memory.put_on_gpu(operand.storage, target)
        target = gpu_of(operands[0])
    if gpu_of(operands[-1]) == target:
        return _launch(operator, schema, args, kwargs, operands, target)
    if any(_is_meta(o.tensor) for o in operands) or kwargs.get("device", _CPU).type == "meta":
        return operator(*args, **kwargs)
    return copy_across(call_of(operator, schema, args, kwargs, operands), target)


def _needs_values(schema: Schema, args: Any, kwargs: Any, operands: list[Operand]) -> bool:
    """Whether this call makes the host wait for the GPU."""
    if "indices" in schema.on_any_device:
        # CUDA first lists a mask's entries, or copies the indices to the GPU.
        indices = (operand for operand in operands if operand.name == "indices")
        return any(
            o.tensor.dtype is torch.bool or o.storage.rankwise_place is None for o in indices
        )
    return kwargs.get("output_size") is None
