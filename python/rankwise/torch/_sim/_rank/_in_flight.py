"""Raises a RaceError at any operator that touches a host tensor while its call is in flight.

Looking at every operator would slow all programs down. So a function mode is on only while the
program has such a call, and it turns on a dispatch mode only for a function that gets one of the
call's storages. The calls that DDP, FSDP and DTensor make for themselves are left to the library,
which compares bytes.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise import RaceError
from rankwise.torch._backend._call import Call
from rankwise.torch._backend._queue import extent_of
from rankwise.torch._observe._tensors import unseen
from rankwise.torch._util._private import private, wrap
from rankwise.torch._util._site import call_site, frames, origin
from rankwise.torch._util._text import dtype_name, line_of, table

_READERS = {"tolist", "numpy", "__array__", "__repr__", "__reduce_ex__"}  # They run no operator.
_HOOK = "rankwise_in_flight"
_BACKWARD = {"backward", "grad"}
_INDEXING = ("index", "embedding", "gather", "scatter", "take", "put", "masked_")


class _Use(NamedTuple):
    call: Call
    tensor: Tensor
    is_written: bool
    begin: int
    end: int


class _Thread(threading.local):
    is_handling = False  # PyTorch has taken the function mode off the stack, to call it.


_current_node = private("torch._C", "_current_autograd_node")
_storage_address = private("torch._C", "_storage_address")
_thread = _Thread()
_uses: dict[int, list[_Use]] = {}  # By storage.
_storages: dict[Call, list[int]] = {}
_rank = 0
_fail: Callable[[RaceError], NoReturn]


def install() -> None:
    def without_mode(function: Any, /, *args: Any) -> Any:
        _set_mode(False)
        try:
            return function(*args)
        finally:
            _set_mode(bool(_uses))

    def run_backward(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Autograd restores the stack of modes, although a hook may have started a call."""
        result = run(*args, **kwargs)
        if _uses and not torch.compiler.is_compiling():
            _set_mode(True)
        return result

    for name in ("__enter__", "__exit__"):  # It insists on being at the bottom of the stack.
        wrap(DeviceContext, name, without_mode)
    wrap(torch.autograd, "_engine_run_backward", run_backward)


def add(call: Call, rank: int, fail: Callable[[RaceError], NoReturn]) -> None:
    global _rank, _fail
    _rank, _fail = rank, fail
    for tensor, is_written in call.buffers.accesses:
        with unseen():
            extent = extent_of(tensor)
        _storages.setdefault(call, []).append(storage := _storage_of(tensor))
        _uses.setdefault(storage, []).append(_Use(call, tensor, is_written, *extent))
    _set_mode(bool(_uses))
    _watch_next_nodes()


def remove(call: Call) -> None:
    if storages := _storages.pop(call, None):
        for storage in set(storages):
            _uses[storage] = [use for use in _uses[storage] if use.call is not call]
            if not _uses[storage]:
                del _uses[storage]
        _set_mode(bool(_uses))


def _watch_next_nodes() -> None:
    """Each node of a backward pass begins with the modes that were on when the pass began."""
    node = _current_node()
    for following, _ in node.next_functions if node else ():
        if following is not None and _HOOK not in following.metadata:
            following.metadata[_HOOK] = following.register_prehook(_before_node)


def _before_node(gradients: object) -> None:
    _current_node().metadata.pop(_HOOK).remove()
    if _uses:
        torch._C._push_on_torch_dispatch_stack(_Operators())  # type: ignore[no-untyped-call]
        _watch_next_nodes()


def _set_mode(wanted: bool) -> None:
    """Adds or removes the function mode, below the program's own, which expect to be on top."""
    if _thread.is_handling:
        return
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]
    modes = [mode for mode in modes if mode is not _functions]
    if wanted:
        modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), _functions)
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


