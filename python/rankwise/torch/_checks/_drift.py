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
from rankwise.torch._util._text import list_names, name_ranks

from . import _causes, _replicas
from ._causes import Cause
from ._findings import Finding, site_rows
from ._layout import Layout, partition
from ._records import End, Parameter, Ranks, Step, Update, Values
from ._replicas import Evidence, Start

_CLOSER = 0.995  # Weight decay by hand does not shrink the distances between replicas so much.


class _Divergence(NamedTuple):
    age: int  # The number of steps that the parameter had made then.
    parts: list[Ranks]  # The ranks of each part agree with each other.
    evidence: Evidence
    cause: Cause
    step: Step  # Of one of the ranks.

    @property
    def ranks(self) -> Ranks:
        return tuple(sorted(rank for part in self.parts for rank in part))


class _History:
    """The steps of one parameter of the program, on all ranks that have it."""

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
        self._histories = defaultdict[object, _History](_History)
        self._by_number: dict[tuple[int, int], _History] = {}
        self._place_counts = Counter[object]()  # By rank and place in the program.
        self._ends: dict[int, End] = {}

    def take(self, layout: Layout) -> None:
        touched: dict[_History, None] = {}
        for rank, step in layout.steps.items():
            for number, parameter in step.parameters.items():
                self._add_parameter(rank, number, parameter)
            for number, update in step.updates.items():
                if history := self._by_number.get((rank, number)):
                    history.queues[rank].append((step, update))
                    history.first_step = history.first_step or (step, update)
                    touched[history] = None
        for history in touched:
            while all(history.queues.values()):
                heads = {rank: queue.popleft() for rank, queue in history.queues.items()}
                steps = {rank: step for rank, (step, _) in heads.items()}
                aligned = all(layout.steps.get(rank) is step for rank, step in steps.items())
                if not history.is_averaged:
                    _advance(history, heads, layout if aligned else Layout(steps))

    def take_end(self, rank: int, end: End) -> None:
        self._ends[rank] = end

    def findings(self) -> Iterator[Finding]:
        """Parameters that come apart in one way make one finding."""
        start = Start([(history.parameter, history.first) for history in self._histories.values()])
        found = [
            (divergence, history.parameter)
            for history in self._histories.values()
            if not history.is_averaged
            and not self._config.ignores("drift", as_utf8(history.parameter.name))
            for divergence in (history.divergences or self._missing_steps(history))
            if divergence.evidence.holds(start)
            and not (history.is_temporary and divergence.evidence.by == _replicas.BY_START)
            and not self._is_intended(history, divergence)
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

    def _add_parameter(self, rank: int, number: int, parameter: Parameter) -> None:
        place = parameter.declaration.identity if parameter.declaration else parameter[:2]
        self._place_counts[rank, place] += 1
        history = self._histories[place, self._place_counts[rank, place]]
        if self._place_counts[rank, place] > 1:
            history.is_temporary = self._histories[place, 1].is_temporary = True
        if not history.steps:  # A rank that begins to train it later has no step to compare.
            history.parameters[rank], history.numbers[rank] = parameter, number
            history.queues[rank] = deque()
            self._by_number[rank, number] = history

    def _missing_steps(self, history: _History) -> list[_Divergence]:
        """Finds ranks that made a backward pass, and ended without the step that others made."""
        ahead = {rank: queue[0] for rank, queue in history.queues.items() if queue}
        for ranks, evidence in history.replicas.items():
            made = {rank: ahead[rank] for rank in ranks if rank in ahead}
            if history.first_step and evidence.by == "DDP" and set(ranks) - history.queues.keys():
                made = dict.fromkeys(history.queues, history.first_step)
            if not made:
                continue
            step, update = made[min(made)]
            skipped = tuple(
                rank
                for rank in ranks
                if rank not in made
                and (end := self._ends.get(rank))
                and end.backward_passes >= step.backward_passes
                and end.moved - step.moved < math.prod(history.parameter.shape)
            )
            if skipped and update.before != update.after:
                parts = sorted([tuple(sorted(made)), skipped])
                return [_Divergence(history.steps, parts, evidence, _causes.skipped(skipped), step)]
        return []

    def _is_intended(self, history: _History, divergence: _Divergence) -> bool:
        """Whether the program averages after its last step, or has PyTorch's means to."""
        ends = {rank: self._ends[rank] for rank in divergence.ranks if rank in self._ends}
        cause = divergence.cause
        if any(end.averages and cause.is_of_gradient for end in ends.values()):
            return True
        if any(end.joins and cause.kind in ("written", "skipped") for end in ends.values()):
            return True
        last = {rank: history.last[rank] for rank in ends if rank in history.last}
        values = {rank: ends[rank].values.get(history.numbers[rank]) for rank in last}
        if all(values.values()):
            moved = {rank: end.moved for rank, end in ends.items()}
            return _have_come_closer(history.parameter, last, values, moved)
        # The model is gone, so only the size of a call shows what it carried.
        size = math.prod(history.parameter.shape)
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


def _advance(history: _History, heads: dict[int, tuple[Step, Update]], layout: Layout) -> None:
    history.steps += 1
    last, history.last = history.last, heads
    updates = {rank: update for rank, (_, update) in heads.items()}
    parameter = history.parameter
    if not last:
        history.first = {rank: update.before for rank, update in updates.items()}
        history.replicas = _replicas.declared(parameter, updates)
    elif history.divergences and any(updates[r].before != last[r][1].after for r in last):
        values = {rank: update.before for rank, update in updates.items()}
        moved = {rank: step.moved for rank, (step, _) in heads.items()}
        history.is_averaged = _have_come_closer(parameter, last, values, moved)
    # A program may move its weights apart for one step and then put them back, as SAM does.
    for undone in [each for each in history.divergences if each.age == history.steps - 1]:
        ranks = undone.ranks
        if len({updates[rank].before for rank in ranks if rank in updates}) == 1:
            history.divergences.remove(undone)
            if parameter.declaration:
                history.replicas[ranks] = undone.evidence
    if not history.divergences:
        for ranks, evidence in _replicas.by_behaviour(updates, layout, history.steps):
            if not _is_covered(ranks, history):
                history.replicas[ranks] = evidence

    suspects = list(history.replicas.items())
    if not (parameter.declaration or history.divergences):
        # A warm-up may keep them equal at first.
        weak = _replicas.by_first_values(parameter, history.first, updates, layout)
        suspects += (each for each in weak if not _is_covered(each[0], history))
    for ranks, evidence in suspects:
        present = [rank for rank in ranks if rank in updates]
        before = partition(present, lambda rank: updates[rank].before)
        after = partition(present, lambda rank: updates[rank].after)
        if len(after) < 2:
            continue
        history.replicas.pop(ranks, None)
        if len(before) > 1:
            cause: Cause | None = _causes.written() if last else _causes.first_values(evidence)
        else:
            pair = after[0][0], after[1][0]
            earlier = {last[rank][1].gradient for rank in pair if last}
            cause = _causes.of_step(parameter, *pair, updates, layout, len(earlier) > 1)
        if cause is not None:
            parts, step = (before if len(before) > 1 else after), layout.steps[present[0]]
            history.divergences.append(_Divergence(history.steps, parts, evidence, cause, step))


def _is_covered(ranks: Ranks, history: _History) -> bool:
    return any(set(ranks) <= set(known) for known in history.replicas)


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
