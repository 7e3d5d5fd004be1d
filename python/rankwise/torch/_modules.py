"""Which modules each simulated rank imports for itself."""

import importlib._bootstrap
import sys
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from ._site import frames, origin

# A rank may lose the turn within an import. Another must not find that import's lock.
_LOCKS: dict[str, Any] = importlib._bootstrap._module_locks  # type: ignore[attr-defined]


class Modules:
    """The user's own, and the packages that depend on the rank. All others are shared."""

    def __init__(self, per_rank: Iterable[str]) -> None:
        self._per_rank = set(per_rank)
        self._shared = {name for name in sys.modules if not self._is_per_rank(name)}
        self._warned: set[str] = set()
        self._hidden = self.save()[0]  # The process's own copies of the packages `per_rank`.

    def save(self) -> tuple[dict[str, ModuleType], dict[str, Any]]:
        """Takes the running rank's out of the process."""
        own = {}
        for name in sys.modules.keys() - self._shared:
            if self._is_own(name, sys.modules[name]):
                own[name] = sys.modules.pop(name)
            else:
                self._shared.add(name)
        for name, module in own.items():
            parent, child = _place_in_parent(name)
            if parent.get(child) is module:
                del parent[child]
        return own, {name: _LOCKS.pop(name) for name in own.keys() & _LOCKS.keys()}

    def load(self, saved: tuple[dict[str, ModuleType], dict[str, Any]]) -> None:
        for name, module in saved[0].items():
            parent, child = _place_in_parent(name)
            parent.setdefault(child, module)
        sys.modules.update(saved[0])
        _LOCKS.update({name: lock for name, lock in saved[1].items() if lock() is not None})

    def restore(self) -> None:
        self.load((self._hidden, {}))

    def note_call(self) -> None:
        """A package that blocks while it is being imported must do so on every rank."""
        if _LOCKS:
            self._claim_imports(sys._getframe())

    def note_read(self, variable: str, reader: FrameType) -> None:
        """That frame has read a variable that differs by rank."""
        if origin(reader.f_code.co_filename) != "package":
            return
        self._claim_imports(reader)
        name = reader.f_globals.get("__name__", "")
        if not self._is_per_rank(name):
            self._warn(name, f"reads {variable}")

    def _claim_imports(self, innermost: FrameType) -> None:
        for frame in frames(innermost):
            if frame.f_code.co_name == "<module>" and origin(frame.f_code.co_filename) == "package":
                name = frame.f_globals.get("__name__", "")
                package = name.partition(".")[0]
                if name in self._shared or self._is_per_rank(name):
                    continue
                self._per_rank.add(name if package in self._shared else package)
                if package in self._shared:
                    self._warn(name, "depends on the rank as it is imported")

    def _warn(self, module: str, deed: str) -> None:
        package = module.partition(".")[0]
        if package not in self._warned:
            self._warned.add(package)
            print(
                f"rankwise: warning: {module} {deed}, but all ranks share the package {package}; "
                f"if it keeps one rank's value, add --per-rank {package}",
                file=sys.__stderr__,
            )

    def _is_per_rank(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{package}.") for package in self._per_rank)

    def _is_own(self, name: str, module: object) -> bool:
        attributes = getattr(module, "__dict__", {})  # A lazy module acts on a missing attribute.
        file = attributes.get("__file__")
        if isinstance(file, str) and file.endswith(".so"):
            return False  # An extension can be loaded only once.
        if self._is_per_rank(name):
            return True
        if name.partition(".")[0] == "torch":
            return False
        places = [file] if isinstance(file, str) else _folders_of(attributes.get("__spec__"))
        return any(origin(place) == "user" for place in places)


def _place_in_parent(name: str) -> tuple[dict[str, object], str]:
    """Where a shared package has that module, for `from package import module`."""
    parent, _, child = name.rpartition(".")
    return getattr(sys.modules.get(parent), "__dict__", {}), child


def _folders_of(spec: object) -> list[str]:
    """A namespace package's, without the search that iterating over them would start."""
    folders = getattr(spec, "submodule_search_locations", None)
    return list(getattr(folders, "_path", ()))
