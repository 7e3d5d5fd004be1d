"""Transfers between a rank and itself, as in a ring of one. They never reach the library."""

from collections import deque

import torch

from rankwise import DeadlockError, MismatchError, _core
from rankwise._core import Kind

from ._call import Call


class SelfTransfers:
    """Pairs each group's sends with its receives, in order, and copies the data."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._unmatched: dict[_core.Group, deque[Call]] = {}  # Only sends, or only receives.

    def post(self, call: Call) -> None:
        calls = self._unmatched.setdefault(call.group, deque())
        if not calls or calls[0].kind is call.kind:
            calls.append(call)
            return
        other = calls.popleft()
        if not calls:
            del self._unmatched[call.group]
        try:
            self._copy(*((call, other) if call.kind is Kind.SEND else (other, call)))
        finally:
            call.ended = other.ended = True

    def require_none(self) -> None:
        """The rank is about to end."""
        for calls in self._unmatched.values():
            self.give_up(calls[0])

    def give_up(self, call: Call) -> None:
        """The rank waits for an unmatched call, whose partner only the rank itself could make."""
        calls = self._unmatched[call.group]
        calls.remove(call)
        if not calls:
            del self._unmatched[call.group]
        call.ended = True
        call.error = DeadlockError(
            f"deadlock: rank {self._rank} waits for itself\n"
            f"  rank {self._rank}  {call.describe()}\n"
            "hint: start both ends of a rank's transfer to itself before you wait for either",
            [self._rank],
        )
        raise call.error

    def _copy(self, send: Call, recv: Call) -> None:
        source, target = send.source, recv.source
        assert source is not None and target is not None
        if send.buffers.dtype != recv.buffers.dtype or source.numel() != target.numel():
            send.error = recv.error = MismatchError(
                f"the two ends of rank {self._rank}'s transfer to itself disagree\n"
                f"  {send.describe()}\n  {recv.describe()}",
                [self._rank],
            )
            raise send.error
        send.buffers.prepare()
        with torch.inference_mode():
            target.data.view(-1).copy_(source.data.view(-1).clone())  # The two may overlap.
        recv.buffers.finish()
