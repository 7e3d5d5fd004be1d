"""Keeps the ranks' records in a further run, where the run itself has a `Checker`."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError

from rankwise.torch._checks._order import Order


class Recorder:
    def __init__(
        self, size: int, is_enough: Callable[[list[list[object]]], bool], cut_off: Future[None]
    ) -> None:
        self.order = Order(size)
        self.records: list[list[object]] = [[] for _ in range(size)]
        self._is_enough = is_enough
        self._cut_off = cut_off
        self._has_failed = [False] * size

    def take(self, rank: int, records: Iterable[object]) -> None:
        if not (self._has_failed[rank] or self._cut_off.done()):
            self.records[rank] += records
            if self._is_enough(self.records):
                with contextlib.suppress(InvalidStateError):
                    self._cut_off.set_result(None)

    def note_failure(self, rank: int) -> None:
        """Ignores the rank's later records, since they show only how it unwinds."""
        self._has_failed[rank] = True
