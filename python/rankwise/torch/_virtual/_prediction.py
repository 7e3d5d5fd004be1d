"""Gathers what a rank tells the simulator at its end: its steps' times and its peaks of memory."""

import contextlib
import itertools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise import Error
from rankwise.torch._sim._prediction import RankPrediction
from rankwise.torch._sim._rank._endpoint import SimulatedRank

from . import _commands
from ._allocation import _memory
from ._api import _backward, _streams
from ._meta import _values
from ._operators import _costs

_optimizer: weakref.ref[Any] | None = None  # The first that has stepped. Only its steps count.
_passes = 0  # The backward passes before its latest step.
_steps: list[_streams.Event] = []


def install() -> None:
    if _commands.member.settings.times_steps:
        register_optimizer_step_post_hook(_after_step)
    _commands.member.on_leave = _report


def _after_step(optimizer: Any, *_: object) -> None:
    """A framework may step one optimizer several times after a backward pass, part by part."""
    global _optimizer, _passes
    if _optimizer is None or _optimizer() is None:
        _optimizer = weakref.ref(optimizer)
    is_new = _backward.passes > _passes or not _backward.passes
    if _optimizer() is optimizer and is_new and _memory.allocators:
        _passes = _backward.passes
        _steps.append(event := _streams.Event())
        # A program may name its GPU for each tensor, and never call set_device.
        gpu = max(_memory.allocators, key=lambda g: _memory.allocators[g].reserved.current)
        event.record(torch.cuda.current_stream(gpu))


def _report(rank: SimulatedRank, has_failed: bool) -> None:
    times: list[int] = []
    with contextlib.suppress(Error):  # The world's failure is reported elsewhere.
        for event in () if has_failed else _steps:
            event.synchronize()
            times.append(rank.remote.event_time_ns(event.event_id))
    allocators = _memory.allocators.values()
    prediction = RankPrediction(
        steps_ns=[later - earlier for earlier, later in itertools.pairwise(times)],
        allocated=max((each.allocated.peak_of_run() for each in allocators), default=0),
        reserved=max((each.reserved.peak_of_run() for each in allocators), default=0),
        kernels_ns=round(_commands.kernel_seconds * 1e9),
        unmodelled_ns=dict(_costs.unmodelled),
        read_stand_in_at=_values.first_read_at,
    )
    _steps.clear()
    _commands.discard()
    rank.remote.request("report", prediction)
