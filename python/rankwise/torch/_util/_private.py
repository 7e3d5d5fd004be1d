"""Reaches the names that PyTorch does not promise to keep, and replaces names in other modules."""

import functools
import importlib
import importlib.machinery
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from rankwise import BackendError

TESTED = "2.13 and 2.16"
C10D = "torch.distributed.distributed_c10d"


_replacements: dict[int, tuple[object, object]] = {}  # The old and the new, by the id of the old.


def private(module: str, path: str) -> Any:
    try:
        found: Any = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise _lacks(f"{module}.{path}") from error
    return found


def replace(owner: object, name: str, value: object) -> None:
    if callable(old := getattr(owner, name, None)):
        _replacements[id(old)] = old, value
    setattr(owner, name, value)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function by `wrapper`, which gets the original ahead of the arguments."""
    if (original := getattr(owner, name, None)) is None:
        raise _lacks(f"{owner.__name__}.{name}")

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(owner, ModuleType):  # Pickle looks a function up by these.
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
    replace(owner, name, wrapped)


def after_import(name: str, change: Callable[[Any], None]) -> None:
    """Changes a module once the program has imported it, which it may have done already."""

    def execute(load: Any, module: ModuleType) -> None:
        load(module)
        change(module)

    class Finder:
        def find_spec(self, wanted: str, path: Any = None, target: object = None) -> Any:
            spec = importlib.machinery.PathFinder.find_spec(name, path) if wanted == name else None
            if spec is not None and spec.loader is not None:
                wrap(spec.loader, "exec_module", execute)
            return spec

    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())


def update_imported_names(modules: Iterable[ModuleType]) -> None:
    """These may have done `from torch.cuda import Stream` before that was replaced."""
    for module in modules:
        for name, value in list(vars(module).items()):
            if id(value) in _replacements:
                setattr(module, name, _replacements[id(value)][1])


def _lacks(name: str) -> BackendError:
    return BackendError(
        f"Rankwise needs PyTorch's private name {name}, which version {torch.__version__} lacks; "
        f"it was tested with {TESTED}"
    )
