"""Compares the first steps of two runs on different numbers of ranks."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise import _core
from rankwise.torch._util._site import as_utf8
from rankwise.torch._util._text import line_of, list_names

from ._findings import Finding, site_rows
from ._first_steps import FirstSteps, StepValues, whole_values
from ._records import Sums

STEPS = 3
# The error that rounding explains in the first step, as a share of a tensor's norm.
_TOLERANCE, _TOLERANCE_OF_16_BITS = 5e-4, 4e-2


class NotComparable(Exception):
    """The runs differ in a way that is no mistake."""


class _Difference(NamedTuple):
    name: str
    error: float  # As a share of the norm in the other run.
    factor: float | None


class Comparison:
    def __init__(self, config: _core.Config, run: FirstSteps, other: FirstSteps) -> None:
        self._runs = run, other
        self._title = f"on {run} and on {other}"
        for each in self._runs:
            if not each.updates:
                raise NotComparable(f"the run on {each} makes no step")
        self._names = [name for name in run.updates if name in other.updates]
        self._names = [n for n in self._names if not config.ignores("compare", as_utf8(n))]
        self._left_out = [name for name in run.updates if name not in other.updates]
        iterations = [s.iteration for each in self._runs for steps in each.steps for s in steps]
        has_16_bits = any(iteration.has_16_bits for iteration in iterations)
        self._tolerance = _TOLERANCE_OF_16_BITS if has_16_bits else _TOLERANCE
        self._epsilon = 2**-8 if has_16_bits else 2**-23
        self._is_random = any(iteration.draws_random for iteration in iterations)

    def result(self) -> Finding | str:
        """Returns a finding, or else a sentence that says that the runs agree."""
        steps = 0
        reliable = defaultdict[str, Tensor](lambda: torch.tensor(True, device="cpu"))
        while steps < STEPS and (values := self._values_at(steps)):
            if not steps:
                self._require_same_start(values)
            steps += 1
            tolerance = self._tolerance * steps
            # A gradient that should be zero holds only rounding errors.
            largest = max(_rms(theirs.gradient) for _, theirs in values.values())
            differences = [
                _differ(name, ours.gradient, theirs.gradient, tolerance, tolerance * largest / 50)
                for name, (ours, theirs) in values.items()
            ]
            if found := [each for each in differences if each]:
                return self._finding("gradient", steps, found)
            for name, (ours, theirs) in values.items():
                # Adam gives even such errors an update of full size.
                error = (ours.gradient - theirs.gradient).abs()
                reliable[name] = mask = reliable[name] & (error <= tolerance * ours.gradient.abs())
                changes = [(each.after - each.before)[mask] for each in (ours, theirs)]
                floor = 2 * self._epsilon * _rms(theirs.before)
                if difference := _differ(name, changes[0], changes[1], 4 * tolerance, floor):
                    found.append(difference)
            if found:
                return self._finding("update", steps, found)
        if not steps:
            raise NotComparable("no parameter has the same name and shape in both")
        but = f", apart from {list_names(self._left_out, 3)}, which could not be matched"
        return (
            f"the gradients and weights {self._title} agree in the first "
            f"{f'{steps} steps' if steps > 1 else 'step'}{but if self._left_out else ''}"
        )

    def _values_at(self, index: int) -> dict[str, tuple[StepValues, StepValues]]:
        values = {}
        for name in self._names:
            if all(run.count(name) > index for run in self._runs):
                shapes = [run.at(name, index)[0][1].before.shape for run in self._runs]
                shape = max(shapes, key=math.prod)
                ours, theirs = (whole_values(run, name, index, shape) for run in self._runs)
                if ours and theirs:
                    values[name] = ours, theirs
                elif name not in self._left_out:
                    self._left_out.append(name)
        return values

    def _require_same_start(self, values: dict[str, tuple[StepValues, StepValues]]) -> None:
        for name, (ours, theirs) in values.items():
            if _differ(name, ours.before, theirs.before, 8 * self._epsilon, 0):
                raise NotComparable(
                    f'the first weights differ, beginning with "{name}"\n'
                    "hint: make the whole model from one seed, before it is split"
                )

    def _require_same_batch(self, name: str, index: int) -> None:
        batches = [
            {
                key: sums
                for step in run.steps_with(name, index)
                for key, sums in step.iteration.input_sums.items()
            }
            for run in self._runs
        ]  # Ranks that share a model have the same micro-batches, which so count once.
        columns = (zip(*batch.values(), strict=False) for batch in batches)
        for place, pair in enumerate(zip(*columns, strict=False)):
            # Apart from the first, a tensor may be the same in each micro-batch, as a mask is.
            if place and any(len(set(parts)) < len(parts) for parts in pair):
                continue
            ours, theirs = (Sums(*map(sum, zip(*parts, strict=True))) for parts in pair)
            if how := _describe_batches(ours, theirs, *self._runs):
                break
        else:
            return
        raise NotComparable(
            f"the global batch of step {index + 1} differs: {how}\n"
            "hint: draw the global batch from one seed, and give each rank its share of it, so "
            "that a rank's batch size is the global one divided by the world's size"
        )

    def _finding(self, what: str, number: int, found: list[_Difference]) -> Finding:
        run, other = self._runs
        name, error, factor = found[0]
        if what == "gradient":
            self._require_same_batch(name, number - 1)
            if self._is_random and factor is None:
                raise NotComparable(
                    "the forward pass draws random numbers, which depend on how the batch is "
                    "split\nhint: turn dropout off for the comparison"
                )
        (step, update), (other_step, other_update) = (
            each.at(name, number - 1)[0] for each in self._runs
        )
        how = f"differs by {100 * error:.3g}% from that on {other}"
        if error == math.inf:
            how = f"is finite either here or on {other}, but not on both"
        elif factor is not None:
            times = _describe_factor(factor, len(run.steps), len(other.steps))
            how = f"is {times} (compared with {other})"
        sites = step.iteration.sites | {"step": step.site}
        rows = [
            ("scaling", f"{line_of(site)} multiplies by {value:.6g}, and on {other} by {there:.6g}")
            for site, value in step.iteration.scalings.items()
            if (there := other_step.iteration.scalings.get(site, 1)) != value
        ][:4]
        rows += site_rows(sites, "backward", "reduction", "clipping", "step")
        if found[1:]:
            rows.append(("likewise", list_names([each.name for each in found[1:]])))
        title = (
            f'results depend on the number of ranks: in step {number} on {run}, the {what} of "'
            f'{name}" {how}'
        )
        cause, hint = _explain(what, factor, update.options, other_update.options)
        if "clipping" in sites and what == "gradient":
            hint = f"clip after the reduction, and by the norm of all shards; {hint}"
        return Finding(
            "compare",
            range(len(run.steps)),
            title,
            rows,
            hint,
            cause,
            [each.name for each in found],
        )


def _describe_batches(ours: Sums, theirs: Sums, run: FirstSteps, other: FirstSteps) -> str:
    """Returns nothing if they are the same."""
    if ours.elements != theirs.elements:
        return f"an input has {ours.elements} elements on {run}, and {theirs.elements} on {other}"
    error = 1e-6 * math.sqrt(ours.elements * ours.squares)
    is_same = math.isclose(ours.squares, theirs.squares, rel_tol=1e-6)
    return "" if is_same and abs(ours.total - theirs.total) <= error else "it has other samples"


def _explain(
    what: str, factor: float | None, options: dict[str, str], others: dict[str, str]
) -> tuple[str, str]:
    if what == "update":
        for name, value in options.items():
            if others.get(name) != value:
                cause = f"the optimizer's {name} is {value} here, and {others.get(name)} there"
                return cause, "keep the options and the schedule independent of the number of ranks"
        return "", "an optimizer that uses a whole tensor, such as its norm, must see all shards"
    if factor is not None:
        return "", (
            "take the mean over the ranks exactly once: DDP and FSDP average gradients, while "
            "all_reduce sums them"
        )
    return "", (
        "divide a summed loss by the count of samples or tokens on all ranks, reduce every "
        "replica's gradient, and let gradients flow back through each collective of the forward "
        "pass; a batch norm needs SyncBatchNorm, and the targets must not depend on the size"
    )


def _describe_factor(factor: float, size: int, other_size: int) -> str:
    times, way = (factor, "large") if abs(factor) >= 1 else (1 / factor, "small")
    ratio = max(size, other_size) / min(size, other_size)
    name = "the world's size" if min(size, other_size) == 1 else "the ratio of the worlds' sizes"
    for value, text in ((ratio, name), (ratio**2, f"the square of {name}")):
        if math.isclose(times, value, rel_tol=0.02):
            return f"{value:.4g} times too {way}: {text}"
    return f"{times:.4g} times too {way}"


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt().nan_to_num(0, 0)) if tensor.numel() else 0.0


def _differ(
    name: str, ours: Tensor, theirs: Tensor, tolerance: float, floor: float
) -> _Difference | None:
    finite = ours.isfinite()
    if bool(finite.all()) != bool(theirs.isfinite().all()):
        return _Difference(name, math.inf, None)
    finite &= theirs.isfinite()
    ours, theirs = ours[finite], theirs[finite]
    error, size = _rms(ours - theirs), _rms(theirs)
    if error <= tolerance * size + floor:
        return None
    factor = float(ours @ theirs / (theirs @ theirs)) if size and _rms(ours) else 0.0
    is_multiple = factor and _rms(ours - factor * theirs) <= tolerance * _rms(ours)
    return _Difference(name, error / (size or error), factor if is_multiple else None)
