"""One call of PyTorch's, from the moment that the program makes it until its results are there."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rankwise import Error, _core
from rankwise._core import Kind
from rankwise.torch._util._site import Site

from ._buffers import Buffers

ANY_SOURCE = -(2**31)  # The peer of a receive without `src`, until a send has arrived.


@dataclass(eq=False, slots=True)
class Call:
    group: _core.Group
    kind: Kind
    buffers: Buffers
    source: Tensor | None
    target: Tensor | None
    peer: int
    rows: Sequence[int]
    recv_rows: Sequence[int]
    site: Site
    timeout_ns: int
    is_transfer: bool
    blocking: bool
    number: int = 0  # Counts the rank's calls that do not block.
    handle: _core.Handle | None = None  # Set once the library has the call.
    follows_earlier: bool = False  # It may start only when its group's earlier calls have ended.
    ended: bool = False
    error: Error | None = None  # Why a call that started late was refused.

    def describe(self) -> str:
        tensor = "" if self.source is None else f"{self.buffers.dtype}[{self.source.numel()}]"
        return f"{self.kind.name.lower()} {tensor} at {self.site[0]}:{self.site[1]}"
