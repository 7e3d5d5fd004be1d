"""Watches DataLoaders: the batches that they give, and the order of each epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from rankwise.torch._checks._records import Epoch, Share, Sums
from rankwise.torch._util._private import private, wrap
from rankwise.torch._util._site import Site, call_site

from . import _report, _tensors

_KEPT_INDICES, _KEPT_SAMPLES = 64, 100_000
_FEWEST_ORDERS = 50  # With fewer, epochs often repeat by chance.
_SHUFFLES = {"randperm", "shuffle", "permutation"}
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass(eq=False)
class _Pass:
    """One pass over a loader. It may outlive the loader, and so holds nothing of it."""

    sampler: type | None  # It is None unless one shuffles.
    shares: int
    history: dict[Site, "_Pass"]  # Its dataset's latest pass that trained a model.
    samples: list[int] | None  # They are kept only where ranks should have none in common.
    site: Site | None = None
    order: list[str] = field(default_factory=list)  # Its beginning.
    batches: int = 0
    model: int | None = None
    number: int = 1


class Batch(NamedTuple):
    fingerprint: int
    shapes: set[tuple[int, ...]]
    source: _Pass
    sums: list[Sums]  # For --compare.


latest: Batch | None = None  # The latest that no forward pass has taken.
_histories = WeakIdKeyDictionary()  # By dataset.
_shared: set[Site] = set()  # The loaders that have ended a pass for training.
_uncompared: dict[_Pass, _Pass] = {}  # Each with the pass before.


def install() -> None:
    iterator = private("torch.utils.data.dataloader", "_BaseDataLoaderIter")
    wrap(iterator, "_next_index", _next_index)
    wrap(iterator, "__next__", _next_batch)


def take() -> Batch | None:
    global latest
    batch, latest = latest, None
    return batch


def note_training(batch: Batch, model: int) -> None:
    """A step has used the batch. `model` tells the models of one program apart."""
    own = batch.source
    is_first, own.model = own.model is None, model if own.model is None else own.model
    if not is_first or own.sampler is None or own.site is None:
        return
    before, own.history[own.site] = own.history.get(own.site), own
    if before is not None and before.model == model:
        own.number = before.number + 1
        compare_epochs()
        _uncompared[own] = before


def compare_epochs() -> None:
    """Compares each new epoch, as far as it has come, with the one before."""
    for own, before in _uncompared.items():
        length = min(len(own.order), len(before.order))
        orders = math.perm(max(len(set(before.order)) * own.shares, length), min(length, 16))
        if (
            own.site
            and own.sampler
            and min(own.batches, before.batches) > 1
            and orders >= _FEWEST_ORDERS
        ):
            if before.order == sorted(before.order, key=lambda index: (len(index), index)):
                continue  # The sampler could shuffle, but does not.
            repeats = own.order[:length] == before.order[:length]
            name, has_set_epoch = own.sampler.__name__, hasattr(own.sampler, "set_epoch")
            _report.send(Epoch(own.site, name, has_set_epoch, own.number, repeats, orders))
    _uncompared.clear()


def _pass_of(iterator: Any) -> _Pass:
    own: _Pass | None
    indices, own = getattr(iterator, "_rankwise_pass", (None, None))
    if own is None or indices is not iterator._sampler_iter:
        samplers = list(_samplers(iterator._index_sampler))
        shuffling = next(filter(_shuffles, samplers), None)
        shares = [n for s in samplers if type(n := _attribute(s, "num_replicas")) is int]
        try:
            history = _histories.setdefault(iterator._dataset, {})
        except TypeError:  # A list has no weak reference.
            history = _histories.setdefault(type(iterator._dataset), {})
        # PyTorch's own random samplers know nothing of other ranks, and so make no shares.
        samples: list[int] | None = None if isinstance(shuffling, _SHUFFLING) else []
        own = _Pass(
            None if shuffling is None else type(shuffling), max([1, *shares]), history, samples
        )
        iterator._rankwise_pass = iterator._sampler_iter, own
    return own


def _shuffles(sampler: object) -> bool:
    if isinstance(option := _attribute(sampler, "shuffle"), bool):
        return option
    code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
    return isinstance(sampler, _SHUFFLING) or bool(code and _SHUFFLES & {*code.co_names})


def _attribute(sampler: object, name: str) -> object:
    return getattr(sampler, "__dict__", {}).get(name)


def _samplers(sampler: object) -> Iterator[object]:
    yield sampler
    for name in ("batch_sampler", "sampler"):
        if (inner := _attribute(sampler, name)) is not None and inner is not sampler:
            yield from _samplers(inner)


def _next_index(next_index: Any, iterator: Any) -> object:
    index = next_index(iterator)
    own = _pass_of(iterator)
    own.batches += 1
    if own.sampler is not None and len(own.order) < _KEPT_INDICES:
        indices = index if isinstance(index, list) else [index]
        own.order += map(repr, indices[:_KEPT_INDICES])
    return index


def _next_batch(next_batch: Any, iterator: Any) -> object:
    try:
        batch = next_batch(iterator)
    except StopIteration:
        _end_pass(_pass_of(iterator))
        raise
    _note_batch(batch, _pass_of(iterator))
    return batch


def _end_pass(own: _Pass) -> None:
    """Where a rank has a sample twice, the data repeats itself or is drawn with replacement."""
    samples, own.samples = own.samples, None
    if own.site and own.model is not None and own.site not in _shared:
        _shared.add(own.site)
        if samples and len(set(samples)) == len(samples):
            _report.send(Share(own.site, frozenset(samples)))


@_report.observer
def _note_batch(batch: object, source: _Pass) -> None:
    global latest
    source.site = source.site or call_site()
    with _tensors.unseen():
        tensors: list[Tensor] = _tensors.tensors_in(batch)
        shapes = {tuple(tensor.shape) for tensor in tensors if not tensor.is_nested}
        sums = list(map(_tensors.sums, tensors)) if _report.is_comparing() else []
        latest = Batch(hash(tuple(map(_tensors.fingerprint, tensors))), shapes, source, sums)
        if source.samples is not None and source.site not in _shared:
            source.samples += map(hash, zip(*map(_tensors.row_fingerprints, tensors), strict=False))
            if len(source.samples) > _KEPT_SAMPLES:
                source.samples = None
