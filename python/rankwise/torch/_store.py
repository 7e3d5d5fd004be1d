"""A store for simulated ranks, which lets the others run while one waits for a key."""

# mypy: disable-error-code="override"

import time
from datetime import timedelta

import torch.distributed as dist

from .. import TimeoutError
from ._site import call_site
from ._turns import this_rank

_sleep = time.sleep
_ROUND_TRIP = 1e-4  # A read takes so many seconds, or a loop of them would keep the turn.


class Store(dist.Store):
    def __init__(self, values: dict[str, bytes], patience: float) -> None:
        super().__init__()
        self._values = values
        self._patience = patience

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = _bytes(value)

    def get(self, key: str) -> bytes:
        _pause(_ROUND_TRIP)
        self.wait([key])
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        _pause(_ROUND_TRIP)
        total = int(self._values.get(key, 0)) + amount
        self.set(key, str(total))
        return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        if self._values.get(key, b"") == _bytes(expected):
            self.set(key, desired)
        return self._values.get(key, _bytes(expected))

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def check(self, keys: list[str]) -> bool:
        _pause(_ROUND_TRIP)
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """It polls on the rank's clock, so a key that never comes costs no real wait."""
        own = getattr(self, "timeout", None)
        limit = min(self._patience, (timeout or own or timedelta.max).total_seconds())
        waited = 0.0
        while not self.check(keys):
            if waited >= limit:
                file, line = call_site()
                raise TimeoutError(f"timeout: no rank set {keys} in the store for {file}:{line}")
            _pause(waited / 8)
            waited += waited / 8 + _ROUND_TRIP


def _pause(seconds: float) -> None:
    rank = this_rank()
    if rank and rank.has_turn():
        rank.sleep(seconds, lambda _: None)
    else:
        _sleep(seconds)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
