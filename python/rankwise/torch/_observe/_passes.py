"""Watches the forward passes of whole models, and the backward passes."""

import functools
import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rankwise.torch._util._private import private, wrap
from rankwise.torch._util._site import call_site, origin

from . import _batches, _graph, _iteration, _parameters, _random, _report, _steps, _tensors
from ._iteration import Phase, sequence_number

_SCALINGS = dict.fromkeys(("__mul__", "__rmul__", "__imul__", "mul", "mul_"), 1)
_SCALINGS |= dict.fromkeys(("__truediv__", "__itruediv__", "div", "div_"), -1)
_call_module = private("torch.nn", "Module._call_impl")


def install() -> None:
    nn.Module._call_impl = _call_model  # type: ignore[method-assign, assignment]
    wrap(torch.autograd, "_engine_run_backward", _run_backward)
    for name in ("clip_grad_norm_", "clip_grads_with_norm_"):
        wrap(torch.nn.utils, name, _clip)
    for name, power in _SCALINGS.items() if _report.is_comparing() else ():
        wrap(Tensor, name, functools.partial(_scale, power))


def _call_model(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """It stands in for `Module._call_impl` only between two models, so no layer pays for it."""
    if torch.compiler.is_compiling() or not _is_observed():
        return _call_module(model, *args, **kwargs)
    states = _begin_forward(model, (args, kwargs))
    try:
        return _call_module(model, *args, **kwargs)
    finally:
        _end_forward(model, states)


def _is_observed() -> bool:
    return (
        threading.current_thread() is threading.main_thread()
        and torch._C._current_graph_task_id() < 0
    )


@_report.observer
def _begin_forward(model: nn.Module, arguments: object) -> list[int] | None:
    """Returns the state of each random generator, if this is a pass for training."""
    nn.Module._call_impl = _call_module  # type: ignore[method-assign]
    _iteration.is_in_model = True
    if not torch.is_grad_enabled():
        if not model.training:  # It is validation, and not a teacher's pass over the same batch.
            _batches.take()
        return None
    _steps.end_manual_step()
    current = _iteration.current
    record, is_first = current.record, current.phase is not Phase.PASSES
    current.phase = Phase.PASSES
    current.early_exchanges.clear()
    _parameters.models[model] = None
    with _tensors.unseen():
        inputs = [each for each in _tensors.tensors_in(arguments) if each.grad_fn is None]
        record.inputs += map(_tensors.fingerprint, inputs)
        if _report.is_comparing() and inputs and is_first and not inputs[0].requires_grad:
            loaded = _batches.latest.sums if _batches.latest else []
            sums = [*map(_tensors.sums, inputs), *loaded]
            record.input_sums[_tensors.fingerprint(inputs[0])] = sums
        if inputs and not current.first_input and not inputs[0].is_nested and inputs[0].numel():
            rows = len(inputs[0]) if inputs[0].dim() else 1
            current.first_input = rows, inputs[0].is_floating_point(), sequence_number()
        _take_batch(inputs)
        states = _random.states()
    if is_first:
        record.sites["forward"], record.skips_ddp = call_site(), ""
    if isinstance(model, DistributedDataParallel):
        record.skips_ddp = "" if model.require_backward_grad_sync else "no_sync"
    elif not record.skips_ddp and _parameters.is_within_ddp(model):
        record.sites["forward"], record.skips_ddp = call_site(), "bypass"
    return states


def _take_batch(inputs: list[Tensor]) -> None:
    if (batch := _batches.take()) and batch.source.site:
        record = _iteration.current.record
        _iteration.current.batches.append(batch)
        record.sites["batch"], record.sampler_shares = batch.source.site, batch.source.shares
        # A rank that cuts its share from the batch passes on another shape.
        if inputs and not inputs[0].is_nested and tuple(inputs[0].shape) in batch.shapes:
            record.loaded.append(batch.fingerprint)


@_report.observer
def _end_forward(model: nn.Module, states: list[int] | None) -> None:
    nn.Module._call_impl = _call_model  # type: ignore[method-assign, assignment]
    _iteration.is_in_model = False
    if states is None:
        return
    record = _iteration.current.record
    with _tensors.unseen():
        used = [old for old, new in zip(states, _random.states(), strict=False) if old != new]
    record.draws_random |= bool(used)
    if used and record.dropout_state is None and _random.has_dropout(model):
        record.dropout_state = hash(tuple(used))
    if _random.seeded_at:
        record.sites["seed"] = _random.seeded_at


def _run_backward(run: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not _is_observed():
        return run(roots, *args, **kwargs)
    _begin_backward(list(roots))
    try:
        return run(roots, *args, **kwargs)
    finally:
        # torch.autograd.grad may be a part of the forward pass, as for a gradient penalty.
        if not (len(args) > 2 and args[2] and not kwargs.get("accumulate_grad")):
            _iteration.current.phase = Phase.AFTER_PASSES
            _steps.note_gradients()


@_report.observer
def _begin_backward(roots: list[Any]) -> None:
    _steps.begin_manual_step(roots)
    _iteration.backward_passes += 1
    current = _iteration.current
    record, current.phase = current.record, Phase.PASSES
    record.sites["backward"] = call_site()
    for exchange in current.early_exchanges:  # The forward pass has called no module.
        _iteration.note_exchange(*exchange)
    with _tensors.unseen():
        _take_batch([])
        record.losses += (_tensors.fingerprint(each) for each in roots if isinstance(each, Tensor))
    if _report.is_comparing():
        record.has_16_bits |= _graph.has_16_bits(roots)
    first_sum, current.first_sum = current.first_sum, None
    # If a layer that is split by rows comes first, each rank rightly has other features.
    if first_sum and current.first_input:
        has_floats = current.first_input[1]
        if not has_floats or _graph.count_products(roots, first_sum.nodes) > 1:
            record.tensor_parallel, record.sites["sum"] = first_sum.ranks, first_sum.site


def _clip(clip: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _iteration.current.record.sites["clipping"] = call_site()
    return clip(*args, **kwargs)


def _scale(power: int, scale: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Notes the user's lines that scale a loss or a gradient, since one may be to blame."""
    if not torch.compiler.is_compiling() and args and type(args[0]) in (int, float) and args[0]:
        is_users = origin(sys._getframe(2).f_code.co_filename) == "user"
        if is_users and (tensor.requires_grad or _iteration.current.phase is Phase.AFTER_PASSES):
            _iteration.current.record.scalings[call_site()] = args[0] ** power
    return scale(tensor, *args, **kwargs)
