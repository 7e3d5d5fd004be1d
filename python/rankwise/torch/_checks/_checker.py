"""Hands one world's records to the checks, in an order that does not depend on scheduling."""

import threading
from collections import deque
from collections.abc import Iterable

from rankwise import _core

from ._drift import Drift
from ._files import Files
from ._findings import Finding
from ._layout import Layout
from ._order import Order
from ._records import End, Epoch, FileAccess, Share, Step
from ._sameness import Sameness

STEP_CHECKS = ("drift", "same-batches", "same-dropout", "same-order", "different-batches")
_MOST_WAITING = 200


class Checker:
    def __init__(self, config: _core.Config, size: int) -> None:
        self.order = Order(size, config.play)
        self._config = config
        self._drift = Drift(config)
        self._sameness = Sameness()
        self._files = Files(config, self.order)
        self._steps = [deque[Step]() for _ in range(size)]  # They wait for the other ranks' steps.
        self._stepping: set[int] = set()
        self._lock = threading.Lock()

    def take(self, rank: int, records: Iterable[object]) -> None:
        with self._lock:
            for record in records:
                match record:
                    case FileAccess():
                        self._files.take(rank, record)
                    case Epoch():
                        self._sameness.take_epoch(rank, record)
                    case Share():
                        self._sameness.take_share(rank, record)
                    case End():
                        self._drift.take_end(rank, record)
                    case Step():
                        self._steps[rank].append(record)
                        self._stepping.add(rank)
            while all(self._steps) or self._only_idle_ranks_are_behind():
                self._check_next_steps()

    def note_failure(self, rank: int) -> None:
        """The checks go on, since a rank that handles the failure may still race on a file."""

    def findings(self) -> list[Finding]:
        """Call it once the world has ended."""
        while any(self._steps):
            self._check_next_steps()
        found = [*self._drift.findings(), *self._sameness.findings(), *self._files.findings()]
        found.sort(key=lambda finding: finding.kind != "different-batches")  # It causes drift.
        return [finding for finding in found if not self._config.ignores(finding.kind, "")]

    def _only_idle_ranks_are_behind(self) -> bool:
        """Whether to go on without the ranks that have made no step, such as an evaluator."""
        return min((len(self._steps[rank]) for rank in self._stepping), default=0) > _MOST_WAITING

    def _check_next_steps(self) -> None:
        steps = {rank: queue.popleft() for rank, queue in enumerate(self._steps) if queue}
        layout = Layout(steps)
        self._drift.take(layout)
        self._sameness.take(layout)
