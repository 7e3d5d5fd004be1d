"""What is replaced in Python and in torch.distributed, within a process of a simulation."""

import functools
import importlib
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from rankwise import BackendError, UsageError
from rankwise.torch import _backend
from rankwise.torch._backend._group_base import CHECKPOINT_THREAD
from rankwise.torch._util._private import C10D, private, replace, wrap
from rankwise.torch._util._site import call_site, origin

from .._store import Store
from ._endpoint import SimulatedRank
from ._member import Member

_SYMMETRIC = "torch.distributed._symmetric_memory"


def patch_python(member: Member) -> None:
    asleep_since = (0, 0.0)  # The count of the rank's requests, and the seconds slept since then.

    def sleep(really_sleep: Callable[[float], None], seconds: float) -> None:
        """A package that sleeps mostly polls, as for a file's lock, and how often is chance."""
        nonlocal asleep_since
        really_sleep(seconds)
        rank = member.rank
        if rank is None or threading.current_thread() is not threading.main_thread():
            return
        requests, slept = asleep_since
        slept = seconds + (slept if requests == rank.remote.requests else 0)
        by_user = origin(sys._getframe(2).f_code.co_filename) == "user"
        if by_user or slept * 1e9 >= member.settings.stuck_after_ns:
            rank.sleep(seconds)
        asleep_since = rank.remote.requests, 0 if by_user else slept

    def submit(original: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        start = functools.partial(original, pool, *args, **kwargs)
        is_save = getattr(pool, "_thread_name_prefix", None) == CHECKPOINT_THREAD
        return member.rank.start_save(start) if is_save and member.rank else start()

    wrap(time, "sleep", sleep)
    wrap(ThreadPoolExecutor, "submit", submit)


def patch_distributed(member: Member) -> None:
    c10d = importlib.import_module(C10D)
    kept: list[Store] = []  # C++ holds a store without its Python half.

    def init_process_group(init: Any, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        if member.rank is None and not _join(member, given):
            init(*args, **kwargs)
            return
        if member.default_group_is_ours and dist.is_initialized():
            dist.destroy_process_group()
        member.default_group_is_ours, member.has_made_group = False, True
        init(**given | {"device_id": None})
        if member.settings.virtual and (device := given.get("device_id")) is not None:
            bound = torch.device("cuda", device) if isinstance(device, int) else device
            private(C10D, "_get_default_group")().bound_device_id = bound

    def rendezvous(
        real: Any, url: str, number: int = -1, size: int = -1, **options: object
    ) -> Iterator[tuple[dist.Store, int, int]]:
        if (rank := member.rank) is None:
            yield from real(url, number, size, **options)
            return
        kept.append(rank.store(("default", rank.generation)))
        yield kept[-1], rank.rank if number < 0 else number, rank.size if size < 0 else size

    def new_group(make: Any, /, *args: Any, **kwargs: Any) -> Any:
        rank = member.rank
        return _new_group(rank, make, *args, **kwargs) if rank else make(*args, **kwargs)

    def broadcast_objects(broadcast: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(broadcast).bind(*args, **kwargs).arguments
        root = given.get("src")
        if given.get("group_src") is not None:
            root = c10d.get_global_rank(given.get("group") or dist.group.WORLD, given["group_src"])
        if (root or 0) not in member.settings.play:
            file, line = call_site()
            raise UsageError(
                f"broadcast_object_list at {file}:{line} needs the objects of a rank that is not "
                f"played\nhint: add rank {root or 0} to the played ranks"
            )
        return broadcast(*args, **kwargs)

    if member.settings.play:
        wrap(c10d, "broadcast_object_list", broadcast_objects)
        replace(dist, "broadcast_object_list", c10d.broadcast_object_list)
    wrap(c10d, "init_process_group", init_process_group)
    replace(dist, "init_process_group", c10d.init_process_group)
    wrap(c10d, "rendezvous", rendezvous)
    wrap(c10d, "_new_process_group_helper", new_group)
    _backend.simulated_endpoint = lambda: member.rank
    if member.rank:
        request = member.rank.remote.request

        class TCPStore(Store):
            def __init__(self, host_name: str, port: object, *_: object, **__: object) -> None:
                super().__init__(request, port, member.settings.timeout_ns)
                self.host, self.port = host_name, port
                kept.append(self)

        replace(dist, "TCPStore", TCPStore)
    for name in ("empty", "rendezvous", "get_symm_mem_workspace"):
        refusal = _refusal(member, "PyTorch's symmetric memory, which the simulator does not have")
        wrap(importlib.import_module(_SYMMETRIC), name, refusal)


def _join(member: Member, given: dict[str, Any]) -> bool:
    """Returns False for a process of PyTorch's own, such as the one that saves checkpoints."""
    file, line = call_site()
    if not line:
        return False
    if not member.settings.spawns:
        raise UsageError(
            f"a process that the script has started calls init_process_group at {file}:{line}\n"
            "hint: for a script that starts its ranks itself, run python -m rankwise simulate "
            "--spawns"
        )
    query = parse_qs(urlparse(given.get("init_method") or "").query)

    def value_of(name: str) -> int:
        if given.get(name, -1) >= 0:
            return int(given[name])
        if (text := query.get(name, [os.environ.get(name.upper())])[0]) is None:
            raise ValueError(f"init_process_group needs `{name}`, or the variable {name.upper()}")
        return int(text)

    rank, size = value_of("rank"), value_of("world_size")
    if not 0 <= rank < size:
        raise UsageError(
            f"init_process_group at {file}:{line}: a world of {size} has no rank {rank}"
        )
    member.join(rank, size)
    return True


def _new_group(rank: SimulatedRank, make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Makes one of ours, which answers to the name of the backend that the program asked for."""
    bound = inspect.signature(make).bind(*args, **kwargs)
    given = bound.arguments
    place = given["group_rank"], given["group_size"]
    if not given["global_ranks_in_group"] and place not in ((rank.rank, rank.size), (-1, -1)):
        raise UsageError(
            f"rank {rank.rank} of {rank.size} called init_process_group as rank {place[0]} of "
            f"{place[1]}; a script for torchrun takes them from RANK and WORLD_SIZE",
            [rank.rank],
        )
    if place == (-1, -1):  # "mpi" leaves them to its launcher.
        given["group_rank"], given["group_size"] = rank.rank, rank.size
    asked, given["backend"] = given["backend"], dist.Backend(_backend.NAME)
    given["device_id"] = None
    group, store = make(*bound.args, **bound.kwargs)
    if store is not None:
        group.stand_in_for(asked)
        if asked != dist.Backend.UNDEFINED:
            private(C10D, "_world").pg_map[group] = asked, store
    return group, store


def patch_devices(member: Member) -> None:
    """Without virtual GPUs, the ranks share the machine's own."""

    def set_device(original: Any, device: Any) -> None:
        index = device if isinstance(device, int) else torch.device(device).index
        if gpus > 0 and index is not None and index >= 0:
            original(index % gpus)

    gpus = torch.cuda.device_count()  # It asks NVML, so a later fork can still use CUDA.
    wrap(torch.cuda, "set_device", set_device)
    wrap(torch.accelerator, "set_device_index", set_device)
    if gpus == 0:
        no_gpu = (
            'CUDA, and this machine has none; simulate it with --device virtual (device="virtual")'
        )
        wrap(torch.cuda, "_lazy_init", _refusal(member, no_gpu))


def _refusal(member: Member, what: str) -> Callable[..., None]:
    def refuse(*args: object, **kwargs: object) -> None:
        file, line = call_site()
        ranks = [member.rank.rank] if member.rank else []
        who = f"rank {ranks[0]}" if ranks else "the script"
        raise BackendError(f"{who} at {file}:{line} needs {what}", ranks)

    return refuse
