"""Finds each parameter's name, and what the program has said about its replicas."""

import functools
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from rankwise.torch._checks._records import Declaration, Parameter, Ranks
from rankwise.torch._util._private import wrap
from rankwise.torch._util._site import call_site, frames, origin

from . import _tensors

_WRAPPERS = re.compile(r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LOCAL = re.compile(r"expert|shard|local|personal|private|per_?rank|(?<![a-z])own", re.IGNORECASE)
_LAYER_NORM = re.compile(r"Layer_?Norm|RMS_?Norm", re.IGNORECASE)


class _Wrapped(NamedTuple):
    declaration: Declaration
    ignored: set[str]


class _Place(NamedTuple):
    name: str
    classes: list[str]  # Of the modules, from the outermost to the one that holds the parameter.


models = WeakIdKeyDictionary()  # The modules that the program has called for training, as keys.
_wrapped = WeakIdKeyDictionary()  # The modules within DDP, each with its `_Wrapped`.
# By storage, and then by the offset and the count of elements.
_broadcast = WeakKeyDictionary[object, dict[tuple[int, int], Declaration]]()
_declarations = Counter[Ranks]()


def install() -> None:
    def wrap_model(initialize: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        initialize(model, *args, **kwargs)
        ranks = tuple(dist.get_process_group_ranks(model.process_group))
        _wrapped[model.module] = _Wrapped(_declare("DDP", ranks), set(model.parameters_to_ignore))

    wrap(DistributedDataParallel, "__init__", wrap_model)


def note_broadcast(tensor: Tensor, ranks: Ranks) -> None:
    declaration = _declare("broadcast", ranks)
    if (local := _tensors.local_part(tensor)) is not None:
        _broadcast.setdefault(local.untyped_storage(), {})[_extent(local)] = declaration


def is_within_ddp(module: nn.Module) -> bool:
    return any(module is inner for model in _wrapped for inner in model.modules())


def describe(tensors: list[Tensor], owner: str, backward_passes: int) -> list[Parameter]:
    """`owner` names the optimizer, for the tensors that have no other name.

    Each parameter may have an optimizer of its own, so the models are searched once for each pass.
    """
    places, in_ddp = _places(backward_passes), _in_ddp(backward_passes)
    parameters = []
    for index, tensor in enumerate(tensors):
        name, classes = places.get(id(tensor)) or _Place(f"parameter {index} of {owner}", [])
        wrapped, inner_name = in_ddp.get(id(tensor), (None, ""))
        is_local = bool(_LOCAL.search(" ".join([name, *classes[1:]])))
        declaration = None
        if hasattr(tensor, "placements"):
            declaration = _by_placement(tensor, name)
        elif wrapped and inner_name in wrapped.ignored:
            is_local = True
        elif wrapped:
            declaration = wrapped.declaration._replace(
                identity=(wrapped.declaration.identity, inner_name)
            )
        elif not is_local and (local := _tensors.local_part(tensor)) is not None:
            declaration = _broadcast.get(local.untyped_storage(), {}).get(_extent(local))
        parameter = Parameter(
            name=name,
            shape=tuple(tensor.shape),
            layer=name.rpartition(".")[0] or name,
            declaration=declaration,
            is_sharded=any(not each.is_replicate() for each in getattr(tensor, "placements", ())),
            is_local=is_local,
            is_norm=bool(classes and _LAYER_NORM.search(classes[-1])),
            is_constant=_tensors.is_constant(tensor),
        )
        parameters.append(parameter)
    return parameters


def has_replicas(tensor: Tensor) -> bool:
    """It is false for the shards of FSDP2, which so cost no time."""
    placements = getattr(tensor, "placements", None)
    if placements is None:
        return True
    sizes = tensor.device_mesh.shape  # type: ignore[attr-defined]
    return any(each.is_replicate() and n > 1 for each, n in zip(placements, sizes, strict=True))


def _declare(by: str, ranks: Ranks) -> Declaration:
    _declarations[ranks] += 1
    return Declaration(by, ranks, (ranks, _declarations[ranks]), call_site())


def _extent(tensor: Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()), tensor.numel()


def _by_placement(tensor: Any, name: str) -> Declaration | None:
    mesh = tensor.device_mesh
    if not has_replicas(tensor) or (coordinate := mesh.get_coordinate()) is None:
        return None
    pairs = zip(tensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else own for placement, own in pairs)
    ranks = tuple(sorted(torch._C.TensorBase.tolist(mesh.mesh[index].flatten())))
    return Declaration("DTensor", ranks, (ranks, name), None)


@functools.lru_cache(1)
def _in_ddp(backward_passes: int) -> dict[int, tuple[_Wrapped, str]]:
    return {
        id(tensor): (wrapped, name)
        for model, wrapped in _wrapped.items()
        for name, tensor in model.named_parameters()
    }


@functools.lru_cache(1)
def _places(backward_passes: int) -> dict[int, _Place]:
    """A name begins with the variable that holds the largest model with that parameter."""
    variables = list(_variables())
    known: Iterable[nn.Module] = [*_wrapped, *models]
    roots = [(name, value) for name, value in variables if isinstance(value, nn.Module)]
    roots += [("", module) for module in known]
    roots.sort(key=lambda root: -len(list(root[1].parameters())))
    places: dict[int, _Place] = {}
    for variable, root in roots:
        for path, tensor in root.named_parameters():
            if id(tensor) not in places:
                modules = [root]
                for part in path.split(".")[:-1]:
                    inner = modules[-1]._modules.get(part)
                    modules.append(modules[-1] if inner is None else inner)
                name = ".".join(filter(None, [variable, _WRAPPERS.sub("", path)]))
                places[id(tensor)] = _Place(name, [type(each).__name__ for each in modules])
    for name, value in variables:
        if isinstance(value, Tensor) and id(value) not in places:
            places[id(value)] = _Place(name, [])
    return places


def _variables() -> Iterator[tuple[str, object]]:
    """Yields the modules and tensors of the user's running functions, from the outermost."""
    own = [f for f in frames(sys._getframe()) if origin(f.f_code.co_filename) == "user"]
    for frame in reversed(own):
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_function and {"locals", "exec"} & {*frame.f_code.co_names}:
            continue  # The program may hold the dict of its variables, which a read would change.
        names = frame.f_locals
        for name, value in [*names.items(), *frame.f_globals.items()]:
            if name != "self" and issubclass(type(value), nn.Module | Tensor):
                yield name, value
        # Up to Python 3.12, the frame keeps this copy of its variables, and so their tensors.
        if type(names) is dict and is_function and not frame.f_trace:
            names.clear()
