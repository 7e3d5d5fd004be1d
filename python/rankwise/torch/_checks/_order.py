"""The order that calls give to the ranks' accesses to files, as vector clocks.

A call orders only what every backend must order. So the root of a broadcast comes before the other
members, but they do not come before the root, although the simulator makes it wait for them.
"""

import functools
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise._core import Kind

# For each rank, the number of its accesses that have happened before. A clock is never changed.
Clock = dict[int, int]


@dataclass
class _Match:
    """One collective, or a send with its receive."""

    clocks: dict[int, Clock] = field(default_factory=dict)  # As each rank made its call.

    @functools.cached_property
    def joined(self) -> Clock:
        return functools.reduce(_join, self.clocks.values())


class StartedCall(NamedTuple):
    series: object  # The calls of one series are matched in the order in which they are made.
    number: int
    match: _Match
    follows: Sequence[int]  # The ranks that must have made their call before this one ends.


class Order:
    def __init__(self, size: int, played: Sequence[int] = ()) -> None:
        """If `played` is not empty, the other ranks make no calls."""
        self._played = played
        self._clocks: list[Clock] = [{}] * size
        self._counts = Counter[tuple[int, object]]()
        self._matches: dict[object, _Match] = {}
        self._released: dict[object, Clock] = {}
        self._lock = threading.Lock()

    def tick(self, rank: int) -> Clock:
        """Counts an access, and returns the rank's clock."""
        clock = self._clocks[rank]
        self._clocks[rank] = clock | {rank: clock.get(rank, 0) + 1}
        return self._clocks[rank]

    def start(
        self, rank: int, group: int, members: Sequence[int], kind: Kind, peer: int
    ) -> StartedCall:
        """`group` is the same number on all members, and `peer` counts among them."""
        other = members[peer] if 0 <= peer < len(members) else rank
        series: object = group
        follows = members
        if kind is Kind.SEND:
            series, follows = (group, rank, other), ()
        elif kind is Kind.RECV:
            series, follows = (group, other, rank), (other,)
        elif kind in (Kind.BROADCAST, Kind.SCATTER):
            follows = (other,)
        elif kind in (Kind.REDUCE, Kind.GATHER) and other != rank:
            follows = ()
        if self._played:
            follows = [each for each in self._played if each in follows]
        with self._lock:
            self._counts[rank, series] = number = self._counts[rank, series] + 1
            match = self._matches.setdefault((series, number), _Match())
            match.clocks[rank] = self._clocks[rank]
        return StartedCall(series, number, match, follows)

    def withdraw(self, rank: int, call: StartedCall) -> None:
        """The library has refused the call."""
        with self._lock:
            self._counts[rank, call.series] -= 1

    def end(self, rank: int, call: StartedCall) -> None:
        clocks = call.match.clocks
        with self._lock:
            if all(other in clocks for other in call.follows) and call.follows:
                self._matches.pop((call.series, call.number), None)
                clock = call.match.joined if len(call.follows) > 1 else clocks[call.follows[0]]
                self._clocks[rank] = _join(self._clocks[rank], clock)

    def release(self, rank: int, signal: object) -> None:
        """What the rank has done so far comes before a later `acquire` of the same signal."""
        with self._lock:
            self._released[signal] = _join(self._released.get(signal, {}), self._clocks[rank])

    def acquire(self, rank: int, signal: object) -> None:
        with self._lock:
            self._clocks[rank] = _join(self._clocks[rank], self._released.get(signal, {}))


def _join(first: Clock, second: Clock) -> Clock:
    if first == second:
        return first
    return first | {rank: count for rank, count in second.items() if count > first.get(rank, 0)}
