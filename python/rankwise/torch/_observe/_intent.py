"""Tells from the code that touches a file what it is prepared for."""

import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType

from rankwise.torch._util._site import frames, origin

_DOWNLOADERS = {"hf_hub_download", "snapshot_download"}
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_FAILURES = {"FileNotFoundError", "OSError", "IOError", "Exception"}
_PLUMBING = ("serialization.py", "eval_frame.py")


def handles_failure() -> bool:
    return any(_FAILURES & {*frame.f_code.co_names} for frame in _callers())


def is_by_user() -> bool:
    """Otherwise an installed package wants the file."""
    return all(origin(frame.f_code.co_filename) == "user" for frame in _callers())


def is_download() -> bool:
    return any(frame.f_code.co_name in _DOWNLOADERS for frame in _callers())


def is_packages_cache(path: str) -> bool:
    """Packages share their caches between processes in ways of their own."""
    folders = ["~/.cache", *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    is_within = path.startswith(tuple(map(_resolved, folders)))
    return is_download() or (is_within and not is_by_user())


@functools.cache
def _resolved(folder: str) -> str:
    return os.path.join(os.path.realpath(os.path.expanduser(folder)), "")


def is_mapping() -> bool:
    return any(frame.f_code.co_filename.endswith("memmap.py") for frame in _callers())


def _callers() -> Iterator[FrameType]:
    """Yields the frames from the code that wants the file up to the user's."""
    for frame in frames(sys._getframe()):
        file = frame.f_code.co_filename
        if origin(file) not in ("python", "rankwise") and not file.endswith(_PLUMBING):
            yield frame
        if origin(file) == "user":
            return


def is_polling() -> bool:
    """Whether one of the innermost callers is in a loop that waits."""
    sites = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames(sys._getframe()))
    own = (site for site in sites if origin(site[0]) not in ("python", "rankwise"))
    return any(_is_in_waiting_loop(*site) for site in itertools.islice(own, 2))


@functools.cache
def _is_in_waiting_loop(file: str, line: int) -> bool:
    """That is the condition of a `while`, or a short loop that sleeps or has no other end."""
    lines = linecache.getlines(file)
    before, after = (
        "".join(lines[max(a, 0) : b]) for a, b in ((line - 5, line), (line - 1, line + 5))
    )
    if re.match(r"\s*while\b", after):
        return True
    has_loop = re.search(r"^\s*(while|for)\b", before, re.MULTILINE)
    return bool(has_loop and ("sleep(" in before + after or "while True" in before))


def is_retried() -> bool:
    return any("FileExistsError" in f.f_code.co_names for f in _callers()) and is_polling()
