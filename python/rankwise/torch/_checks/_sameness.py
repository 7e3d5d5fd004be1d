"""Finds ranks or epochs that are alike where they should differ, and the converse.

A warm-up or chance may make a few steps alike. So a condition is a finding only if it holds in at
least half of the steps since it began.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from rankwise.torch._util._site import Site
from rankwise.torch._util._text import line_of, name_ranks

from ._findings import Finding, site_rows
from ._layout import Layout, agreeing, partition
from ._overlap import Overlap
from ._records import Epoch, Iteration, Ranks, Share

_NO_CHANCE = 10**6  # With so many possible orders, a single repeat is a finding.


@dataclass
class _Condition:
    first_step: int
    iteration: Iteration  # Of that step, on the lowest rank.
    steps: int = 0
    batches: set[Hashable] = field(default_factory=set)  # The first two that differ.


class Sameness:
    def __init__(self) -> None:
        self._overlap = Overlap()
        self._steps = 0
        self._conditions = defaultdict[str, dict[Ranks, _Condition]](dict)  # By kind.
        self._epochs = defaultdict[Site, list[tuple[int, Epoch]]](list)

    def take(self, layout: Layout) -> None:
        iterations = {r: s.iteration for r, s in layout.steps.items() if s.is_new_iteration}
        if not iterations:
            return
        self._steps += 1
        self._overlap.take_layout(layout)

        def note(kind: str, ranks: Ranks, batch: Hashable = None) -> None:
            first = _Condition(self._steps, iterations[ranks[0]])
            condition = self._conditions[kind].setdefault(ranks, first)
            condition.steps += 1
            if len(condition.batches) < 2:
                condition.batches.add(batch)

        def alike(key: Callable[[Iteration], Hashable]) -> list[Ranks]:
            """Ranks that share a model may be alike, and their data-parallel peers may not."""
            ranks = [rank for rank, iteration in iterations.items() if key(iteration)]
            parts = agreeing(ranks, lambda r: (layout.data_parallel[r], key(iterations[r])))
            return [p for p in parts if len(partition(p, layout.model_parallel.__getitem__)) > 1]

        # Noise or augmentation may make other inputs of one batch.
        loaded = alike(lambda each: tuple(each.loaded))
        augmented = [r for r in loaded if iterations[r[0]].inputs != iterations[r[-1]].inputs]
        for ranks in sorted({*alike(_batch_of), *augmented}):
            note("same-batches", ranks, tuple(iterations[ranks[0]].inputs))
        for ranks in alike(lambda each: each.dropout_state):
            note("same-dropout", ranks)
        for ranks in agreeing(iterations, lambda rank: iterations[rank].tensor_parallel or rank):
            differ = len({iterations[rank].inputs[0] for rank in ranks}) > 1
            if differ and len(partition(ranks, layout.data_parallel.__getitem__)) == len(ranks):
                note("different-batches", ranks)

    def take_epoch(self, rank: int, epoch: Epoch) -> None:
        self._epochs[epoch.site].append((rank, epoch))

    def take_share(self, rank: int, share: Share) -> None:
        self._overlap.take(rank, share)

    def findings(self) -> Iterator[Finding]:
        if found := self._lasting("same-batches", _is_no_chance):
            yield _same_batches(*found)
        elif overlap := self._overlap.finding():
            yield overlap
        if found := self._lasting("same-dropout"):
            yield _same_dropout(*found)
        if found := self._lasting("different-batches"):
            yield _different_batches(*found)
        for site, epochs in sorted(self._epochs.items()):
            repeats = [(rank, epoch) for rank, epoch in epochs if epoch.repeats]
            if 2 * len(repeats) >= len(epochs) or any(e.orders >= _NO_CHANCE for _, e in repeats):
                first = min((epoch for _, epoch in repeats), key=lambda epoch: epoch.number)
                yield _same_order(site, sorted({rank for rank, _ in repeats}), first)

    def _lasting(
        self, kind: str, holds: Callable[[_Condition], bool] = bool
    ) -> tuple[list[Ranks], _Condition] | None:
        """Returns all the sets of ranks for which it lasts, and the first set's condition."""
        lasting = {
            ranks: condition
            for ranks, condition in sorted(self._conditions[kind].items())
            if 2 * condition.steps > self._steps - condition.first_step and holds(condition)
        }
        return (list(lasting), next(iter(lasting.values()))) if lasting else None


def _batch_of(iteration: Iteration) -> Hashable:
    """Equal inputs may have different targets. The losses show that, unless they are random."""
    losses = () if iteration.draws_random else tuple(iteration.losses)
    return (tuple(iteration.inputs), losses) if iteration.inputs else None


def _is_no_chance(condition: _Condition) -> bool:
    """One input that never changes is a constant or a benchmark's, and no batch."""
    return len(condition.batches) > 1 and (condition.first_step == 1 or condition.steps > 2)


def _report(
    kind: str, sets: list[Ranks], condition: _Condition, text: str, roles: list[str], hint: str
) -> Finding:
    rows = site_rows(condition.iteration.sites, *roles)
    rows += [("likewise", name_ranks(ranks)) for ranks in sets[1:4]]
    title = f"{text.format(name_ranks(sets[0]))}, from step {condition.first_step} on"
    return Finding(kind, sorted(set().union(*sets)), title, rows, hint)


def _same_batches(sets: list[Ranks], condition: _Condition) -> Finding:
    text = "same batches: {} are data-parallel, but train on the same batches"
    hint = (
        "split the data by the data-parallel rank: use a DistributedSampler, let an "
        "IterableDataset skip the other ranks' samples, or seed random batches by rank"
    )
    return _report("same-batches", sets, condition, text, ["batch", "seed", "forward"], hint)


def _same_dropout(sets: list[Ranks], condition: _Condition) -> Finding:
    text = "same dropout: {} are data-parallel, but draw the same dropout masks"
    hint = (
        "call torch.manual_seed(seed + data_parallel_rank) after the line that seeds last, once "
        "the model is made; from a checkpoint, restore each rank's own random state"
    )
    return _report("same-dropout", sets, condition, text, ["seed", "forward"], hint)


def _different_batches(sets: list[Ranks], condition: _Condition) -> Finding:
    text = "different batches: {} are tensor-parallel, but get different batches"
    hint = (
        "split the data, and seed it, by the data-parallel rank and not by the global one, or "
        "broadcast each batch within the tensor-parallel group"
    )
    roles = ["batch", "seed", "forward", "sum"]
    return _report("different-batches", sets, condition, text, roles, hint)


def _same_order(site: Site, ranks: list[int], epoch: Epoch) -> Finding:
    title = (
        f"same order: on {name_ranks(ranks)}, epoch {epoch.number} repeats the order of epoch "
        f"{epoch.number - 1}, although its sampler shuffles"
    )
    hint = (
        "call sampler.set_epoch(epoch) before each epoch's loop"
        if epoch.has_set_epoch
        else "seed the sampler's generator once, or with a seed that depends on the epoch"
    )
    rows = [("batch", line_of(site)), ("sampler", epoch.sampler)]
    return Finding("same-order", ranks, title, rows, hint)
