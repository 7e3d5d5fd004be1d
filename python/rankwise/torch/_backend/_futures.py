"""The futures of calls on the host.

No thread completes futures in the background, so their callbacks run in the same order on all
ranks. A future is therefore complete from the start, unless a hook on a parameter's gradient asks
for it, as DDP and its communication hooks do. That one is deferred to the end of the backward pass,
or to the first wait for any future on its thread.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from rankwise import Error
from rankwise.torch._util._private import private

# A future of Python's holds a Python object. One that TorchScript forks has the type of its result.
_TYPED_FUTURE = """
def when_done(done: Future[Any], tensors: List[Tensor]) -> List[Tensor]:
    wait(done)
    return tensors

def typed(done: Future[Any], tensors: List[Tensor]) -> Future[List[Tensor]]:
    return fork(when_done, done, tensors)
"""


class _Deferred(threading.local):
    def __init__(self) -> None:
        self.completions: deque[Callable[[], None]] = deque()


_deferred = _Deferred()
_is_done = private("torch._C", "Future.done")  # As it is before `_watch_waits`.


def make(
    wait: Callable[[], object],
    in_flight: bool,
    joining: bool,
    outputs: list[Tensor],
    caller: FrameType | None,
) -> "Future[list[Tensor]]":
    """Returns a future that has `outputs` once `wait` has returned.

    Within `Join`, a rank without inputs runs DDP's hook outside any backward pass. The hook's
    callbacks may make calls, so while `joining` no rank defers them.
    """
    future = Future[list[Tensor]]()
    from_python = _is_from_python(caller)
    deferred = in_flight and not (joining and from_python) and _in_gradient_hook()
    if deferred:
        _defer(future, wait, outputs)
        if from_python:
            _watch_waits()
    else:
        wait()
        future.set_result(outputs)
    if needs_type(outputs, caller):
        typed = _typed_future()(future, outputs)
        if not deferred:
            typed.wait()
        return typed
    return future


def needs_type(outputs: list[Tensor], caller: FrameType | None) -> bool:
    """Whether the caller may be the C++ hook FP16_COMPRESS, which needs a typed future.

    No other caller gets one, because a typed future does not know CUDA's streams.
    """
    return bool(outputs) and outputs[0].dtype is torch.float16 and not _is_from_python(caller)


def _is_from_python(caller: FrameType | None) -> bool:
    return caller is not None and "get_future" in caller.f_code.co_names


def _defer(future: "Future[Any]", wait: Callable[[], object], outputs: list[Tensor]) -> None:
    completions = _deferred.completions

    def complete() -> None:
        try:
            wait()
        except Error as error:
            future.set_exception(error)
            raise
        future.set_result(outputs)

    def after_backward() -> None:
        # DDP waits for all its futures in a callback that it queues after its last bucket's. That
        # may belong to an inner backward pass, as of a reentrant checkpoint, which ends first.
        _complete_until(future, completions)
        wait()

    completions.append(complete)
    private("torch.autograd", "Variable._execution_engine").queue_callback(after_backward)


def _complete_until(future: object, completions: deque[Callable[[], None]]) -> None:
    """Completes deferred futures in their order. A failed backward pass may have left some."""
    while completions and not _is_done(future):
        try:
            completions.popleft()()
        except Error:
            if _is_done(future):
                raise


def _in_gradient_hook() -> bool:
    node = private("torch._C", "_current_autograd_node")()
    return node is not None and node.name().endswith("AccumulateGrad")


@functools.cache
def _watch_waits() -> None:
    """Makes any wait complete the deferred futures, since its own may be derived from one."""
    base = private("torch._C", "Future")

    def after_deferred(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wrapper(future: Any) -> Any:
            _complete_until(future, _deferred.completions)
            return function(future)

        return wrapper

    for owner, name in ((base, "wait"), (base, "done"), (base, "value"), (torch._C, "wait")):
        setattr(owner, name, after_deferred(getattr(owner, name)))


@functools.cache
def _typed_future() -> "Callable[[object, list[Tensor]], Future[list[Tensor]]]":
    unit = private("torch._C", "CompilationUnit")()
    names = {name: private("torch.jit._async", name) for name in ("fork", "wait")}
    unit.define(_TYPED_FUTURE, names.get)
    return unit.typed  # type: ignore[no-any-return]
