"""Watches the program within a rank's process, and sends records to the checks in `_checks`.

Nothing here makes a call, takes time on the clock, draws a random number or runs an operator that
a virtual GPU or a dispatch mode would see. So a run is the same with the checks and without them.
"""

import threading
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rankwise._core import Kind
from rankwise.torch._checks._records import Ranks
from rankwise.torch._sim._protocol import Purpose
from rankwise.torch._sim._rank._caller import caller_of_call

from . import (
    _batches,
    _files,
    _iteration,
    _lines,
    _parameters,
    _passes,
    _random,
    _report,
    _steps,
    _tensors,
)

if TYPE_CHECKING:
    from rankwise.torch._sim._rank._member import Member


def install(member: "Member") -> None:
    settings = _report.install(member)
    if settings.backups or settings.checks_files:
        _files.install()
    if _observes_steps():
        _parameters.install()
        _batches.install()
        _passes.install()
        _random.install()
        _steps.install()


def begin_world() -> None:
    """The process has become a rank."""
    _steps.forget_parameters()
    if _report.member.settings.purpose is Purpose.BRANCH:
        _lines.start()


@_report.observer
def note_call(kind: Kind, ranks: Ranks, tensors: list[Tensor]) -> None:
    """`ranks` are a group's members, or a transfer's sender and receiver."""
    _files.before_call()
    if _report.member.settings.purpose is Purpose.BRANCH:
        _lines.note_call(kind, ranks, tensors[0].numel() if tensors else 0)
    elif tensors and _observes_steps() and threading.current_thread() is threading.main_thread():
        caller, has_grad_mode = caller_of_call(), torch.is_grad_enabled()
        with _tensors.unseen():
            _iteration.note_call(kind, ranks, tensors, caller, has_grad_mode)


def end_world() -> None:
    """The rank destroys its default group, or has come to its end."""
    _files.before_call()
    if _observes_steps():
        _steps.report_end()


def _observes_steps() -> bool:
    settings = _report.member.settings
    is_checking = settings.purpose is Purpose.RUN and settings.checks_steps
    return is_checking or settings.purpose is Purpose.COMPARE
