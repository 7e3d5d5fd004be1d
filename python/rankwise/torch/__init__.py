"""PyTorch on Rankwise. Importing this registers the backend "rankwise" with torch.distributed."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch.distributed as dist

from rankwise import UsageError

from . import _backend

__all__ = ["elapse", "now", "simulate"]

_Result = TypeVar("_Result")


def simulate(
    world_size: int,
    fn: Callable[[], _Result] | Callable[[int], _Result] | Callable[[int, int], _Result],
    *,
    config: str | os.PathLike[str] | Mapping[str, object] | None = None,
    device: str | None = None,
    strict: bool = False,
    ignore: Iterable[str] = (),
    compare: int | None = None,
) -> list[_Result]:
    """Runs `fn` as each rank of a simulated cluster, and returns its results in rank order.

    Each rank is a fork of this process, so its results and exceptions come back pickled, and what
    else it changes stays its own. `fn` gets the rank and the world's size, as far as it has
    parameters without defaults. It finds the default group ready, and may call
    `init_process_group` all the same. `config` is the path of a JSON file, or a dict. With
    `device="virtual"`, `torch.cuda` works on simulated GPUs. With `device="meta"` it does too, and
    their large tensors have no values. If the config has `sim.play`, only those ranks run and have
    results.

    The checks of training print warnings when the run has ended. With `strict`, the first of them
    is a `rankwise.TrainingError`. `ignore` switches checks off, each as KIND or KIND:PATTERN.
    `compare` is a second number of ranks, on which the first steps should come out the same.

    Raises the world's first cause: a `rankwise.Error`, or the exception that `fn` raised.
    """
    from ._sim._simulation import Simulation, as_rank_main

    simulation = Simulation(
        world_size,
        config,
        device,
        strict=strict,
        ignore=ignore,
        compare=compare,
        ignore_option="simulate()'s ignore=[...]",
    )
    return simulation.run(as_rank_main(fn))


def now() -> float:
    """This rank's clock in seconds: predicted on the simulator, and else steady.

    Like `elapse`, it raises a `UsageError` outside a simulated rank and the backend "rankwise".
    """
    endpoint = _backend.endpoint_of(dist.group.WORLD)
    return endpoint.native.now_ns() / 1e9


def elapse(seconds: float) -> None:
    """Declares compute time. Only the simulator acts on it, and it does not really wait."""
    if not 0 <= seconds <= 1e9:
        raise UsageError(f"elapse({seconds}): it takes from 0 to 1e9 seconds")
    endpoint = _backend.endpoint_of(dist.group.WORLD)
    endpoint.block(endpoint.native.elapse_ns, round(seconds * 1e9))


_backend.register()
if globals().get("_attaches_at_end"):  # See _sim/startup/sitecustomize.py.
    from ._sim._rank._process import attach

    attach()
