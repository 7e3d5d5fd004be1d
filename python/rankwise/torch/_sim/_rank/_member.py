"""This process's part in a simulation."""

import contextlib
import fcntl
import os
import signal
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from rankwise import BackendError
from rankwise.torch import _observe

from .._protocol import Settings, connect, has_closed
from ._addresses import Addresses
from ._endpoint import SimulatedRank
from ._remote import RemoteRank

current: "Member | None" = None


class Member:
    """A forked rank joins its world at once, and a process that a script starts joins later."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.addresses = Addresses(settings.arena_bytes)
        self.commands = deque[Any]()  # The virtual GPU's, until the next request takes them.
        self.records = deque[object]()  # The observers', likewise.
        self.remote_class = RemoteRank
        self.on_join: Callable[[SimulatedRank], None] = lambda _: None
        # It is also told whether the rank has failed.
        self.on_leave: Callable[[SimulatedRank, bool], None] = lambda *_: None
        self.may_join = settings.spawns  # It is false in a rank's own children.
        self.has_made_group = False
        self.default_group_is_ours = False  # simulate() made it, so the program may make another.
        self._rank: SimulatedRank | None = None
        self._kill_socket: socket.socket | None = None
        os.register_at_fork(after_in_child=self._leave_to_parent)

    @property
    def rank(self) -> SimulatedRank | None:
        return None if self._rank is None or self._rank.has_left else self._rank

    def join(self, rank: int, size: int) -> SimulatedRank:
        remote = self.remote_class(self, rank, size)
        self._rank = SimulatedRank(remote, self.settings, rank, size, self.on_leave)
        self.on_join(self._rank)
        _observe.begin_world()
        return self._rank

    def end_with_simulator(self) -> None:
        """Has the kernel kill this process when the simulator ends, in whatever way.

        Nothing ever arrives on the socket, so its only signal is for the close of its other end.
        """
        self._kill_socket = connection = connect(self.settings, "kill-on-close")
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        if has_closed(connection):
            os._exit(1)

    def flush(self) -> None:
        """Outside a world, nothing checks the GPU's commands."""
        if rank := self.rank:
            rank.remote.request("flush")
        else:
            self.commands.clear()

    def _leave_to_parent(self) -> None:
        """A forked child, such as a DataLoader's worker, knows its rank, but makes no calls."""
        self.records.clear()
        if self._rank is not None:
            self.may_join = False
            self._rank.remote.disconnect("a process that a rank has forked cannot make its calls")
        if self._kill_socket is not None:
            self._kill_socket.close()
        self._rank = self._kill_socket = None
        with contextlib.suppress(BackendError):
            self.end_with_simulator()
