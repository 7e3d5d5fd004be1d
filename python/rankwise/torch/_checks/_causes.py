"""Says why two replicas that were equal are so no longer, and what to do about it."""

import math
from typing import NamedTuple

from rankwise.torch._util._text import name_ranks

from ._layout import Layout
from ._records import Parameter, Ranks, Step, Summary, Update
from ._replicas import Evidence

_ROUNDING = 64  # Sums in another order differ by up to so many of the dtype's smallest steps.
_MOST_ROUNDING = 0.02  # The limit of that for 16 bits.


class Cause(NamedTuple):
    kind: str  # Parameters with the same kind of cause make one finding.
    text: str
    hint: str
    is_of_gradient: bool = False  # Local SGD has such a cause on purpose.
    is_before_step: bool = False
    is_uncertain: bool = False  # Another parameter's cause may say more.


def first_values(evidence: Evidence) -> Cause:
    if evidence.by == "DDP":
        text = "it was changed on some ranks after DDP had broadcast it, or was added after that"
        hint = "load or initialise the weights before DDP wraps the model, or on all ranks alike"
    else:
        text = "the ranks started with different values"
        hint = (
            "make the model from one seed, or broadcast its weights; if the ranks hold shards or "
            "experts, do not reduce their gradients over this group"
        )
    return Cause("start", text, hint, is_before_step=True)


def written() -> Cause:
    text = "it was changed outside the optimizer, and not on all ranks alike"
    hint = "make that change, such as loading a checkpoint, on all ranks with the same values"
    return Cause("written", text, hint, is_before_step=True)


def skipped(ranks: Ranks) -> Cause:
    hint = (
        "let all ranks take or skip a step together: all_reduce the condition, such as an "
        "overflow or a loss that is not finite, before you test it"
    )
    return Cause("skipped", f"{name_ranks(ranks)} skipped the step", hint)


def of_step(
    parameter: Parameter,
    one: int,
    another: int,
    updates: dict[int, Update],
    layout: Layout,
    gradients_differed: bool,
) -> Cause | None:
    """The two ranks had the same values before the step. Returns None for mere rounding.

    If their gradients differed in the step before, as in a warm-up, their states differ by that.
    """
    first, second = updates[one], updates[another]
    if late := _having_skipped(one, another, layout.steps):
        return skipped(late)
    for name, value in first.options.items():
        if (other := second.options.get(name)) != value:
            return _options(name, f"{value} on rank {one} and {other} on rank {another}")
    if first.state != second.state and (
        first.gradient == second.gradient or not gradients_differed
    ):
        hint = "load the optimizer's state on all ranks, and reset or replace it on all together"
        return Cause("state", f"the optimizer's state differs on ranks {one} and {another}", hint)
    idle = tuple(rank for rank, update in updates.items() if update.before == update.after)
    if (one in idle) != (another in idle):
        gradient = updates[one if one in idle else another].gradient
        if gradient is not None and gradient.norm != 0:
            return skipped(idle)
        if layout.data_parallel[one] == layout.data_parallel[another]:
            hint = (
                "give it the reduced gradient on every rank, even where the rank did not use it, "
                "and clear or freeze it on all ranks together"
            )
            return Cause("unused", f"it has no gradient on {name_ranks(idle)}", hint, True)
    if first.gradient is None or second.gradient is None:
        return _unreduced(parameter, one, another, updates, layout)
    if first.gradient == second.gradient:
        text = "the optimizer made different updates from the same gradient"
        return Cause("update", text, "give the optimizer the same state and random numbers")
    if (factor := _factor(first.gradient, second.gradient)) is not None:
        if abs(factor - 1) <= _tolerance(first.gradient):
            return None
        if len(set(first.gradient.sample) - {0}) > 1 and _may_be_scaled(
            parameter, first, one, another, layout
        ):
            return _scaled(factor, one, another)
    cause = _unreduced(parameter, one, another, updates, layout)
    return cause._replace(is_uncertain=math.prod(parameter.shape) == 1 and bool(first.reduced_over))


