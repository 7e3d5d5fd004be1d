"""What the simulator and the processes of a simulation say to each other.

They talk over Unix sockets. A connection's first message gives its purpose. Tensors do not travel
there, but through an arena: a sparse file in memory that a rank and the simulator both map.
"""

import enum
import json
import pickle
import select
import socket
from typing import Any, NamedTuple

from rankwise import BackendError, _core

VARIABLE = "RANKWISE_SIMULATION"  # It carries the settings to the processes that a script starts.

# The count of elements, the name of their dtype, and their offset in the arena.
Extent = tuple[int, str, int]


class Purpose(enum.StrEnum):
    RUN = enum.auto()  # The run that the user sees.
    COMPARE = enum.auto()
    BRANCH = enum.auto()


class Settings(NamedTuple):
    address: str  # The name of the simulator's socket, in the abstract namespace.
    virtual: bool  # Whether the ranks have virtual GPUs, with values or without.
    has_values: bool
    spawns: bool
    size: int
    play: list[int]  # If it is not empty, only these ranks run.
    ranks_per_node: int
    seed: int
    cluster: str  # As JSON.
    timeout_ns: int
    stuck_after_ns: int
    purpose: Purpose
    checks_steps: bool
    checks_files: bool
    times_steps: bool
    backups: str  # The folder for the old files, if the run's changes may have to be undone.

    @property
    def arena_bytes(self) -> int:
        """The simulator maps all arenas, within the 128 TiB of its address space."""
        return min(2**40, 2**45 >> (len(self.play) or self.size).bit_length())

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @staticmethod
    def from_json(text: str) -> "Settings":
        fields = json.loads(text)
        return Settings(**fields | {"purpose": Purpose(fields["purpose"])})


def connect(settings: Settings, *first_message: object) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{settings.address}")
    except OSError as error:
        connection.close()
        raise BackendError("the simulation that started this process has ended") from error
    send(connection, first_message)
    return connection


def send(connection: socket.socket, message: object) -> bool:
    return _core.send_message(connection.fileno(), pickle.dumps(message))


def receive(connection: socket.socket) -> Any:
    """Returns None if the other end has gone."""
    message = _core.receive_message(connection.fileno())
    return None if message is None else pickle.loads(message)


def has_closed(connection: socket.socket) -> bool:
    """For a connection on which nothing more is sent."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
