"""Collects what leads up to a step, and tells the calls on gradients from those on activations."""

import enum
from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rankwise._core import Kind
from rankwise.torch._checks._records import Iteration, Ranks
from rankwise.torch._sim._rank._caller import Caller
from rankwise.torch._util._private import private
from rankwise.torch._util._site import Site, call_site

from . import _batches, _parameters, _tensors

_SUMS = (Kind.ALLREDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER)
_ALWAYS_ACTIVATIONS = (Kind.SEND, Kind.RECV, Kind.ALLTOALL)
_MOST_SCALARS = 4  # A flat tensor of up to this size holds losses or counts, and no activations.


class Phase(enum.Enum):
    BEFORE_PASSES = enum.auto()
    PASSES = enum.auto()  # From a forward pass to the end of its backward pass.
    AFTER_PASSES = enum.auto()


class _FirstSum(NamedTuple):
    """The first call on activations was a sum over the batch, as tensor parallelism makes."""

    ranks: Ranks
    site: Site
    nodes: range  # The sequence numbers of the graph's nodes before it.


class Passes:
    """What is known of an iteration besides its record."""

    def __init__(self) -> None:
        self.record = Iteration()
        self.phase = Phase.BEFORE_PASSES
        self.batches: list[_batches.Batch] = []
        self.reduced = WeakKeyDictionary[object, set[tuple[int, int, Ranks]]]()  # By storage.
        self.early_exchanges: set[tuple[Ranks, Kind]] = set()
        self.first_input: tuple[int, bool, int] | None = None  # Rows, has floats, sequence number.
        self.first_sum: _FirstSum | None = None


current = Passes()
is_in_model = False  # Within the forward pass of a module.
backward_passes = 0
gradient_calls = Counter[Ranks]()
moved = 0  # The elements of the calls that may have carried weights.
last_sizes = set[int]()  # Of the reductions and broadcasts among those. `_steps` clears it.
# By storage, the gradients that a step by hand is about to use, with the ranks that reduced each.
gradients = WeakKeyDictionary[object, set[int]]()
_current_node = private("torch._C", "_current_autograd_node")
sequence_number = private("torch._C._autograd", "_get_sequence_nr")


def finish() -> Passes:
    global current
    ended, current = current, Passes()
    return ended


def reduced_over(passes: Passes, gradient: Tensor | None) -> Ranks | None:
    """Returns all ranks with which the gradient was reduced in place."""
    if gradient is None or gradient.is_sparse or (local := _tensors.local_part(gradient)) is None:
        return None
    calls = passes.reduced.get(local.untyped_storage(), ())
    groups = [ranks for begin, end, ranks in calls if begin <= local.data_ptr() < end]
    return tuple(sorted(set().union(*groups))) or None


def note_call(
    kind: Kind, ranks: Ranks, tensors: list[Tensor], caller: Caller, has_grad_mode: bool
) -> None:
    """Grad mode is off within an autograd function and a backward pass."""
    global moved
    record, elements = current.record, sum(tensor.numel() for tensor in tensors)
    in_backward = torch._C._current_graph_task_id() >= 0
    node = _current_node() if in_backward else None
    is_of_gradients = (
        caller is Caller.FSDP
        or (in_backward and (node is None or node.name().endswith("AccumulateGrad")))
        or current.phase is Phase.AFTER_PASSES
    )
    record.has_16_bits |= tensors[0].dtype in (torch.float16, torch.bfloat16)
    may_be_weights = tensors[0].is_floating_point() or kind is Kind.BROADCAST  # Or their pickle.
    may_be_weights &= not (in_backward and is_of_gradients) and caller is not Caller.DDP
    if backward_passes and may_be_weights and tensors[0].untyped_storage() not in gradients:
        moved += elements
        if kind in (Kind.ALLREDUCE, Kind.BROADCAST) and tensors[0].is_floating_point():
            last_sizes.add(elements)
    if kind is Kind.BROADCAST:
        _parameters.note_broadcast(tensors[0], ranks)
    elif kind in _SUMS:
        record.sums.add(ranks)
    has_data = tensors[0].is_floating_point() and (elements > _MOST_SCALARS or tensors[0].dim() > 1)
    if kind in _SUMS and is_of_gradients:
        _note_gradient_sum(ranks, tensors[0], elements)
    elif kind in _ALWAYS_ACTIVATIONS:
        note_exchange(ranks, kind)
    elif is_of_gradients or caller is Caller.DDP:
        pass
    elif kind is Kind.ALLGATHER and has_grad_mode and caller is Caller.PROGRAM and not is_in_model:
        pass  # No gradient flows through it, so it serves a metric or a loss.
    elif current.phase is Phase.PASSES and (has_data or kind not in _SUMS):
        _note_first_sum(kind, ranks, tensors[0])
        note_exchange(ranks, kind)
    elif has_data and kind is not Kind.BROADCAST:
        current.early_exchanges.add((ranks, kind))


def _note_gradient_sum(ranks: Ranks, tensor: Tensor, elements: int) -> None:
    sums = current.record.gradient_sums
    sums[ranks] = sums.get(ranks, 0) + elements
    gradient_calls[ranks] += 1
    if torch._C._current_graph_task_id() < 0 and elements > 1:
        current.record.sites.setdefault("reduction", call_site())
    gradients.get(tensor.untyped_storage(), set()).update(ranks)
    extent = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, ranks
    current.reduced.setdefault(tensor.untyped_storage(), set()).add(extent)


def note_exchange(ranks: Ranks, kind: Kind) -> None:
    current.record.exchanges.setdefault(ranks, set()).add(kind)


def _note_first_sum(kind: Kind, ranks: Ranks, tensor: Tensor) -> None:
    if current.first_input and not current.record.exchanges and not current.record.losses:
        rows, _, begin = current.first_input
        if kind in (Kind.ALLREDUCE, Kind.REDUCE_SCATTER) and tensor.numel() % rows == 0:
            current.first_sum = _FirstSum(ranks, call_site(), range(begin, sequence_number()))
