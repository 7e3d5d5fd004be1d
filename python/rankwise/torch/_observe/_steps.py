"""Reports what each step does to each parameter.

A step is one of an optimizer. In a program without one, it is a change to the leaves of a
backward pass, which shows when the next pass begins.
"""

import functools
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import ModelAverager
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankwise.torch._checks._records import End, Step, Update
from rankwise.torch._util._private import wrap
from rankwise.torch._util._site import Site, call_site, frames

from . import _batches, _graph, _iteration, _parameters, _report, _tensors, _watched
from ._watched import Watched

_STATE_BYTES = 4096  # The state only explains a difference, so its beginning is enough.
_OPTIMIZER_GLOBALS = vars(sys.modules[Optimizer.__module__])


@dataclass
class _Begun:
    """A parameter as its step began."""

    watched: Watched
    before: object
    state: int = 0
    options: dict[str, str] | None = None  # It is None in a step by hand.
    reduced_with: set[int] = field(default_factory=set)  # That step may have lost its gradient.


_has_optimizer = False
_in_use: set[type] = set()  # Those of PyTorch's classes for local SGD and `Join` that are in use.
_stepping: FrameType | None = None  # The frame of the outermost `step`, since optimizers nest.
_begun: list[_Begun] = []
_last_passes = _iteration.current
_moved_at_step = 0


def install() -> None:
    def note_optimizer(add: Any, /, *args: Any, **kwargs: Any) -> None:
        global _has_optimizer
        _has_optimizer = True
        add(*args, **kwargs)

    def note_use(kind: type, initialize: Any, /, *args: Any, **kwargs: Any) -> None:
        _in_use.add(kind)
        initialize(*args, **kwargs)

    wrap(Optimizer, "add_param_group", note_optimizer)
    for kind in (ModelAverager, PostLocalSGDState, Join):
        wrap(kind, "__init__", functools.partial(note_use, kind))
    _watched.install()
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def forget_parameters() -> None:
    """Makes the next step describe all parameters again, for the checks of a new world."""
    _watched.by_id.clear()
    _begun.clear()


@_report.observer
def report_end() -> None:
    if not _is_training():
        return
    end_manual_step()
    _batches.compare_epochs()
    values = {}
    if _iteration.moved != _moved_at_step and not _report.is_comparing():
        alive = ((own, own.tensor()) for own in list(_watched.by_id.values()))
        values = {own.number: _read(tensor) for own, tensor in alive if tensor is not None}
    sizes, averages = set(_iteration.last_sizes), bool(_in_use - {Join})
    end = End(
        _iteration.backward_passes, values, _iteration.moved, sizes, averages, Join in _in_use
    )
    _report.send(end, at_once=True)


