"""Makes the clocks of the module `time` read the simulated time, for the program and its packages.

Python's and PyTorch's own code keeps the real time, since its timeouts wait for real threads and
processes. So does every thread but the main one.
"""

import sys
import threading
import time
from collections.abc import Callable

from rankwise.torch._util._private import replace, update_imported_names
from rankwise.torch._util._site import module_origin, origin

from .. import _commands

_NAMES = ("time", "perf_counter", "monotonic")
# The simulator imports this module before it forks, so the clocks of all ranks agree.
_STARTS_NS = {name: getattr(time, f"{name}_ns")() for name in _NAMES}
_SHORTEST_READ_NS = 100
_LONGEST_READ_NS = 1_000_000

_latest = (0, 0, 0)  # The counts of requests and commands after the latest read, and `polled_ns`.


class _Clock:
    """Like a built-in function, and unlike a Python one, it becomes no method within a class."""

    def __init__(self, name: str, real: Callable[[], float]) -> None:
        self.__name__, self._real = name, real
        self._start_ns = _STARTS_NS[name.removesuffix("_ns")]

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (_TimeModule(), self.__name__)

    def __call__(self) -> float:
        caller = sys._getframe().f_back
        if (
            caller is None
            or _commands.member.rank is None
            or threading.current_thread() is not threading.main_thread()
        ):
            return self._real()
        is_log = caller.f_globals.get("__name__") == "logging"
        if not is_log and origin(caller.f_code.co_filename) not in ("user", "package"):
            return self._real()
        now_ns: int = self._start_ns + _read(takes_time=not is_log)
        return now_ns if self.__name__.endswith("_ns") else now_ns / 1e9


class _TimeModule:
    """It stands for the module in a pickle."""

    def __reduce__(self) -> tuple[object, ...]:
        return __import__, ("time",)


def install() -> None:
    for name in (*_NAMES, *(f"{name}_ns" for name in _NAMES)):
        replace(time, name, _Clock(name, getattr(time, name)))
    update_imported_names(
        module
        for name, module in list(sys.modules.items())
        if name == "timeit" or module_origin(module) == "package"
    )


def _read(takes_time: bool) -> int:
    """Two readings always differ. A loop that only reads the clock moves it ever faster."""
    global _latest
    assert _commands.member.rank is not None
    remote = _commands.member.rank.remote
    polled_ns = _latest[2] if _latest[:2] == (remote.requests, _commands.queued) else 0
    step_ns = min(max(polled_ns // 64, _SHORTEST_READ_NS), _LONGEST_READ_NS) if takes_time else 0
    _commands.take_host_time(step_ns / 1e9)
    now_ns = int(remote.now_ns())
    _latest = remote.requests, _commands.queued, polled_ns + step_ns
    return now_ns
