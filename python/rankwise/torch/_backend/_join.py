"""Follows PyTorch's `Join`, within which ranks with uneven inputs go on making the same calls."""

import functools
from typing import Any

from torch.distributed.algorithms.join import Join

from rankwise.torch._util._private import wrap

from ._work import Work


@functools.cache
def watch() -> None:
    wrap(Join, "notify_join_context", _notify)
    Join.notify_join_context = staticmethod(Join.notify_join_context)  # type: ignore[method-assign]
    wrap(Join, "__exit__", _leave)


def _notify(notify: Any, joinable: Any) -> Any:
    """Keeps the work of a rank that has inputs alive, since DDP holds only its C++ object."""
    work = notify(joinable)
    if isinstance(work, Work) and (work.calls or work.batches):
        joinable.join_process_group.endpoint.join_work = work
    return work


def _leave(leave: Any, join: Any, *exception: object) -> Any:
    """Waits for that work, once the rank has run out of inputs."""
    if endpoint := getattr(join._process_group, "endpoint", None):
        kept, endpoint.join_work = endpoint.join_work, None
        if kept is not None and exception[0] is None:
            kept.wait()
    return leave(join, *exception)
