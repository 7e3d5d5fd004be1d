"""Traces the user's lines and the calls among them, in the run that looks for a branch."""

import sys
from types import FrameType
from typing import Any

from rankwise._core import Kind
from rankwise.torch._checks._records import Enter, MadeCall, Ranks
from rankwise.torch._util._private import private
from rankwise.torch._util._site import frames, origin

from . import _report

_SAME_SIZE = (Kind.ALLREDUCE, Kind.REDUCE, Kind.BROADCAST)


def start() -> None:
    """Under --spawns, the rank joins its world within the user's functions."""
    for function in (_enter, _follow, origin.__wrapped__, _report.send):
        private("torch._dynamo.eval_frame", "skip_code")(function.__code__)
    for frame in reversed(list(frames(sys._getframe()))):
        if _report.member.settings.spawns and _enter(frame, "call", None):
            frame.f_trace = _follow
            _report.send(frame.f_lineno)
    sys.settrace(_enter)


def note_call(kind: Kind, ranks: Ranks, elements: int) -> None:
    """For a transfer, `ranks` are the sender and the receiver."""
    if sys.gettrace() is _enter:
        kind = Kind.SEND if kind is Kind.RECV else kind
        _report.send(MadeCall(ranks, kind, elements if kind in _SAME_SIZE else 0))


def _enter(frame: FrameType, event: str, argument: object) -> Any:
    code = frame.f_code
    if origin(code.co_filename) != "user" or code.co_filename.startswith("<"):
        return None
    _report.send(Enter(code.co_filename, code.co_qualname))
    return _follow


def _follow(frame: FrameType, event: str, argument: object) -> Any:
    if event == "line" and frame.f_lineno:
        _report.send(frame.f_lineno)
    elif event == "return":
        _report.send(0)
    return _follow
