"""Says which ranks hold replicas of a parameter. The manual states these rules."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankwise._core import Kind
from rankwise.torch._util._text import line_of

from ._layout import Layout, agreeing, partition
from ._records import Parameter, Ranks, Update, Values

BY_START = "first values"
_TRANSFERS = {Kind.SEND, Kind.RECV}


class Start:
    """The first values of all parameters, by rank."""

    def __init__(self, parameters: list[tuple[Parameter, dict[int, Values]]]) -> None:
        self._parameters = parameters
        self.unequal = functools.cache(self._unequal)

    def has(self, test: Callable[[Parameter], bool]) -> bool:
        return any(test(parameter) for parameter, _ in self._parameters)

    def _unequal(self, ranks: Ranks) -> list[Parameter]:
        """Returns the parameters that did not start equal on all of the ranks."""
        return [
            parameter
            for parameter, values in self._parameters
            if len({values.get(rank) for rank in ranks}) > 1
        ]


class Evidence(NamedTuple):
    text: str
    by: str = ""  # As in a `Declaration`, or BY_START.
    holds: Callable[[Start], bool] = bool  # Some evidence depends on the other parameters.


def declared(parameter: Parameter, updates: dict[int, Update]) -> dict[Ranks, Evidence]:
    if (declaration := parameter.declaration) is None:
        return {}
    by, ranks, _, site = declaration
    if by == "broadcast" and len({update.before for update in updates.values()}) > 1:
        return {}  # Each rank has since put values of its own there.
    text = f"by {by} at {line_of(site)}" if site else "by the DTensor's placement Replicate()"
    return {ranks: Evidence(text, by)}


def by_behaviour(
    updates: dict[int, Update], layout: Layout, step: int
) -> Iterator[tuple[Ranks, Evidence]]:
    """Ranks that work together, and give a parameter the same gradient or the same update."""

    def same_gradient(rank: int) -> object:
        gradient = (update := updates[rank]).gradient
        if gradient is None and step == 1:
            return update.reduced_over or rank
        # A gradient of zeros, or that of a plain sum, is the same for shards too.
        if not gradient or (len(set(gradient.sample)) == 1 and not update.reduced_over):
            return rank
        if step == 1 and (update.reduced_over or layout.steps[rank].iteration.gradient_sums):
            return layout.connected[rank], gradient
        return layout.connected[rank], gradient, update.before

    def same_update(rank: int) -> object:
        update = updates[rank]
        has_moved = update.before != update.after and (update.gradient is None or step > 1)
        return (layout.data_parallel[rank], update.before, update.after) if has_moved else rank

    for ranks in agreeing(updates, same_gradient):
        yield (
            ranks,
            Evidence(f"because they had the same gradient in step {layout.steps[ranks[0]].number}"),
        )
    for ranks in agreeing(updates, same_update):
        yield (
            ranks,
            Evidence(f"because they had the same update in step {layout.steps[ranks[0]].number}"),
        )


def by_first_values(
    parameter: Parameter, first: dict[int, Values], updates: dict[int, Update], layout: Layout
) -> Iterator[tuple[Ranks, Evidence]]:
    """Experts, shards and a pipeline's stages may start equal too, so more must point that way."""
    if parameter.is_local or parameter.is_sharded:
        return
    for equal in agreeing(updates, lambda rank: (first[rank], updates[rank].before)):
        if len({updates[rank].after for rank in equal}) == 1:
            continue
        groups = set[Ranks]()
        for rank in equal:
            iteration = layout.steps[rank].iteration
            groups |= iteration.sums | iteration.exchanges.keys()
            if iteration.sampler_shares == len(equal):
                groups.add(equal)
        for ranks in sorted({tuple(rank for rank in equal if rank in group) for group in groups}):
            if len(ranks) > 1 and (evidence := _of_equal_start(parameter, ranks, updates, layout)):
                yield ranks, evidence


def _of_equal_start(
    parameter: Parameter, ranks: Ranks, updates: dict[int, Update], layout: Layout
) -> Evidence | None:
    def because(text: str, holds: Callable[[Start], bool] = bool) -> Evidence:
        def with_its_layer(start: Start) -> bool:
            return all(p.layer != parameter.layer for p in start.unequal(ranks)) and holds(start)

        return Evidence(f"because {text}", BY_START, with_its_layer)

    sums_gradients = len(partition(ranks, layout.data_parallel.__getitem__)) == 1
    if len(partition(ranks, layout.model_parallel.__getitem__)) == len(ranks):
        is_sweep = any(updates[rank].options != updates[ranks[0]].options for rank in ranks)
        splits_data = len({tuple(layout.steps[rank].iteration.inputs) for rank in ranks}) > 1
        if is_sweep or not (splits_data or sums_gradients):
            return None
        # The flat shard of a model that starts as zeros is the same on all ranks too.
        is_all = layout.steps[ranks[0]].elements == math.prod(parameter.shape)
        return because(
            "the ranks start with the same model, and exchange no activations",
            lambda start: (
                all(other.is_local for other in start.unequal(ranks))
                and (not is_all or start.has(lambda other: not other.is_constant))
            ),
        )
    kinds = layout.exchanges_among(ranks)
    if not kinds or kinds & _TRANSFERS:
        return None
    if parameter.is_norm and Kind.ALLTOALL not in kinds:
        return because("it starts equal, and tensor parallelism does not split a layer norm")

    def has_experts(start: Start) -> bool:
        return kinds == {Kind.ALLTOALL} and start.has(lambda other: "expert" in other.name.lower())

    def has_other_shards(start: Start) -> bool:
        return not parameter.is_constant and bool(start.unequal(ranks))

    text = "it starts equal, and the experts or shards are other parameters"
    return because(text, lambda start: has_experts(start) or has_other_shards(start))
