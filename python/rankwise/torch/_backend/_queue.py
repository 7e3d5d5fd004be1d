"""A group's collectives in flight, and the memory that they use.

The library runs a group's collectives in order. But Python copies a staged tensor when its call
starts and ends, so a call that shares memory with a staged one must not start until that has ended.
The simulator takes any two calls in flight on the same memory for a race, so there every call that
shares memory must wait.
"""

import bisect
from collections import OrderedDict

from torch import Tensor

from ._call import Call

_Range = tuple[int, int]  # The first address, and the one past the last.
_Category = tuple[bool, bool, int]  # Whether staged, whether written, and the bits of the length.


class Queue:
    def __init__(self, orders_all: bool) -> None:
        self._orders_all = orders_all  # Whether calls that are not staged conflict too.
        self._calls: OrderedDict[Call, list[tuple[_Category, _Range]]] = OrderedDict()
        self._unindexed: dict[Call, None] = {}  # Their ranges wait until a conflict is possible.
        self._staged = 0
        # Sorted lists. The ranges of one list have similar lengths, which keeps a search short.
        self._ranges: dict[_Category, list[_Range]] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def oldest(self) -> Call:
        return next(iter(self._calls))

    def add(self, call: Call) -> None:
        self._calls[call], self._unindexed[call] = [], None
        self._staged += call.buffers.staged

    def remove(self, call: Call) -> None:
        self._unindexed.pop(call, None)
        self._staged -= call.buffers.staged
        for category, extent in self._calls.pop(call):
            ranges = self._ranges[category]
            del ranges[bisect.bisect_right(ranges, extent) - 1]
            if not ranges:
                del self._ranges[category]

    def conflicts_with(self, call: Call) -> bool:
        """Whether it shares memory with an earlier call, and must wait for that to end."""
        if not (self._orders_all or self._staged or call.buffers.staged):
            return False
        for earlier in self._unindexed:
            self._calls[earlier] = entries = _entries(earlier)
            for category, extent in entries:
                bisect.insort(self._ranges.setdefault(category, []), extent)
        self._unindexed.clear()
        return any(
            _overlaps(ranges, extent, 1 << bits)
            for (staged, written, _), extent in _entries(call)
            for (other_staged, other_written, bits), ranges in self._ranges.items()
            if (self._orders_all or staged or other_staged) and (written or other_written)
        )


def _entries(call: Call) -> list[tuple[_Category, _Range]]:
    entries, staged = [], call.buffers.staged
    for tensor, written in call.buffers.accesses:
        begin, end = extent_of(tensor)
        if end > begin:
            entries.append(((staged, written, (end - begin).bit_length()), (begin, end)))
    return entries


def extent_of(tensor: Tensor) -> _Range:
    """Returns the address of its first element, and that of the end of its last."""
    begin = tensor.data_ptr()
    if tensor.is_contiguous():  # Every empty tensor is.
        return begin, begin + tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return begin, begin + (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def _overlaps(ranges: list[_Range], extent: _Range, longest: int) -> bool:
    begin, end = extent
    first, last = bisect.bisect(ranges, (begin - longest,)), bisect.bisect(ranges, (end,))
    return any(ranges[index][1] > begin for index in reversed(range(first, last)))
