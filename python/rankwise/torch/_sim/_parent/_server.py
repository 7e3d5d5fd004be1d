"""The simulator's side of the sockets. It admits processes to worlds, and collects outcomes."""

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from rankwise import BackendError, Error, UsageError, _core

from .._outcome import Outcome
from .._protocol import has_closed, receive, send
from ._world import RecordTaker, World

# Returns why a rank's process has gone without a word, or None if that was an orderly exit.
ExplainExit = Callable[[int], str | None]


class Server:
    def __init__(
        self,
        config: _core.Config,
        explain_exit: ExplainExit,
        take_records: Callable[[int], RecordTaker],
    ) -> None:
        """`take_records` makes what takes the records of a world of that size."""
        self.address = f"rankwise-{secrets.token_hex(16)}"
        self.worlds: list[World] = []
        self.outcomes: dict[int, Outcome] = {}  # By the number of the forked process.
        self.failure = Future[None]()  # It completes when a forked process has failed.
        self.terminal = threading.Lock()  # It is held for the process that is in a debugger.
        self._config = config
        self._explain_exit = explain_exit
        self._take_records = take_records
        self._lock = threading.Lock()
        self._kill_sockets: list[socket.socket] = []  # Closing one kills the process at its end.
        self._threads: list[threading.Thread] = []
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"\0{self.address}")
        self.listener.listen(socket.SOMAXCONN)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Kills the processes that are left, and waits until their worlds have ended."""
        self.listener.shutdown(socket.SHUT_RDWR)
        if self._acceptor.is_alive():
            self._acceptor.join()
        self.listener.close()
        for connection in self._kill_sockets:
            connection.close()
        for world in self.worlds:
            self._start(world.give_up_on_absent)
        for thread in self._threads:
            thread.join()

    def start(self) -> None:
        """Call it after the forks, so that no process inherits another's connections."""
        self._acceptor.start()

    def add_world(self, size: int) -> World:
        self._config.world_size = size
        self.worlds.append(World(self._config, self._take_records(size)))
        return self.worlds[-1]

    def note_failure(self) -> None:
        with self._lock:
            if not self.failure.done():
                self.failure.set_result(None)

    def _start(self, function: Callable[..., None], *arguments: object) -> None:
        self._threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self) -> None:
        while True:
            try:
                connection = self.listener.accept()[0]
            except OSError:
                return
            # Any user can reach the socket, and a message is a pickle.
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            trusted = struct.unpack("iII", credentials)[1] == os.geteuid()
            match receive(connection) if trusted else None:
                case ("kill-on-close",):
                    self._add_kill_socket(connection)
                case ("join", rank, size, spawned):
                    self._admit(connection, rank, size, spawned)
                case ("terminal",):
                    self._start(self._lend_terminal, connection)
                case ("outcome", number, outcome):
                    self.outcomes[number] = outcome
                    if outcome.error is not None:
                        self.note_failure()
                    connection.close()
                case _:
                    connection.close()

    def _add_kill_socket(self, connection: socket.socket) -> None:
        """Also closes those of ended processes, as a DataLoader may start new ones every epoch."""
        for ended in list(filter(has_closed, self._kill_sockets)):
            self._kill_sockets.remove(ended)
            ended.close()
        self._kill_sockets.append(connection)

    def _admit(self, connection: socket.socket, rank: int, size: int, spawned: bool) -> None:
        """Adds the process to the latest world, or to a new one if that has all its ranks."""
        arenas = socket.recv_fds(connection, 1, 1)[1]
        try:
            if not arenas:
                raise BackendError("the simulator can open no more files")
            world = self.worlds[-1] if self.worlds else None
            if world is None or world.is_complete.is_set():
                world = self.add_world(size)
                self._start(world.watch_start)
            if size != world.size:
                raise UsageError(
                    f"processes disagree about the world's size: {world.size} or {size}"
                )
            served = world.admit(rank, arenas[0])
        except Error as error:
            send(connection, error)
            connection.close()
            return
        finally:
            for arena in arenas:
                os.close(arena)
        send(connection, "admitted")
        explain = (lambda _: "its process has ended") if spawned else self._explain_exit
        self._start(served.serve, connection, lambda: explain(rank))

    def _lend_terminal(self, connection: socket.socket) -> None:
        with connection, self.terminal, contextlib.suppress(OSError):
            connection.sendall(b"1")
            connection.recv(1)
