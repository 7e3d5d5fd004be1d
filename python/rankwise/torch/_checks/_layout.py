"""Works out from one iteration's calls how the ranks share the work."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from rankwise._core import Kind

from ._records import Ranks, Step

_Key = TypeVar("_Key", bound=Hashable)


class Layout:
    def __init__(self, steps: dict[int, Step]) -> None:
        self.steps = steps

    @functools.cached_property
    def model_parallel(self) -> dict[int, int]:
        """Ranks have one label if they exchange activations, directly or through others."""
        return self._labels(lambda step: step.iteration.exchanges)

    @functools.cached_property
    def data_parallel(self) -> dict[int, int]:
        """Ranks have one label if they sum most of their gradients with each other."""
        return self._labels(
            lambda step: (
                ranks
                for ranks, elements in step.iteration.gradient_sums.items()
                if 2 * elements >= step.elements
            )
        )

    @functools.cached_property
    def connected(self) -> dict[int, int]:
        """Ranks have one label if they exchange activations or sum gradients."""
        return self._labels(lambda step: [*step.iteration.exchanges, *step.iteration.gradient_sums])

    def exchanges_among(self, ranks: Ranks) -> set[Kind]:
        return {
            kind
            for rank in ranks
            for group, kinds in self.steps[rank].iteration.exchanges.items()
            if len(set(group).intersection(ranks)) > 1
            for kind in kinds
        }

    def _labels(self, groups_of: Callable[[Step], Iterable[Ranks]]) -> dict[int, int]:
        labels = {rank: rank for rank in self.steps}
        for group in {group for step in self.steps.values() for group in groups_of(step)}:
            merged = {labels[rank] for rank in group if rank in labels}
            lowest = min(merged, default=0)
            labels = {rank: lowest if old in merged else old for rank, old in labels.items()}
        return labels


def partition(ranks: Iterable[int], key: Callable[[int], _Key]) -> list[Ranks]:
    """Returns the sets of ranks with equal keys, in the order of their lowest ranks."""
    parts = defaultdict[_Key, list[int]](list)
    for rank in sorted(ranks):
        parts[key(rank)].append(rank)
    return [tuple(part) for part in parts.values()]


def agreeing(ranks: Iterable[int], key: Callable[[int], _Key]) -> list[Ranks]:
    """As `partition`, but without the ranks that are alone."""
    return [part for part in partition(ranks, key) if len(part) > 1]
