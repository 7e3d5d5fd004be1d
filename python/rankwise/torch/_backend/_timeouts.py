"""Decides which timeout holds: the program's, the config's or PyTorch's default."""

from datetime import timedelta

from torch.distributed import constants

from rankwise import _core

_LONGEST = timedelta(days=365)
_NONE = timedelta(0)  # PyTorch passes this, or a negative time, for "no timeout given".
_DEFAULT_OF_CONFIGS = _core.Config.parse("{}").timeout_ns


def given(timeout: timedelta | float | None) -> int | None:
    """The timeout in nanoseconds, or None if the program chose none."""
    if timeout is None:
        return None
    if not isinstance(timeout, timedelta):  # PyTorch's own bindings take seconds too.
        timeout = timedelta(seconds=min(timeout, _LONGEST.total_seconds()))
    if timeout <= _NONE:
        return None
    if timeout is constants.default_pg_timeout or timeout is constants.default_pg_nccl_timeout:
        return None
    return _nanoseconds(timeout)


def of_default_group(given_ns: int | None, configured_ns: int | None) -> int:
    """If the program and the config both chose a timeout, the shorter one holds."""
    if configured_ns is None:
        return given_ns or _nanoseconds(constants.default_pg_timeout)
    if given_ns is None:
        return configured_ns
    if configured_ns == _DEFAULT_OF_CONFIGS:
        return given_ns
    return min(given_ns, configured_ns)


def _nanoseconds(timeout: timedelta) -> int:
    return round(min(timeout, _LONGEST).total_seconds() * 1e9)