class _Functions(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs or {})
        return _run_function(function, args, kwargs or {})


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _run_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    was_handling, _thread.is_handling = _thread.is_handling, True
    try:
        name = getattr(function, "__name__", "")
        tensors = (*args, *kwargs.values())
        is_touched = _uses and any(_storage_of(each) in _uses for each in _operands(tensors))
        if not (is_touched or name in _BACKWARD):
            return function(*args, **kwargs)
        if name in _READERS:
            _check(name, args[0], False)
        with _Operators():  # type: ignore[no-untyped-call]
            return function(*args, **kwargs)
    finally:
        _thread.is_handling = was_handling


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from rankwise.torch._util._schemas import Kind, schema_of  # It imports much of PyTorch.

        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass goes first, and its operators come back.
        if not isinstance(operator, torch._ops.OpOverload) or "c10d" in operator.namespace:
            return operator(*args, **kwargs)
        schema = schema_of(operator)
        if schema.kind is Kind.COMPOSITE and operator.namespace == "aten":
            with self:
                return operator.decompose(*args, **kwargs)
        if schema.reads and schema.kind is not Kind.METADATA:
            for name, value in [*zip(schema.argument_names, args, strict=False), *kwargs.items()]:
                for tensor in _operands([value]) if name != "the_template" else ():
                    _check(schema.name, tensor, name in schema.written)
        return operator(*args, **kwargs)


_functions = _Functions()


def _operands(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield getattr(value, "_local_tensor", value)
        elif isinstance(value, list | tuple):
            yield from _operands(value)


def _storage_of(tensor: Tensor) -> int:
    return int(_storage_address(tensor)) if torch._C._has_storage(tensor) else 0


def _check(name: str, tensor: Tensor, writes: bool) -> None:
    if not (uses := _uses.get(_storage_of(tensor))):
        return
    with unseen():
        begin, end = extent_of(tensor)
    for use in uses:
        overlaps = begin < use.end and use.begin < end
        if overlaps and (writes or use.is_written) and not _is_our_own_access():
            with unseen():
                shared = _shared_bytes(tensor, use.tensor)
            # An operator that indexes may well leave out the part that is in flight.
            is_partial = shared < tensor.nbytes and any(word in name for word in _INDEXING)
            if shared and not is_partial:
                _fail(_race(name, writes, use))


def _is_our_own_access() -> bool:
    """Whether the backend makes the access, as when it stages a tensor for another call."""
    for frame in frames(sys._getframe()):
        file = frame.f_code.co_filename
        if origin(file) in ("user", "package"):
            break
        if file.endswith(("/_buffers.py", "/_race_check.py", "/_self_transfers.py")):
            return True
    return False


def _shared_bytes(first: Tensor, second: Tensor) -> int:
    (begin, end), (other_begin, other_end) = extent_of(first), extent_of(second)
    shared = max(min(end, other_end) - max(begin, other_begin), 0)
    if not shared or (first.is_contiguous() and second.is_contiguous()):
        return shared
    base = min(begin, other_begin)
    marks = torch.zeros(max(end, other_end) - base, dtype=torch.bool, device="cpu")

    def bytes_of(tensor: Tensor) -> Tensor:
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        shape = [*tensor.shape, tensor.itemsize]
        return marks.as_strided(shape, [*strides, 1], tensor.data_ptr() - base)

    bytes_of(second).fill_(True)
    return int(bytes_of(first).count_nonzero())


def _race(name: str, writes: bool, use: _Use) -> RaceError:
    call, site = use.call, line_of(call_site())
    tensor = f"{dtype_name(use.tensor.dtype)}[{use.tensor.numel()}]"
    rows = [
        (f"{call.kind.name.lower()} at {line_of(call.site)}", _verb(use.is_written), tensor),
        (f'"{name}" at {site}', _verb(writes), ""),
    ]
    title = f"race: rank {_rank} uses a tensor while a call on it is in flight"
    hint = f"hint: call wait() on the work of the call at {line_of(call.site)} before {site}"
    return RaceError("\n".join([title, *table(rows), hint]), [_rank])


def _verb(writes: bool) -> str:
    return "writes" if writes else "reads"
