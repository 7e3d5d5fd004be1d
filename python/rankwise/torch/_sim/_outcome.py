"""Carries a rank's result or exception to the parent."""

import builtins
import contextlib
import io
import pickle
import runpy
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from rankwise import Error, UsageError
from rankwise.torch._util._site import origin


class RankTraceback(Exception):
    """The cause of an exception that comes from a rank. Its text is the rank's traceback."""


@dataclass
class Outcome:
    result: bytes = b""
    error: bytes | None = None  # It is empty if the exception could not be pickled.
    traceback: str = ""
    has_simulated: bool = False  # Whether the process has made a group or used a virtual GPU.

    def set_result(self, result: object) -> None:
        try:
            self.result = _dump(result)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(f"a rank's result must be pickled, but cannot be: {error}") from error

    def set_error(self, error: BaseException) -> None:
        self.error, self.traceback = b"", _format(error)
        with contextlib.suppress(Exception):
            self.error = _dump(error)

    def load_result(self) -> Any:
        return _Unpickler(io.BytesIO(self.result)).load() if self.result else None

    def load_error(self) -> BaseException:
        try:
            error: BaseException = _Unpickler(io.BytesIO(self.error or b"")).load()
        except Exception:
            error = _StandIn(self.traceback.rstrip().rpartition("\n")[2])
        error.__cause__ = RankTraceback(self.traceback)
        return error


class _StandIn(RuntimeError):
    """It takes the place of an exception that cannot be pickled."""


def _format(error: BaseException) -> str:
    """Begins the traceback at the program's first line."""
    start = error.__traceback__
    while start and start.tb_next and _runs_program(start.tb_frame.f_globals):
        start = start.tb_next
    described = traceback.TracebackException(type(error), error, start, compact=True)
    if isinstance(error, torch.OutOfMemoryError):  # It ends at the operator, as it does on CUDA.
        while described.stack and origin(described.stack[-1].filename) == "rankwise":
            described.stack.pop()
    return "".join(described.format())


def _runs_program(names: dict[str, Any]) -> bool:
    packages = ("rankwise", __package__, f"{__package__}._rank")
    return names is vars(runpy) or names.get("__package__") in packages


def _dump(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        """Pickles a class that cannot be imported by its address, which the parent shares."""
        if not isinstance(value, type) or value is type(None):
            return None
        found: object = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        return None if found is value else (id(value), value.__qualname__)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_cuda:
            torch.cuda.synchronize(value.device)
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        reduce: object = getattr(type(value), "__reduce__", None)
        if reduce is BaseException.__reduce__ and not isinstance(value, Error):
            return _exception, (type(value), value.args), vars(value)
        return NotImplemented


def _exception(kind: type[BaseException], arguments: tuple[object, ...]) -> BaseException:
    """Rebuilds an exception without its own constructor, which may take other arguments."""
    error = kind.__new__(kind, *arguments)
    built_in = next(base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)
    cast(Any, built_in).__init__(error, *arguments)
    return error


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, identity: tuple[int, str]) -> type:
        for kind in _subclasses(object):
            if (id(kind), kind.__qualname__) == identity:
                return kind
        raise UsageError(f"a rank returned an object of {identity[1]}, a class that only it has")


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        if kind.__base__ is base:
            yield kind
            yield from _subclasses(kind)
