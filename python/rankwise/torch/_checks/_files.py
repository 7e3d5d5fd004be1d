"""Finds two ranks' accesses to one path that nothing puts in order."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePath

from rankwise import _core
from rankwise.torch._util._site import Site, as_utf8
from rankwise.torch._util._text import line_of, list_names, name_ranks

from ._findings import Finding
from ._order import Order
from ._records import Action, FileAccess

_Access = tuple[int, FileAccess]  # With its rank.
_Row = tuple[Site, str]
_DESTROYING = {Action.WRITE, Action.REMOVE, Action.MOVE}
_CREATING = {Action.WRITE, Action.APPEND, Action.REPLACE}
_LOOKING = {Action.READ, Action.ASK, Action.LIST}


class Files:
    def __init__(self, config: _core.Config, order: Order) -> None:
        self._config = config
        self._order = order
        # By path, the rank's count at the latest of each access. If an earlier one races with an
        # access that is still to come, so does the latest.
        self._latest = defaultdict[str, dict[_Access, int]](dict)
        self._folders: set[str] = set()  # They were renamed or removed with all that they held.
        self._unordered: set[tuple[_Access, _Access]] = set()
        self._locks = defaultdict[str, dict[int, int]](dict)  # Each rank's count at its first use.
        self._listings: dict[tuple[int, str], FileAccess] = {}  # Each rank's latest of a folder.
        self._read_after: set[tuple[int, FileAccess, str]] = set()  # A listing, and a kind of name.
        self._awaited: set[tuple[int, str]] = set()  # The rank polls for the path.
        self._optional: set[tuple[int, str]] = set()  # The rank copes with its absence.
        self._replaced = Counter[tuple[int, str]]()

    def take(self, rank: int, access: FileAccess) -> None:
        path, action = access.path, access.action
        if action is Action.LOCK:
            self._locks[path].setdefault(rank, self._order.tick(rank)[rank])
            return
        if action is Action.ASK or access.expects_failure:
            self._optional.add((rank, path))
        elif action is Action.REPLACE:
            self._replaced[rank, path] += 1
        elif action is Action.AWAIT:
            self._awaited.add((rank, path))
        if action in (Action.FIND, Action.AWAIT):
            # A file may be a marker, which says that all before its creation is done.
            self._order.acquire(rank, path)
            return
        if action in _CREATING and access.is_new:
            self._order.release(rank, path)
        clock = self._order.tick(rank)
        for related in self._related(access):
            for (other, earlier), count in self._latest.get(related, {}).items():
                if count <= clock.get(other, 0) or not _conflict(earlier, access):
                    continue
                is_locked = any(rank in self._locks[lock] for lock in earlier.locks) or any(
                    self._locks[lock].get(other, count) < count for lock in access.locks
                )
                if not is_locked:
                    self._unordered.add(((other, earlier), (rank, access)))
        self._latest[path][rank, access] = clock[rank]
        if action is Action.LIST:
            self._listings[rank, path] = access
        elif action is Action.READ and (listing := self._listings.get((rank, _folder_of(path)))):
            self._read_after.add((rank, listing, _without_numbers(path)))
        if access.is_folder and action is not Action.LIST:
            self._folders.add(path)

    def findings(self) -> Iterator[Finding]:
        """Each path counts once, and paths that race at the same lines make one finding."""
        races = defaultdict[str, dict[tuple[_Row, ...], dict[_Row, set[int]]]](dict)
        for pair in self._unordered:
            path = max((access.path for _, access in pair), key=len)
            if not (self._is_safe(*pair) or self._is_safe(*pair[::-1]) or self._ignores(path)):
                rows = {(access.site, access.action.value): set[int]() for _, access in pair}
                rows = races[path].setdefault(tuple(sorted(rows)), rows)
                for rank, access in pair:
                    rows[access.site, access.action.value].add(rank)
        paths = defaultdict[tuple[_Row, ...], list[str]](list)
        for path in sorted(races):
            paths[min(races[path], key=_relevance)].append(path)
        for lines, alike in paths.items():
            yield _finding(alike, races[alike[0]][lines])

    def _related(self, access: FileAccess) -> Iterator[str]:
        yield access.path
        if self._folders:
            yield from self._folders.intersection(map(str, PurePath(access.path).parents))
        if access.is_new:
            yield _folder_of(access.path)
        if access.is_folder:
            prefix = os.path.join(access.path, "")
            yield from (path for path in self._latest if path.startswith(prefix))

    def _is_safe(self, one: _Access, another: _Access) -> bool:
        (rank, access), (other_rank, other) = one, another
        if access.path in self._locks:
            return True
        if access.action is Action.LIST:  # It matters if the rank reads files of that kind.
            return (rank, access, _without_numbers(other.path)) not in self._read_after
        if (access.action, other.action) != (Action.READ, Action.REPLACE):
            return False
        own = {(rank, path) for path in (access.path, other.path, _folder_of(other.path))}
        # A cache is made once, by a rank that has missed it. A checkpoint is made in any case.
        maker = {(other_rank, access.path), (other_rank, other.path)}
        is_cache = (
            own & self._optional
            and maker & self._optional
            and self._replaced[other_rank, other.path] == 1
        )
        return bool(is_cache or own & self._awaited or self._replaced[rank, other.path])

    def _ignores(self, path: str) -> bool:
        names = path, _shown(path), os.path.basename(path)
        return any(self._config.ignores("file-race", as_utf8(name)) for name in names)


def _conflict(first: FileAccess, second: FileAccess) -> bool:
    actions = {first.action, second.action}
    if Action.LIST in actions:
        return (first.is_new or second.is_new) and Action.APPEND not in actions
    if Action.ASK in actions:  # The answer depends only on when the file comes and goes.
        is_created = any(each.action is Action.WRITE and each.is_new for each in (first, second))
        return is_created or bool(actions & {Action.REMOVE, Action.MOVE})
    return bool(actions & _DESTROYING) or len(actions) == 2


def _folder_of(path: str) -> str:
    return os.path.join(os.path.dirname(path), "")


def _without_numbers(path: str) -> str:
    return os.path.join(os.path.dirname(path), re.sub(r"\d+", "", os.path.basename(path)))


def _relevance(rows: tuple[_Row, ...]) -> tuple[bool, int, tuple[_Row, ...]]:
    """A read or a write says more than a look, and two lines say more than one."""
    return any(Action(action) in (Action.ASK, Action.LIST) for _, action in rows), len(rows), rows


def _shown(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _finding(paths: list[str], rows: dict[_Row, set[int]]) -> Finding:
    names, ranks = [_shown(path) for path in paths], sorted(set().union(*rows.values()))
    shown = [
        (action, f"at {line_of(site)} by {name_ranks(rows[site, action])}")
        for site, action in sorted(rows)
    ]
    if names[1:]:
        shown.append(("likewise", list_names(names[1:], 3)))
    if any(Action(action) in _LOOKING for _, action in rows):
        hint = "call dist.barrier() on all ranks between the two"
    elif len(rows) == 1:
        hint = "let one rank do it, or give each rank a path of its own"
    else:
        hint = "call dist.barrier() on all ranks between the two, or give each rank its own path"
    title = f'file race: {name_ranks(ranks)} touch "{names[0]}", and no call puts them in order'
    return Finding("file-race", ranks, title, shown, hint, names=names)