def _is_training() -> bool:
    """Steps count only while the rank has a default group, and not while a graph is captured."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    return dist.is_initialized() or _report.is_comparing()


@_report.observer
def _before_step(optimizer: Optimizer, *_: object) -> None:
    global _stepping, _has_optimizer
    _has_optimizer = True
    stack = list(frames(sys._getframe()))
    if _stepping in stack or not _is_training():
        return
    _stepping = next((f for f in stack if f.f_globals is _OPTIMIZER_GLOBALS), None)
    owned = [
        (tensor, options)
        for group in optimizer.param_groups
        for options in [_options_of(group)]
        for tensor in group["params"]
        if not torch.nn.parameter.is_lazy(tensor)
    ]
    _begun[:] = _begin([tensor for tensor, _ in owned], type(optimizer).__name__)
    with _tensors.unseen():
        for begun, (tensor, options) in zip(_begun, owned, strict=True):
            begun.options = options
            if begun.before is not None:
                begun.state = _state_of(optimizer.state.get(tensor, {}))


@_report.observer
def _after_step(*_: object) -> None:
    global _stepping
    own = next((f for f in frames(sys._getframe()) if f.f_globals is _OPTIMIZER_GLOBALS), None)
    if own is not None and own is _stepping:
        _stepping = None
        _end(call_site())


def begin_manual_step(roots: list[Any]) -> None:
    end_manual_step()
    if not _has_optimizer and _is_training():
        with _tensors.unseen():
            leaves = _graph.leaves(roots)
        _begun[:] = _begin(leaves, "the backward pass")


@_report.observer
def note_gradients() -> None:
    """A backward pass has ended."""
    with _tensors.unseen():
        for begun in () if _has_optimizer else _begun:
            gradient = getattr(begun.watched.tensor(), "grad", None)
            if gradient is not None and (local := _tensors.local_part(gradient)) is not None:
                _iteration.gradients[local.untyped_storage()] = begun.reduced_with


def end_manual_step() -> None:
    if _has_optimizer or not _begun:
        return
    alive = ((begun.before, begun.watched.tensor()) for begun in _begun)
    if any(tensor is not None and _read(tensor) != before for before, tensor in alive):
        _end(_iteration.current.record.sites["backward"])


def _begin(tensors: list[Tensor], owner: str) -> list[_Begun]:
    with _tensors.unseen():
        watched = _watched.find(tensors, owner)
    return [_Begun(own, _read(tensor)) for own, tensor in zip(watched, tensors, strict=True)]


def _end(site: Site) -> None:
    global _last_passes, _moved_at_step
    is_new = bool(_iteration.current.record.losses)
    passes = _last_passes = _iteration.finish() if is_new else _last_passes
    begun, _begun[:] = list(_begun), []
    parameters, updates, elements = {}, {}, 0
    for each in begun:
        own = each.watched
        if (tensor := own.tensor()) is None:
            continue
        own.steps += 1
        elements += getattr(tensor, "_local_tensor", tensor).numel() * tensor.requires_grad
        if each.before is not None and (update := _update(each, tensor, passes)).after is not None:
            updates[own.number] = update
            if own.unsent:
                parameters[own.number], own.unsent = own.unsent, None
    for batch in passes.batches if begun else ():
        _batches.note_training(batch, begun[0].watched.number)
    _moved_at_step = _iteration.moved
    _iteration.last_sizes.clear()
    step = Step(
        number=max((each.watched.steps for each in begun), default=0),
        site=site,
        iteration=passes.record,
        is_new_iteration=is_new,
        parameters=parameters,
        updates=updates,
        elements=elements,
        backward_passes=_iteration.backward_passes,
        gradient_calls=dict(_iteration.gradient_calls),
        moved=_iteration.moved,
    )
    _report.send(step, at_once=True)


def _update(begun: _Begun, tensor: Tensor, passes: _iteration.Passes) -> Update:
    """The gradient is read after the step, since a closure may compute it within the step."""
    gradient: object = _tensors.sample(tensor.grad) if _report.is_comparing() else None
    with _tensors.unseen():
        is_partial = any(each.is_partial() for each in getattr(tensor.grad, "placements", ()))
        if not (is_partial or _report.is_comparing()):
            gradient = summary = _tensors.summary(tensor.grad)
            if begun.options is None and summary and not summary.norm:
                gradient = None  # The program has cleared it by now.
        ranks = _iteration.reduced_over(passes, tensor.grad)
    ranks = ranks or tuple(sorted(begun.reduced_with)) or None
    return Update(begun.before, _read(tensor), gradient, begun.state, begun.options or {}, ranks)


def _read(tensor: Tensor) -> Any:
    """Returns None for a tensor that no check needs."""
    if _report.is_comparing():
        return _tensors.sample(tensor)
    with _tensors.unseen():
        return _tensors.values_of(tensor) if _parameters.has_replicas(tensor) else None


def _options_of(group: dict[str, Any]) -> dict[str, str]:
    options = {}
    with _tensors.unseen():
        for name, value in group.items():
            if isinstance(value, Tensor) and (values := _tensors.flat(value)) is not None:
                options[name] = str(values[0].item())
            elif isinstance(value, int | float) or (
                isinstance(value, tuple) and all(isinstance(each, float) for each in value)
            ):
                options[name] = f"{value:.12g}" if isinstance(value, float) else str(value)
    return options


def _state_of(state: object) -> int:
    state = state if isinstance(state, dict) else {"": state}
    return hash(
        tuple(
            _tensors.fingerprint(value, _STATE_BYTES) if isinstance(value, Tensor) else value
            for _, value in sorted(state.items(), key=lambda item: str(item[0]))
            if isinstance(value, Tensor | int)
        )
    )
