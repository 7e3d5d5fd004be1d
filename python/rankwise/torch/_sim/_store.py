"""The store of simulated ranks. Its values are in the parent, and its waits run on the clock."""

# mypy: disable-error-code="override"

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise import TimeoutError
from rankwise.torch._util._site import call_site

_ROUND_TRIP_NS = 100_000  # A read takes this long, or a loop of reads would stop the clock.


class Values(dict[str, bytes]):
    """The parent's half."""

    def add(self, key: str, amount: int) -> int:
        total = int(self.get(key, 0)) + amount
        self[key] = str(total).encode()
        return total

    def append(self, key: str, value: bytes) -> None:
        self[key] = self.get(key, b"") + value

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self.get(key, b"") == expected:
            self[key] = desired
        return self.get(key, expected)

    def get_all(self, keys: list[str]) -> list[bytes] | None:
        return [self[key] for key in keys] if all(key in self for key in keys) else None


class Store(dist.Store):
    def __init__(self, request: Callable[..., Any], name: object, timeout_ns: int) -> None:
        """`request` is `RemoteRank.request`. Stores of one name have the same values."""
        super().__init__()
        self._request = request
        self._name = name
        self._timeout_ns = timeout_ns

    def set(self, key: str, value: str | bytes) -> None:
        self._use(0, "__setitem__", key, _bytes(value))

    def append(self, key: str, value: str | bytes) -> None:
        self._use(0, "append", key, _bytes(value))

    def get(self, key: str) -> bytes:
        return self._wait_for([key], None)[0]

    def add(self, key: str, amount: int) -> int:
        return int(self._use(_ROUND_TRIP_NS, "add", key, amount))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return bytes(
            self._use(_ROUND_TRIP_NS, "compare_set", key, *map(_bytes, (expected, desired)))
        )

    def delete_key(self, key: str) -> bool:
        return self._use(0, "pop", key, None) is not None

    def num_keys(self) -> int:
        return int(self._use(_ROUND_TRIP_NS, "__len__"))

    def check(self, keys: list[str]) -> bool:
        return self._use(_ROUND_TRIP_NS, "get_all", keys) is not None

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._wait_for(keys, timeout)

    def _wait_for(self, keys: list[str], timeout: timedelta | None) -> list[bytes]:
        """It polls on the rank's clock, so a key that never comes costs no real wait."""
        seconds = (timeout or getattr(self, "timeout", None) or timedelta.max).total_seconds()
        limit_ns, waited_ns = min(self._timeout_ns, seconds * 1e9), 0
        while waited_ns < limit_ns:
            delay_ns = _ROUND_TRIP_NS + waited_ns // 8
            if (values := self._use(delay_ns, "get_all", keys)) is not None:
                return list(values)
            waited_ns += delay_ns
        file, line = call_site()
        raise TimeoutError(f"timeout: no rank set {keys} in the store for {file}:{line}")

    def _use(self, delay_ns: int, method: str, *arguments: object) -> Any:
        return self._request("use_store", self._name, delay_ns, method, *arguments)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
