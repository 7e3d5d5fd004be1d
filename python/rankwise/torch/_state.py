"""The state of the process that each simulated rank has for itself."""

import builtins
import contextlib
import logging
import os
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from ._site import origin
from ._turns import Slot

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]


def slots() -> list[Slot]:
    found = [
        *(_attribute(sys, name) for name in ("stdin", "stdout", "stderr", "excepthook")),
        _attribute(builtins, "print"),
        Slot(lambda: tuple(sys.argv), lambda argv: setattr(sys, "argv", list(argv))),
        Slot(lambda: sys.modules["__main__"], lambda main: sys.modules.update(__main__=main)),
        Slot(_working_folder, _enter),
        Slot(random.getstate, random.setstate),
        Slot(torch.get_rng_state, torch.set_rng_state),
        Slot(torch.get_default_dtype, torch.set_default_dtype),
        Slot(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda mode: torch.set_anomaly_enabled(*mode),
        ),
        _once_imported("torch.distributed.tensor._random", "_rng_tracker"),
        _once_imported("torch.distributed._shard.api", "_CURRENT_PROCESS_GROUP"),
        _dtensor_handlers(),
    ]
    if numpy is not None:
        found.append(Slot(numpy.random.get_state, numpy.random.set_state))
    if torch.cuda.is_available():
        found.append(Slot(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
    return found


def seed(world_seed: int, rank: int) -> None:
    """Processes start with different random states. Ranks do too, but the same in every run."""
    random.seed(f"{world_seed} {rank}")
    if numpy is not None:
        numpy.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(32))
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(random.getrandbits(32))


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def _enter(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # It was a temporary one.
        os.chdir(folder)


def _attribute(owner: object, name: str) -> Slot:
    return Slot(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _once_imported(module: str, name: str) -> Slot:
    """A global that starts as None."""

    def load(value: object) -> None:
        if module in sys.modules:
            setattr(sys.modules[module], name, value)

    return Slot(lambda: getattr(sys.modules.get(module), name, None), load)


def _dtensor_handlers() -> Slot:
    """`loss_parallel` adds to them for the length of a block, and a block may hold calls."""

    def handlers() -> dict[object, Any]:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        return getattr(getattr(dtensor, "_op_dispatcher", None), "_custom_op_handlers", {})

    def save() -> dict[object, Any]:
        return {
            op: handler
            for op, handler in handlers().items()
            if getattr(handler, "__module__", "").endswith(".parallel.loss")
        }

    def load(own: dict[object, Any]) -> None:
        for op in save():
            del handlers()[op]
        handlers().update(own)

    return Slot(save, load)


class Loggers:
    """The root logger, and those that the user's code asks for by name."""

    def __init__(self) -> None:
        self._first: dict[logging.Logger, tuple[Any, ...]] = {}
        self._first[logging.root] = _settings_of(logging.root)

    def watching(self, get_logger: Callable[..., logging.Logger]) -> Callable[..., logging.Logger]:
        def watched(name: str | None = None) -> logging.Logger:
            logger = get_logger(name)
            if origin(sys._getframe(1).f_code.co_filename) == "user":
                self._first.setdefault(logger, _settings_of(logger))
            return logger

        return watched

    def save(self) -> dict[logging.Logger, tuple[Any, ...]]:
        return {logger: _settings_of(logger) for logger in list(self._first)}

    def load(self, saved: dict[logging.Logger, tuple[Any, ...]]) -> None:
        for logger, settings in (self._first | saved).items():
            level, handlers, filters, logger.propagate, logger.disabled, floor = settings
            logger.handlers, logger.filters = list(handlers), list(filters)
            if level != logger.level:
                logger.setLevel(level)
            if logger is logging.root and floor != logger.manager.disable:
                logging.disable(floor)


def _settings_of(logger: logging.Logger) -> tuple[Any, ...]:
    lists = tuple(logger.handlers), tuple(logger.filters)
    return logger.level, *lists, logger.propagate, logger.disabled, logger.manager.disable
