"""The locks on files that this process holds."""

import fcntl
import os
import re

from rankwise.torch._checks._records import Action, FileAccess
from rankwise.torch._sim._protocol import Purpose
from rankwise.torch._util._site import call_site

from . import _report

_NAME = re.compile(r"(?<![a-z])lock(file|dir)?(?![a-z])", re.IGNORECASE)

_held: dict[str, int | None] = {}  # Each with its descriptor, if it has one.


def held() -> frozenset[str]:
    """Closing a file releases its lock, and is no audit event."""
    for path, descriptor in list(_held.items()):
        if descriptor is not None and file_of(descriptor) != path:
            del _held[path]
    return frozenset(_held)


def note_lock(descriptor: int, operation: int, *_: object) -> None:
    if operation & fcntl.LOCK_UN:
        _held.pop(file_of(descriptor), None)
    else:
        _take(file_of(descriptor), descriptor)


def note_exclusive_creation(path: str, is_retried: bool) -> None:
    """A path that only one process can create is a lock, if it is named or used as one."""
    if is_retried or _NAME.search(os.path.basename(path)):
        _take(path, None)


def note_removal(path: str) -> None:
    _held.pop(path, None)


def file_of(descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")
    except FileNotFoundError:
        return ""


def _take(path: str, descriptor: int | None) -> None:
    _held[path] = descriptor
    if _report.member.settings.purpose is Purpose.RUN:
        _report.send(FileAccess(path, Action.LOCK, call_site()))
