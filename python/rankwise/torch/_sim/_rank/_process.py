"""The life of a process that the simulator forks, and the start of one that a script starts."""

import atexit
import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import io
import logging
import multiprocessing.process
import multiprocessing.util
import os
import random
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from rankwise import Error
from rankwise.torch import _observe
from rankwise.torch._backend._endpoint import failure_in
from rankwise.torch._util._private import update_imported_names
from rankwise.torch._util._site import module_origin

from .._outcome import Outcome
from .._protocol import VARIABLE, Purpose, Settings, connect
from . import _debugger, _in_flight, _member, _patches
from ._member import Member

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "startup")


def run_forked(
    settings: Settings, number: int, main: Callable[[], object], modules: list[ModuleType]
) -> NoReturn:
    """`number` is the rank. `modules` are the program's own that were imported before the fork."""
    status = 1
    try:
        _reset_after_fork()
        if settings.purpose is not Purpose.RUN:
            _detach_from_outputs()
        os.environ[VARIABLE] = settings.to_json()
        paths = [_STARTUP, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        status = _run(Member(settings), number, main, modules)
        _close_files()
    except Error:
        pass  # The simulator has ended.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def attach() -> None:
    """Makes a new interpreter, which a script has started, a part of that script's simulation."""
    if _member.current is None:
        member = Member(Settings.from_json(os.environ[VARIABLE]))
        try:
            member.end_with_simulator()
        except Error:  # It was started to outlive the simulation.
            return
        _install(member, None)


def _run(member: Member, number: int, main: Callable[[], object], modules: list[ModuleType]) -> int:
    settings, outcome, error = member.settings, Outcome(), None
    member.end_with_simulator()
    try:
        if not settings.spawns:
            _set_up_as_torchrun_does(settings, number)
        _seed(settings.seed, number)
        _install(member, None if settings.spawns else number)
        update_imported_names(modules)
        try:
            outcome.set_result(main())
        except SystemExit as end:
            if failure_in(end):
                raise
        _run_exit_handlers()
        if member.rank:
            _observe.end_world()
            member.rank.wait_for_all()
    except BaseException as raised:
        outcome.set_error(error := raised)
    outcome.has_simulated = member.has_made_group or (
        settings.virtual and torch.cuda.is_initialized()
    )
    with connect(settings, "outcome", number, outcome) as connection:
        connection.recv(1)
    if member.rank:
        with contextlib.suppress(Error):  # The parent knows the world's error.
            member.rank.close(error)
    if error is not None:
        _run_exit_handlers()
    return int(error is not None)


def _install(member: Member, rank: int | None) -> None:
    _member.current = member
    if member.settings.virtual:
        from rankwise.torch import _virtual

        _virtual.install(member)
    else:
        _patches.patch_devices(member)
    _in_flight.install()
    _observe.install(member)
    if rank is not None:
        member.join(rank, member.settings.size)
    _patches.patch_python(member)
    _patches.patch_distributed(member)
    _debugger.install(member)


def _set_up_as_torchrun_does(settings: Settings, rank: int) -> None:
    size, per_node = settings.size, settings.ranks_per_node
    node, local = divmod(rank, per_node)
    variables = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": min(per_node, size - node * per_node),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-size // per_node),
        "ROLE_NAME": "default",
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "rankwise",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if size > 1 and "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def _seed(world_seed: int, rank: int) -> None:
    """Processes start with different random states. Ranks do too, but the same in every run."""
    random.seed(f"{world_seed} {rank}")
    numpy_seed, torch_seed = random.getrandbits(32), random.getrandbits(32)
    with contextlib.suppress(ImportError):
        import numpy.random

        numpy.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)


def _reset_after_fork() -> None:
    """Forgets the parent's exit handlers, finalizers and children."""
    gc.freeze()  # Collections would also copy the pages that the ranks share.
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False
    vars(multiprocessing.process)["_children"] = set()
    atexit.register(logging.shutdown)
    atexit.register(vars(multiprocessing.util)["_exit_function"])
    threading.current_thread().name = "MainThread"
    faulthandler.enable(all_threads=False)  # It shows the line of a crash.


def _detach_from_outputs() -> None:
    """Points the standard streams, and the logs that the parent has open, to /dev/null."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            is_file = os.path.isfile(f"/proc/self/fd/{descriptor}")
            is_log = is_file and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY
            if descriptor < 3 or is_log:
                os.dup2(nothing.fileno(), descriptor)
    os.environ["PYTHONBREAKPOINT"] = "0"


def _run_exit_handlers() -> None:
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()


def _close_files() -> None:
    """Closes the files that the program left open, as a shutdown of the interpreter would."""
    for each in gc.get_objects():  # These are the objects that were made since the fork.
        if issubclass(type(each), io.IOBase) and each not in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                each.flush()
    for module in [each for each in gc.get_objects() if type(each) is ModuleType]:
        if module_origin(module) == "user":
            names = vars(module)
            names.update({name: None for name in reversed(names) if not name.startswith("__")})
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