def _having_skipped(one: int, another: int, steps: dict[int, Step]) -> Ranks:
    """Returns the ranks that skipped a step. They make their next one after more calls."""
    for group, count in steps[one].gradient_calls.items():
        if one in group and another in group and count != steps[another].gradient_calls.get(group):
            counts = {r: steps[r].gradient_calls.get(group, 0) for r in group if r in steps}
            return tuple(rank for rank in counts if counts[rank] > min(counts.values()))
    return ()


def _options(name: str, values: str) -> Cause:
    if name == "lr":
        hint = "step the scheduler on all ranks, and give it a metric that is reduced over them"
        return Cause("options", f"the learning rates differ: {values}", hint)
    hint = "give the optimizer the same options on all ranks"
    return Cause("options", f"the optimizer's {name} differs: {values}", hint)


def _tolerance(gradient: Summary) -> float:
    return min(_ROUNDING * gradient.epsilon, _MOST_ROUNDING)


def _factor(first: Summary, second: Summary) -> float | None:
    """Returns the factor by which the second is a multiple of the first, if it is one."""
    if not (0 < first.norm < math.inf and 0 < second.norm < math.inf):
        return None
    factor = second.norm / first.norm
    error = math.dist([value * factor for value in first.sample], second.sample)
    return factor if error <= _tolerance(first) * math.hypot(*second.sample) else None


def _may_be_scaled(
    parameter: Parameter, update: Update, one: int, another: int, layout: Layout
) -> bool:
    """Unreduced gradients may be multiples too, as are those of a bias before a single output."""
    if another in (update.reduced_over or ()):
        return True
    if layout.data_parallel[one] == layout.data_parallel[another]:
        return bool(parameter.declaration) or "reduction" in layout.steps[one].iteration.sites
    return layout.model_parallel[one] == layout.model_parallel[another]


def _scaled(factor: float, one: int, another: int) -> Cause:
    text = (
        f"the clipping factor or another scale differs: the gradient on rank {another} is "
        f"{factor:.6g} times that on rank {one}"
    )
    hint = (
        "clip after the reduction, by a norm that is reduced over all shards, and divide by a "
        "loss scale or a count that all ranks share"
    )
    return Cause("scaled", text, hint)


def _unreduced(
    parameter: Parameter, one: int, another: int, updates: dict[int, Update], layout: Layout
) -> Cause:
    update, iteration = updates[one], layout.steps[one].iteration
    never = "its gradient was never reduced"
    by_ddp = parameter.declaration is not None and parameter.declaration.by == "DDP"
    if by_ddp and iteration.skips_ddp == "bypass":
        text = f"{never}, because the forward pass calls the module within DDP"
        return Cause("never", text, "call the DDP wrapper itself, and not its .module", True)
    if by_ddp and iteration.skips_ddp == "no_sync":
        text = f"{never}, because the last forward pass before the step ran under no_sync()"
        hint = "run the last micro-batch of each step, forward and backward, outside no_sync()"
        return Cause("never", text, hint, True)

    agrees = [rank for rank, other in updates.items() if other.after == update.after]
    groups = [update.reduced_over] if update.reduced_over else list(iteration.gradient_sums)
    if not any(another in group for group in groups):
        for group in groups:
            if update.reduced_over or set(agrees) >= set(group):
                text = (
                    f"its gradient was reduced over another group: rank {one} reduces it with "
                    f"{name_ranks(group)}, which leaves out rank {another}"
                )
                hint = "reduce the gradient over a group with all the ranks that hold a replica"
                return Cause("group", text, hint, True)
    elif update.reduced_over:
        text = "its gradient was changed after it had been reduced, or reached only some ranks"
        hint = "use all_reduce, and make it the last change to the gradient that differs by rank"
        return Cause("changed", text, hint, True)
    elif by_ddp:
        text = f"{never}, or was changed after DDP had reduced it"
        hint = (
            "wrap the model once it has all its trainable parameters, let a communication hook "
            "return the reduced bucket, and change gradients only in the same way on all ranks"
        )
        return Cause("changed", text, hint, True)
    hint = "all_reduce the gradient in place before the step, or let DDP's model hold the parameter"
    if layout.model_parallel[one] == layout.model_parallel[another]:
        never += ", and the ranks computed different ones"
        hint = (
            "if they work on different tokens, as in sequence parallelism, all_reduce the gradient "
            "before the step; otherwise give them the same batches, dropout masks and first weights"
        )
    return Cause("never", never, hint, True)
