"""Rankwise's errors. Its PyTorch backend and simulator are in `rankwise.torch`.

PYTEST_DONT_REWRITE: without this word, pytest warns if a plug-in's package is imported before it.
"""

from collections.abc import Iterable

__all__ = [
    "BackendError",
    "ConfigError",
    "DeadlockError",
    "Error",
    "MismatchError",
    "NumericError",
    "PeerError",
    "RaceError",
    "TimeoutError",
    "TrainingError",
    "TrainingWarning",
    "UsageError",
]


class Error(RuntimeError):
    """The base of all. `ranks` lists those to blame, counted in the world."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class ConfigError(Error):
    """A bad config or environment variable."""


class UsageError(Error):
    """A bad argument, found before anything is sent. The group stays usable."""


class MismatchError(Error):
    """Ranks disagree about a call."""


class DeadlockError(Error):
    """No rank can go on."""


class RaceError(Error):
    """A tensor was touched while a call on it was in flight."""


class NumericError(Error):
    """A NaN or an infinity went into a collective, under the config's `check_finite`."""


class PeerError(Error):
    """Another rank failed or was lost."""


class TimeoutError(Error):
    """A call took longer than the timeout."""


class BackendError(Error):
    """The machine or its PyTorch lacks something."""


class TrainingError(Error):
    """A check of training has found a mistake, and `strict` has made that an error."""


class TrainingWarning(UserWarning):
    """A check of training has found a mistake in a test that has the pytest mark `ranks`."""
