"""Tells whether a forward pass has drawn dropout masks, and from which state."""

import re
from typing import Any

import torch
from torch import nn

from rankwise.torch._sim._rank._caller import Caller, caller_of_call
from rankwise.torch._util._private import private, wrap
from rankwise.torch._util._site import Site, call_site

from . import _tensors

_DROPOUT = re.compile(r"dropout|drop_?path|drop_?prob|stochastic_?depth", re.IGNORECASE)

seeded_at: Site | None = None  # The latest line that set the state of a generator.


def install() -> None:
    for owner in (torch, torch.cuda):
        for name in ("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"):
            if hasattr(owner, name):
                wrap(owner, name, torch.compiler.disable(_seed))
    private("torch.jit._builtins", "_register_builtin")(torch.manual_seed, "aten::manual_seed")


def states() -> list[int]:
    """Those of the default generators of the host and of the current GPU."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [_tensors.fingerprint(generator.get_state()) for generator in generators]


def has_dropout(model: nn.Module) -> bool:
    """Other random numbers, such as those that choose the layers to skip, may be shared."""
    return any(module.training and _drops(module) for module in model.modules())


def _drops(module: nn.Module) -> bool:
    rates = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    if _DROPOUT.search(type(module).__name__):
        return not rates or any(0 < rate < 1 for rate in rates.values())
    if named := [rate for name, rate in rates.items() if _DROPOUT.search(name)]:
        return any(0 < rate < 1 for rate in named)
    code = getattr(type(module).forward, "__code__", None)
    names = [] if code is None else [*code.co_names, *map(str, code.co_consts[1:])]
    return any(_DROPOUT.search(name) and name not in module._modules for name in names)


def _seed(seed: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch sets states itself, for DTensors and for checkpointed layers."""
    global seeded_at
    if caller_of_call() is Caller.PROGRAM:
        seeded_at = call_site()
    return seed(*args, **kwargs)
