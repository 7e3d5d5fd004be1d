"""Sends this process's records to the simulator."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch

from rankwise import Error
from rankwise.torch._sim._protocol import Purpose, Settings
from rankwise.torch._util._site import call_site
from rankwise.torch._util._text import line_of

if TYPE_CHECKING:
    from rankwise.torch._sim._rank._member import Member

_P = ParamSpec("_P")
_T = TypeVar("_T")
_MOST_QUEUED = 10_000

member: "Member"
_has_failed = False


def install(own: "Member") -> Settings:
    global member
    member = own
    return own.settings


def is_comparing() -> bool:
    return member.settings.purpose is Purpose.COMPARE


def send(record: object, at_once: bool = False) -> None:
    """It travels with the rank's next call. Under --spawns, it may wait for the rank to join."""
    is_full = len(member.records) >= _MOST_QUEUED
    if rank := member.rank:
        member.records.append(record)
        if at_once or is_full:
            rank.remote.send_records()
    elif member.may_join and not is_full:
        member.records.append(record)


def observer(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Marks a function that the program's own code sets off.

    torch.compile does not take it for a part of that code, and its failure does not end the run.
    """

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        global _has_failed
        try:
            return function(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            if not _has_failed:
                notice = f"the checks of training cannot follow {line_of(call_site())}"
                print(f"rankwise: {notice}, and may miss something: {error!r}", file=sys.stderr)
            _has_failed = True
            return None

    return torch.compiler.disable(guarded)  # type: ignore[no-any-return]
