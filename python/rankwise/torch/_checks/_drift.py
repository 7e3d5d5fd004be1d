"""Follows each parameter on all ranks that have it, and finds replicas that stop being equal.

`_replicas` says which ranks hold replicas, and `_causes` why they came apart. Replicas that a
call later brings together are those of local SGD, or of a sharded optimizer, and no finding.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rankwise import _core
from rankwise.torch._util._site import as_utf8

from . import _causes, _replicas
from ._causes import Cause
from ._findings import Finding, list_names, name_ranks, site_rows
from ._layout import Layout, partition
from ._records import End, Parameter, Ranks, Step, Update, Values
from ._replicas import Evidence, Start

_CLOSER = 0.995  # Weight decay by hand does not shrink the distances between replicas so much.


class _Divergence(NamedTuple):
    age: int  # The number of steps that its family had made then.
    parts: list[Ranks]  # The ranks of each part agree with each other.
    evidence: Evidence
    cause: Cause
    step: Step  # Of one of the ranks.

    @property
    def ranks(self) -> Ranks:
        return tuple(sorted(rank for part in self.parts for rank in part))


class _Family:
    """The parameters that stand in the same place of the program on each rank."""

    def __init__(self) -> None:
        self.parameters: dict[int, Parameter] = {}
        self.numbers: dict[int, int] = {}  # Each rank's own number for it.
        self.queues: dict[int, deque[tuple[Step, Update]]] = {}
        self.steps = 0
        self.first: dict[int, Values] = {}  # Its values before the first step.
        self.first_step: tuple[Step, Update] | None = None  # Of one of the ranks.
        self.last: dict[int, tuple[Step, Update]] = {}
        self.is_temporary = False  # The program makes it anew, as in an inner loop.
        self.replicas: dict[Ranks, Evidence] = {}  # They are still equal.
        self.divergences: list[_Divergence] = []
        self.is_averaged = False

    @property
    def parameter(self) -> Parameter:
        return self.parameters[min(self.parameters)]


class Drift:
    def __init__(self, config: _core.Config) -> None:
        self._config = config
        self._families = defaultdict[object, _Family](_Family)
        self._by_number: dict[tuple[int, int], _Family] = {}
        self._namesakes = Counter[object]()
        self._ends: dict[int, End] = {}

    def take(self, layout: Layout) -> None:
        touched: dict[_Family, None] = {}
        for rank, step in layout.steps.items():
            for number, parameter in step.parameters.items():
                self._enrol(rank, number, parameter)
            for number, update in step.updates.items():
                if family := self._by_number.get((rank, number)):
                    family.queues[rank].append((step, update))
                    family.first_step = family.first_step or (step, update)
                    touched[family] = None
        for family in touched:
            while all(family.queues.values()):
                heads = {rank: queue.popleft() for rank, queue in family.queues.items()}
                steps = {rank: step for rank, (step, _) in heads.items()}
                aligned = all(layout.steps.get(rank) is step for rank, step in steps.items())
                if not family.is_averaged:
                    _advance(family, heads, layout if aligned else Layout(steps))

    def take_end(self, rank: int, end: End) -> None:
        self._ends[rank] = end

    def findings(self) -> Iterator[Finding]:
        """Parameters that come apart in one way make one finding."""
        start = Start([(family.parameter, family.first) for family in self._families.values()])
        found = [
            (divergence, family.parameter)
            for family in self._families.values()
            if not family.is_averaged
            and not self._config.ignores("drift", as_utf8(family.parameter.name))
            for divergence in (family.divergences or self._missing_steps(family))
            if divergence.evidence.holds(start)
            and not (family.is_temporary and divergence.evidence.by == _replicas.BY_START)
            and not self._is_intended(family, divergence)
        ]
        found.sort(key=lambda each: (each[0].step.number, each[0].cause.is_uncertain))
        groups: dict[str, tuple[_Divergence, dict[str, None]]] = {}
        for divergence, parameter in found:
            cause = divergence.cause
            # Other replicas may come apart only because the first ones have.
            is_effect = cause.is_uncertain or (
                cause.is_of_gradient and not parameter.declaration and divergence.age > 1
            )
            key = next(iter(groups), cause.kind) if is_effect else cause.kind
            groups.setdefault(key, (divergence, {}))[1][parameter.name] = None
        for divergence, names in groups.values():
            yield _finding(divergence, list(names))

    def _enrol(self, rank: int, number: int, parameter: Parameter) -> None:
        place = parameter.declaration.identity if parameter.declaration else parameter[:2]
        self._namesakes[rank, place] += 1
        family = self._families[place, self._namesakes[rank, place]]
        if self._namesakes[rank, place] > 1:
            family.is_temporary = self._families[place, 1].is_temporary = True
        if not family.steps:  # A rank that begins to train it later has no step to compare.
            family.parameters[rank], family.numbers[rank] = parameter, number
            family.queues[rank] = deque()
            self._by_number[rank, number] = family

    def _missing_steps(self, family: _Family) -> list[_Divergence]:
        """Finds ranks that made a backward pass, and ended without the step that others made."""
        ahead = {rank: queue[0] for rank, queue in family.queues.items() if queue}
        for ranks, evidence in family.replicas.items():
            made = {rank: ahead[rank] for rank in ranks if rank in ahead}
            if family.first_step and evidence.by == "DDP" and set(ranks) - family.queues.keys():
                made = dict.fromkeys(family.queues, family.first_step)
            if not made:
                continue
            step, update = made[min(made)]
            skipped = tuple(
                rank
                for rank in ranks
                if rank not in made
                and (end := self._ends.get(rank))
                and end.backward_passes >= step.backward_passes
                and end.moved - step.moved < math.prod(family.parameter.shape)
            )
            if skipped and update.before != update.after:
                parts = sorted([tuple(sorted(made)), skipped])
                return [_Divergence(family.steps, parts, evidence, _causes.skipped(skipped), step)]
        return []

    def _is_intended(self, family: _Family, divergence: _Divergence) -> bool:
        """Whether the program averages after its last step, or has PyTorch's means to."""
        ends = {rank: self._ends[rank] for rank in divergence.ranks if rank in self._ends}
        cause = divergence.cause
        if any(end.averages and cause.is_of_gradient for end in ends.values()):
            return True
        if any(end.joins and cause.kind in ("written", "skipped") for end in ends.values()):
            return True
        last = {rank: family.last[rank] for rank in ends if rank in family.last}
        values = {rank: ends[rank].values.get(family.numbers[rank]) for rank in last}
        if all(values.values()):
            moved = {rank: end.moved for rank, end in ends.items()}
            return _have_come_closer(family.parameter, last, values, moved)
        # The model is gone, so only the size of a call shows what it carried.
        size = math.prod(family.parameter.shape)
        return any({size, step.elements} & ends[r].last_sizes for r, (step, _) in last.items())


