"""Hands out the addresses of a rank's arena."""

from collections import defaultdict

from rankwise import BackendError

_SMALLEST = 512


def capacity_for(size: int) -> int:
    """Sizes are rounded up to powers of two. Only the pages that a call touches take memory."""
    return 1 << (max(size, _SMALLEST) - 1).bit_length()


class Addresses:
    def __init__(self, size: int, start: int = 0) -> None:
        self._size, self._limit = size, start + size
        self._end = start + _SMALLEST  # An empty tensor has the address 0.
        self._free = defaultdict[int, list[int]](list)

    def take(self, capacity: int) -> int:
        try:
            return self._free[capacity].pop()
        except IndexError:
            pass
        address = self._end
        self._end = address + capacity
        if address + capacity > self._limit:
            self._end = address
            raise BackendError(f"a simulated rank's tensors need over {self._size >> 30} GiB")
        return address

    def give_back(self, address: int, capacity: int) -> None:
        self._free[capacity].append(address)
