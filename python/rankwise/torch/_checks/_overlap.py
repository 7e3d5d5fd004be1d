"""Finds data-parallel ranks whose shares of an epoch overlap, and so leave samples out."""

import itertools
from collections import defaultdict

from rankwise.torch._util._site import Site
from rankwise.torch._util._text import line_of, name_ranks

from ._findings import Finding
from ._layout import Layout
from ._records import Share


class Overlap:
    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._shares = defaultdict[Site, dict[int, frozenset[int]]](dict)

    def take_layout(self, layout: Layout) -> None:
        self._layout = self._layout or layout

    def take(self, rank: int, share: Share) -> None:
        self._shares[share.site].setdefault(rank, share.samples)

    def finding(self) -> Finding | None:
        if (layout := self._layout) is None:
            return None
        for site, shares in sorted(self._shares.items()):
            for pair in itertools.combinations(sorted(shares.keys() & layout.steps.keys()), 2):
                labels = layout.data_parallel, layout.model_parallel
                if [each[pair[0]] == each[pair[1]] for each in labels] != [True, False]:
                    continue
                first, second = (shares[rank] for rank in pair)
                common, size = len(first & second), min(len(first), len(second))
                # A sampler pads the shares with a few repeats, and ranks may each read everything.
                if max(1, size / 20) < common < size:
                    return _finding(site, pair, common, size)
        return None


def _finding(site: Site, ranks: tuple[int, int], common: int, size: int) -> Finding:
    title = (
        f"same batches: {name_ranks(ranks)} are data-parallel, but share {common} of their {size} "
        "samples in the first epoch"
    )
    hint = (
        "shuffle with one seed on all ranks before each takes its share, so that no sample is "
        "read twice while another is left out"
    )
    return Finding("same-batches", ranks, title, [("batch", line_of(site))], hint)