def _have_come_closer(
    parameter: Parameter,
    last: dict[int, tuple[Step, Update]],
    values: Mapping[int, Any],
    moved: dict[int, int],
) -> bool:
    """Whether calls have averaged the replicas since their last step, in full or in part."""
    elements = max((moved[rank] - step.moved for rank, (step, _) in last.items()), default=0)
    if elements * len(last) < math.prod(parameter.shape):
        return False
    old, new = [update.after for _, update in last.values()], [values[rank] for rank in last]
    return len(set(new)) < len(set(old)) or _spread(new) < _CLOSER * _spread(old)


def _spread(replicas: list[Values]) -> float:
    columns = zip(*(values.sample for values in replicas), strict=False)
    return math.hypot(*(math.dist(each, [sum(each) / len(each)] * len(each)) for each in columns))


def _advance(family: _Family, heads: dict[int, tuple[Step, Update]], layout: Layout) -> None:
    family.steps += 1
    last, family.last = family.last, heads
    updates = {rank: update for rank, (_, update) in heads.items()}
    parameter = family.parameter
    if not last:
        family.first = {rank: update.before for rank, update in updates.items()}
        family.replicas = _replicas.declared(parameter, updates)
    elif family.divergences and any(updates[r].before != last[r][1].after for r in last):
        values = {rank: update.before for rank, update in updates.items()}
        moved = {rank: step.moved for rank, (step, _) in heads.items()}
        family.is_averaged = _have_come_closer(parameter, last, values, moved)
    # A program may move its weights apart for one step and then put them back, as SAM does.
    for undone in [each for each in family.divergences if each.age == family.steps - 1]:
        ranks = undone.ranks
        if len({updates[rank].before for rank in ranks if rank in updates}) == 1:
            family.divergences.remove(undone)
            if parameter.declaration:
                family.replicas[ranks] = undone.evidence
    if not family.divergences:
        for ranks, evidence in _replicas.by_behaviour(updates, layout, family.steps):
            if not _is_covered(ranks, family):
                family.replicas[ranks] = evidence

    suspects = list(family.replicas.items())
    if not (parameter.declaration or family.divergences):  # A warm-up may keep them equal at first.
        weak = _replicas.by_first_values(parameter, family.first, updates, layout)
        suspects += (each for each in weak if not _is_covered(each[0], family))
    for ranks, evidence in suspects:
        present = [rank for rank in ranks if rank in updates]
        before = partition(present, lambda rank: updates[rank].before)
        after = partition(present, lambda rank: updates[rank].after)
        if len(after) < 2:
            continue
        family.replicas.pop(ranks, None)
        if len(before) > 1:
            cause: Cause | None = _causes.written() if last else _causes.first_values(evidence)
        else:
            pair = after[0][0], after[1][0]
            earlier = {last[rank][1].gradient for rank in pair if last}
            cause = _causes.of_step(parameter, *pair, updates, layout, len(earlier) > 1)
        if cause is not None:
            parts, step = (before if len(before) > 1 else after), layout.steps[present[0]]
            family.divergences.append(_Divergence(family.steps, parts, evidence, cause, step))


def _is_covered(ranks: Ranks, family: _Family) -> bool:
    return any(set(ranks) <= set(known) for known in family.replicas)


def _finding(divergence: _Divergence, names: list[str]) -> Finding:
    parts, cause = divergence.parts, divergence.cause
    ranks = divergence.ranks
    when = "before" if cause.is_before_step else "after"
    title = (
        f'replicas drift apart: "{names[0]}" differs between {name_ranks(ranks)} {when} step '
        f"{divergence.step.number}"
    )
    sites = divergence.step.iteration.sites | {"step": divergence.step.site}
    rows = [("replicas", divergence.evidence.text)]
    if len(parts) < len(ranks):
        rows += [("equal on", name_ranks(part)) for part in parts if len(part) > 1][:4]
    rows += site_rows(sites, "forward", "backward", "reduction", "clipping", "step")
    if names[1:]:
        rows.append(("likewise", list_names(names[1:])))
    return Finding("drift", ranks, title, rows, cause.hint, cause.text, names)
