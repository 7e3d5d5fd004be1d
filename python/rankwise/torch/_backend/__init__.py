"""The backend "rankwise", as torch.distributed sees it. This module registers it and makes groups.

A `_group` turns each of PyTorch's calls into a `_call` of the library's, with `_buffers` for its
tensors, and returns a `_work`. The rank's `_endpoint` keeps the calls on the host until they have
ended, and `_gpu/` those on NCCL. `_tcp` is the endpoint of a real process.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from rankwise import UsageError

from . import _join, _tcp, _timeouts
from ._endpoint import Endpoint
from ._group import Group

if TYPE_CHECKING:
    from rankwise.torch._sim._rank._endpoint import SimulatedRank

NAME = "rankwise"

# The simulator sets this within its processes.
simulated_endpoint: "Callable[[], SimulatedRank | None]" = lambda: None  # noqa: E731


def register() -> None:
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def endpoint_of(default_group: dist.ProcessGroup | None) -> Endpoint:
    if rank := simulated_endpoint():
        return rank
    if not isinstance(default_group, Group):
        raise UsageError('this needs a default group from init_process_group("rankwise")')
    return default_group.endpoint


def _create(options: Any, backend_options: object) -> Group:
    rank, size, name = options.group_rank, options.group_size, options.group_id
    # Only the caller's own object tells PyTorch's default from an equal timeout of the program's.
    timeout_ns = _timeouts.given(sys._getframe(1).f_locals.get("timeout", options.timeout))
    if members := list(options.global_ranks_in_group):
        endpoint = endpoint_of(dist.group.WORLD)
        description = getattr(options, "group_desc", "undefined")
        label = f"new_group {name}" if description == "undefined" else description
        group = endpoint.group_class(endpoint, options.store, members, name, label, timeout_ns)
    else:
        _join.watch()
        if simulated := simulated_endpoint():
            endpoint = simulated
            simulated.set_default_timeout(timeout_ns)
        else:
            endpoint = _tcp.join(options.store, rank, size, timeout_ns)
        endpoint.generation += 1
        group = endpoint.group_class(endpoint, options.store, list(range(size)), name, None, None)
    group.wait_for_members()  # As on Gloo, a group is made once all its members have come.
    return group
