"""Tells the user's own code from what is installed."""

import functools
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

import torch

import rankwise

Site = tuple[str, int]  # A file, and a line in it. The line is 0 if it is unknown.


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


_PACKAGES = _folders(*site.getsitepackages(), site.getusersitepackages())
_STANDARD = _folders(sysconfig.get_path("stdlib"))
_TORCH = _folders(os.path.dirname(torch.__file__))
_RANKWISE = _folders(os.path.dirname(rankwise.__file__))


class _Thread(threading.local):
    default_site: Site = ("torch", 0)


_thread = _Thread()


@functools.cache
def origin(file: str) -> str:
    """Says whose file it is: "python", "torch", "rankwise", another "package", or the "user"."""
    if file.startswith("<frozen "):
        return "python"
    if file.startswith(("<eval_with_key>", "<torch_package")):
        return "torch"
    path = os.path.realpath(file)
    if path.startswith(_TORCH):
        return "torch"
    if path.startswith(_RANKWISE):
        return "rankwise"
    if path.startswith(_PACKAGES) or "/site-packages/" in path:
        return "package"
    return "python" if path.startswith(_STANDARD) else "user"


def module_origin(module: object) -> str | None:
    """Returns the origin of the module's file, or None if it has none. No lazy module is loaded."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return origin(file) if isinstance(file, str) else None


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def as_utf8(value: str) -> str:
    """Replaces what is not valid UTF-8, since the library takes nothing else."""
    return value if value.isascii() else value.encode(errors="replace").decode()


def set_default_site(site: Site) -> None:
    """Sets the line of this thread's calls during which no frame of the program is on the stack."""
    _thread.default_site = as_utf8(site[0]), site[1]


def call_site(frame: FrameType | None = None) -> Site:
    """Returns the user's innermost line, or else that of a package other than PyTorch."""
    frame = frame or sys._getframe(2)
    fallback = None
    while frame is not None:
        whose = origin(frame.f_code.co_filename)
        if whose == "user":
            break
        if whose == "package" and fallback is None:
            fallback = frame
        frame = frame.f_back
    frame = frame or fallback
    return (as_utf8(frame.f_code.co_filename), frame.f_lineno) if frame else _thread.default_site


def innermost_site() -> Site:
    """Returns the innermost line of the user or of a package, such as a line of a layer."""
    for frame in frames(sys._getframe(1)):
        if origin(frame.f_code.co_filename) in ("user", "package"):
            return as_utf8(frame.f_code.co_filename), frame.f_lineno
    return "made by PyTorch", 0
