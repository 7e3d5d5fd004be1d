"""An os.environ for each simulated rank, and for the threads that it starts."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ._site import frames
from ._turns import Slot, this_rank

_PROCESS: dict[bytes, bytes] = vars(os.environ)["_data"]


def variables_of(rank: int, size: int, ranks_per_node: int) -> dict[bytes, bytes]:
    """This process's, with those that torchrun sets."""
    node, local = divmod(rank, ranks_per_node)
    added = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": min(ranks_per_node, size - node * ranks_per_node),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-size // ranks_per_node),
        "ROLE_NAME": "default",
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "rankwise",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return _PROCESS | {name.encode(): str(value).encode() for name, value in added.items()}


def _variables() -> dict[bytes, bytes]:
    rank = this_rank()
    return _PROCESS if rank is None else rank.variables


def slot() -> Slot:
    """Keeps C's environment, which children inherit, in step with the rank that has the turn."""
    live = _PROCESS

    def load(_: None) -> None:
        nonlocal live
        previous, live = live, _variables()
        for name in previous.keys() - live.keys():
            os.unsetenv(name)
        for name, value in live.items() - previous.items():
            os.putenv(name, value)

    return Slot(lambda: None, load)


@contextlib.contextmanager
def by_rank(on_read: Callable[[str, FrameType], None]) -> Iterator[None]:
    """`on_read` hears of the code that asks for the rank."""
    plain: Any = type(os.environ)

    class Environ(plain):  # type: ignore[misc]
        _data = property(lambda self: _variables())

        def __getitem__(self, name: Any) -> Any:
            if name in ("RANK", "LOCAL_RANK") and this_rank():
                callers = frames(sys._getframe(1))
                reader = next(
                    (f for f in callers if f.f_code.co_name not in ("get", "getenv")), None
                )
                if reader is not None:
                    on_read(name, reader)
            return super().__getitem__(name)

    os.environ.__class__ = os.environb.__class__ = Environ
    try:
        yield
    finally:
        os.environ.__class__ = os.environb.__class__ = plain
