"""Tells a call of the program's own from one that a part of PyTorch makes for it."""

import enum
import functools
import re
import sys

from rankwise.torch._util._site import frames, origin

# These lie between the program and the backend in every call.
_ON_THE_WAY = re.compile(
    r"/_dynamo/|/(distributed_c10d|c10d_logger|overrides|_device|_compile)\.py"
)


class Caller(enum.IntEnum):
    """Where several are on the stack, the last of these counts."""

    PROGRAM = enum.auto()
    TORCH = enum.auto()
    DDP = enum.auto()  # Or SyncBatchNorm.
    FSDP = enum.auto()


def caller_of_call() -> Caller:
    found = Caller.PROGRAM
    for frame in frames(sys._getframe(1)):
        if (caller := _of_file(frame.f_code.co_filename)) is None:
            break
        found = max(found, caller)
    return found


@functools.cache
def _of_file(file: str) -> Caller | None:
    """Returns None for the program's own code."""
    if origin(file) in ("user", "package"):
        return None
    if origin(file) != "torch" or _ON_THE_WAY.search(file):
        return Caller.PROGRAM
    if "/distributed/fsdp/" in file:
        return Caller.FSDP
    is_ddp = file.endswith(("/nn/parallel/distributed.py", "/nn/modules/_functions.py"))
    return Caller.DDP if is_ddp else Caller.TORCH
