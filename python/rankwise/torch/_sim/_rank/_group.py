"""A group of simulated ranks. It shows its calls to the observers."""

# mypy: disable-error-code="override"

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from rankwise import UsageError
from rankwise._core import Kind
from rankwise.torch._backend._buffers import Buffers
from rankwise.torch._backend._call import Call
from rankwise.torch._backend._group import Group
from rankwise.torch._backend._work import Work
from rankwise.torch._observe import note_call

if TYPE_CHECKING:
    from ._endpoint import SimulatedRank


class SimulatedGroup(Group):
    @functools.cached_property
    def _sorted_members(self) -> tuple[int, ...]:
        return tuple(sorted(self._members))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        played = cast("SimulatedRank", self.endpoint).settings.play
        if played and not set(self._members) <= set(played):
            raise UsageError(
                "a receive without `src` needs all members of its group to be played",
                [self.endpoint.rank],
            )
        return super().recv_anysource(tensors, tag)

    def _submit(
        self,
        kind: Kind,
        opts: Any,
        buffers: Buffers,
        source: Tensor | None = None,
        target: Tensor | None = None,
        peer: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Sequence[Call]:
        ranks = self._sorted_members
        if kind in (Kind.SEND, Kind.RECV) and 0 <= peer < len(ranks):
            ranks = (self.endpoint.rank, self._members[peer])[:: 1 if kind is Kind.SEND else -1]
        if ranks[0] != ranks[-1]:  # Otherwise the rank is alone, or sends to itself.
            note_call(kind, ranks, [tensor for tensor, _ in buffers.accesses])
        return super()._submit(kind, opts, buffers, source, target, peer, *args, **kwargs)
