"""Lets `breakpoint()` work on any rank. The ranks share one terminal, and take turns at it."""

import io
import os
import pdb
import sys
from typing import Any

from .._protocol import connect
from ._member import Member


class _Debugger(pdb.Pdb):
    def __init__(self, member: Member) -> None:
        # With a buffer, the first rank to read a pipe would take the lines of all.
        unbuffered = None if sys.stdin.isatty() else _Lines()
        super().__init__(stdin=unbuffered, stdout=unbuffered and sys.stdout)  # type: ignore[arg-type]
        self._member = member

    def interaction(self, *arguments: Any) -> None:
        """The terminal is given up between two prompts, as a step may need another rank."""
        with connect(self._member.settings, "terminal") as terminal:
            terminal.recv(1)
            if rank := self._member.rank:
                self.message(f"[rank {rank.rank}]")
            super().interaction(*arguments)


class _Lines:
    def readline(self) -> str:
        with io.FileIO(sys.stdin.fileno(), closefd=False) as file:
            return os.fsdecode(file.readline())


def install(member: Member) -> None:
    def hook(*args: Any, **kwargs: Any) -> None:
        _Debugger(member).set_trace(sys._getframe(1))

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook
