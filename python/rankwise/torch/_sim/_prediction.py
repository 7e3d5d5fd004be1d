"""What a run on virtual GPUs predicts for its steps, summed up over its ranks."""

import statistics
from collections import Counter
from typing import NamedTuple

from rankwise.torch._util._site import Site
from rankwise.torch._util._text import line_of

_FIRST_STEPS = 2  # These make the optimizer's state and fill the allocator's cache.
_MOST_LISTED = 5


class RankPrediction(NamedTuple):
    steps_ns: list[int]  # From each step of the optimizer to the next.
    allocated: int
    reserved: int
    kernels_ns: int
    unmodelled_ns: dict[str, int]  # By operator.
    read_stand_in_at: Site | None


class Prediction:
    def __init__(self, ranks: list[RankPrediction]) -> None:
        self._ranks = ranks

    def summary(self) -> dict[str, float | None]:
        """`step_s` is None unless some rank has made three steps."""
        timed = [steps for rank in self._ranks if (steps := rank.steps_ns[_FIRST_STEPS - 1 :])]
        return {
            "step_s": max((statistics.median(steps) / 1e9 for steps in timed), default=None),
            "allocated_gib": max((rank.allocated for rank in self._ranks), default=0) / 2**30,
            "reserved_gib": max((rank.reserved for rank in self._ranks), default=0) / 2**30,
        }

    def notices(self) -> list[str]:
        """They say how far a run without values can be trusted."""
        notices = []
        if site := next(filter(None, (rank.read_stand_in_at for rank in self._ranks)), None):
            notices.append(
                f'{line_of(site)} is the first line that reads a value, and tensors on "meta" have '
                "none; losses and other results of this run are stand-ins"
            )
        unmodelled = sum((Counter(rank.unmodelled_ns) for rank in self._ranks), Counter[str]())
        if unmodelled and (total := sum(rank.kernels_ns for rank in self._ranks)):
            largest = sorted(unmodelled.items(), key=lambda each: (-each[1], each[0]))
            if rest := largest[_MOST_LISTED:]:
                largest[_MOST_LISTED:] = [(f"{len(rest)} others", sum(ns for _, ns in rest))]
            notices.append(
                "these operators have no model, and count only as reading and writing their "
                "tensors; their shares of the kernels' time are"
                + "".join(f"\n  {ns / total:6.1%}  {name}" for name, ns in largest)
            )
        return notices
