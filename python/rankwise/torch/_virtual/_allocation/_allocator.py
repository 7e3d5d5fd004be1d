"""Works out what PyTorch's caching allocator would allocate and reserve on one GPU.

That allocator takes segments from the driver, and cuts them into spans for the tensors. A freed
span merges with its free neighbours, and stays in the pool of its stream. Whole segments go back
to the driver only when memory runs out, or when the program empties the cache.
"""

import bisect
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwise.torch._util._site import Site

MIB = 2**20
LARGEST_SMALL = MIB  # Each stream has one pool for sizes up to this, and one for those above.
_ROUNDING = 512
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_OWN_SEGMENT = 10 * MIB  # From this size on, a new segment is only as large as its tensor.


def round_up(size: int, step: int = _ROUNDING) -> int:
    return -(-size // step) * step


@dataclass(slots=True)
class Stat:
    """A number of bytes and its peak, as in `torch.cuda.memory_stats()`."""

    current: int = 0
    peak: int = 0  # Since the program last reset it.
    earlier_peak: int = 0

    def add(self, size: int) -> None:
        self.current += size
        if self.current > self.peak:
            self.peak = self.current

    def reset_peak(self) -> None:
        self.earlier_peak, self.peak = self.peak_of_run(), self.current

    def peak_of_run(self) -> int:
        return max(self.earlier_peak, self.peak)


@dataclass(slots=True, eq=False)
class Span:
    pool: "_Pool"
    address: int
    size: int
    before: "Span | None" = None  # Its neighbours in the segment.
    after: "Span | None" = None
    is_free: bool = False  # Whether a new tensor can get it.
    site: Site = ("", 0)  # The line that made its tensor.


@dataclass(slots=True, eq=False)
class _Pool:
    is_small: bool
    free: list[tuple[int, int, Span]] = field(default_factory=list)  # By size, and then address.
    # The freed spans that other streams may still use, with the events that follow those uses.
    waiting: list[tuple[Span, list[int]]] = field(default_factory=list)
    last: Span | None = None  # The end of its expandable segment.


class Allocator:
    def __init__(
        self, limit: int, is_expandable: bool, have_fired: Callable[[list[int]], list[bool]]
    ) -> None:
        """With `is_expandable`, each pool has one segment, which grows and shrinks by pages."""
        self.limit = limit
        self.allocated, self.reserved = Stat(), Stat()
        self.retries = self.failures = 0
        self.spans: set[Span] = set()  # Those that tensors hold.
        self._is_expandable = is_expandable
        self._have_fired = have_fired
        self._pools: dict[tuple[int, bool], _Pool] = {}
        self._freed = deque[tuple[Span, list[int]]]()
        self._segments = 0
        self._lock = threading.RLock()

    def allocate(self, size: int, stream: int) -> Span | None:
        """Returns None if the memory has run out."""
        size = round_up(size)
        with self._lock:
            self._take_in_freed()
            is_small = size <= LARGEST_SMALL
            if (pool := self._pools.get((stream, is_small))) is None:
                pool = self._pools[stream, is_small] = _Pool(is_small)
            if (span := self._best_fit(pool, size) or self._find_room(pool, size)) is None:
                self.failures += 1
                return None
            if span.size - size > (0 if is_small or self._is_expandable else LARGEST_SMALL):
                self._add_free(self._split(span, size))
            self.allocated.add(span.size)
            self.spans.add(span)
            return span

    def free(self, span: Span, events: list[int]) -> None:
        """The span is used again only after the events. A destructor calls this, at any time."""
        self.allocated.current -= span.size
        self.spans.discard(span)
        self._freed.append((span, events))

    def empty_cache(self) -> None:
        with self._lock:
            self._take_in_freed()
            for pool in self._pools.values():
                self._end_waits(pool, must_wait=True)
                for _, _, span in list(pool.free):
                    self._release(span)

    def _take_in_freed(self) -> None:
        while self._freed:
            span, events = self._freed.popleft()
            if events:
                span.pool.waiting.append((span, events))
            else:
                self._add_free(span)

    def _best_fit(self, pool: _Pool, size: int) -> Span | None:
        if (index := bisect.bisect_left(pool.free, (size,))) == len(pool.free):
            return None
        span = pool.free.pop(index)[2]
        span.is_free = False
        return span

    def _find_room(self, pool: _Pool, size: int) -> Span | None:
        self._end_waits(pool, must_wait=False)
        if span := self._best_fit(pool, size) or self._reserve(pool, size):
            return span
        self.retries += 1
        self.empty_cache()
        return self._best_fit(pool, size) or self._reserve(pool, size)

    def _end_waits(self, pool: _Pool, must_wait: bool) -> None:
        if not pool.waiting:
            return
        events = [event for _, own in pool.waiting for event in own]
        fired = dict(zip(events, self._have_fired(events), strict=True))
        waiting, pool.waiting = pool.waiting, []
        for span, own in waiting:
            if must_wait or all(fired[event] for event in own):
                self._add_free(span)
            else:
                pool.waiting.append((span, own))

    def _reserve(self, pool: _Pool, size: int) -> Span | None:
        last = pool.last
        if self._is_expandable:
            added = round_up(size - (last.size if last and last.is_free else 0), _page_of(pool))
        else:
            added = round_up(size, _SMALL_SEGMENT) if size >= _OWN_SEGMENT else _page_of(pool)
        if self.reserved.current + added > self.limit:
            return None
        self.reserved.add(added)
        self._segments += 1
        address = last.address + last.size if last else self._segments * _LARGE_SEGMENT << 20
        span = Span(pool, address, added, last)
        if self._is_expandable:
            pool.last = span
            if last:
                last.after = span
        self._add_free(span)
        return self._best_fit(pool, size)

    def _release(self, span: Span) -> None:
        """Gives the driver a free segment, or the whole pages of a span of an expandable one."""
        pool, end = span.pool, span.address + span.size
        if self._is_expandable:
            first, last = round_up(span.address, _page_of(pool)), end - end % _page_of(pool)
            if first >= last:
                return
        elif span.before or span.after:
            return
        else:
            first, last = span.address, end
        self._remove_free(span)
        rest = []
        if first > span.address:
            rest.append(span)
            span = self._split(span, first - span.address)
        if last < end:
            rest.append(self._split(span, last - first))
        if span.before:
            span.before.after = None
        if span.after:
            span.after.before = None
        if pool.last is span:
            pool.last = span.before
        self.reserved.current -= span.size
        for each in rest:
            self._add_free(each)

    def _split(self, span: Span, size: int) -> Span:
        """Cuts the span down to that size, and returns the rest."""
        rest = Span(span.pool, span.address + size, span.size - size, span, span.after)
        if span.after:
            span.after.before = rest
        span.after, span.size = rest, size
        if span.pool.last is span:
            span.pool.last = rest
        return rest

    def _add_free(self, span: Span) -> None:
        if span.before and span.before.is_free:
            self._remove_free(span := span.before)
            _join_next(span)
        if span.after and span.after.is_free:
            self._remove_free(span.after)
            _join_next(span)
        span.is_free = True
        bisect.insort(span.pool.free, (span.size, span.address, span))

    def _remove_free(self, span: Span) -> None:
        free = span.pool.free
        del free[bisect.bisect_left(free, (span.size, span.address))]
        span.is_free = False


def _page_of(pool: _Pool) -> int:
    return _SMALL_SEGMENT if pool.is_small else _LARGE_SEGMENT


def _join_next(span: Span) -> None:
    joined = span.after
    assert joined is not None
    span.size, span.after = span.size + joined.size, joined.after
    if span.after:
        span.after.before = span
    if span.pool.last is joined:
        span.pool.last = span
