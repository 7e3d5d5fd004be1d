"""Reports the process's accesses to files. Python's audit events show most of them."""

import contextlib
import os
import pathlib
import re
import stat
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rankwise.torch._checks._records import Action, FileAccess
from rankwise.torch._sim import _backups
from rankwise.torch._sim._protocol import Purpose
from rankwise.torch._util._private import (
    after_import,
    private,
    replace,
    update_imported_names,
    wrap,
)
from rankwise.torch._util._site import Site, call_site, origin

from . import _intent, _locks, _report

_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm/))/")
_BYTE_CODE = re.compile(r"\.pyc(\.\d+)?$")  # Ranks may well compile one module together.
_CHANGING = (Action.WRITE, Action.APPEND, Action.REMOVE, Action.MOVE, Action.REPLACE)


class _Thread(threading.local):
    is_observing = False  # What an observer does with files is not the program's.


class _Written(NamedTuple):
    site: Site
    descriptor: int | None  # It is known from the first call after the file was opened.
    size: int | None  # At the latest call.


_thread = _Thread()
_written: dict[str, _Written] = {}  # The files that may still be open for writing.
_latest: FileAccess | None = None
_latest_requests = 0


def install() -> None:
    sys.addaudithook(_audit)
    private("torch._dynamo.eval_frame", "skip_code")(_audit.__code__)
    for owner, names in ((os.path, ("exists", "isfile")), (pathlib.Path, ("exists", "is_file"))):
        for name in names:
            wrap(owner, name, _exists)
    wrap(private("torch.serialization", "_open_zipfile_writer_file"), "__init__", _save)
    after_import("safetensors", _watch_safetensors)


def before_call() -> None:
    if _written:
        _observe(_note_late_writes)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        _observe(_HANDLERS[event], *arguments)


@_report.observer
def _observe(handler: Callable[..., None], *arguments: object) -> None:
    if not _thread.is_observing:
        _thread.is_observing = True
        try:
            handler(*arguments)
        except (OSError, ValueError):
            pass  # The program's own use of that path fails too, and says why.
        finally:
            _thread.is_observing = False


def _note(path: str | None, action: Action, is_folder: bool = False) -> None:
    global _latest, _latest_requests
    if path is None or _BYTE_CODE.search(path):
        return
    if action not in _CHANGING and (path.endswith(".py") or _is_installed(path)):
        return
    mode, is_new = stat.S_IFREG, True
    with contextlib.suppress(FileNotFoundError):
        mode, is_new = os.lstat(path).st_mode, False
    if not (
        stat.S_ISREG(mode)
        or stat.S_ISLNK(mode)
        or is_folder
        or action in (Action.FIND, Action.AWAIT)
    ):
        return
    member = _report.member
    is_further_run = member.settings.purpose is not Purpose.RUN
    is_log = action is Action.APPEND and not is_new  # What the run itself adds to one stays.
    may_be_undone = action in _CHANGING and (is_further_run or not is_log)
    if member.settings.backups and may_be_undone and not _intent.is_download():
        _backups.save(member.settings.backups, path)
    if is_further_run:
        return
    if _intent.is_packages_cache(path):
        return
    if action is Action.REMOVE and is_new:
        action = Action.ASK
    copes = action is Action.READ and _intent.handles_failure()
    if action is Action.ASK and not _intent.is_by_user():  # A package's question is no race.
        action, copes = Action.FIND, True
    if copes and _intent.is_polling():
        _note(path, Action.AWAIT)
    is_new &= action in _CHANGING
    access = FileAccess(path, action, call_site(), is_folder, is_new, copes, _locks.held())
    requests = member.rank.remote.requests if member.rank else 0
    if (access, requests) != (_latest, _latest_requests):
        _latest, _latest_requests = access, requests
        # Whoever finds the file must find the simulator told of it.
        _report.send(access, at_once=action in _CHANGING)


def _target(name: object, folder: int = -1) -> str | None:
    """Returns the path to which the name leads, through all links."""
    if not isinstance(name, str | bytes | os.PathLike) or _SYSTEM.match(text := os.fsdecode(name)):
        return None
    return os.path.realpath(os.path.join(_locks.file_of(folder) if folder >= 0 else "", text))


def _entry(name: Any, folder: int | None = -1) -> str | None:
    """Returns the path of the name itself, which may be a link. It is relative to that folder."""
    parent, base = os.path.split(os.fsdecode(name).rstrip(os.sep))
    if not base:  # An empty name does not stand for the current folder.
        return None
    found = _target(os.path.join(parent, os.curdir), -1 if folder is None else folder)
    return found and os.path.normpath(os.path.join(found, base))


def _is_installed(path: str) -> bool:
    return origin(os.path.join(os.path.dirname(path), "_")) != "user"


def _open(name: object, mode: object, flags: int) -> None:
    if (path := _target(name)) is None:
        return
    if flags & os.O_EXCL:
        _locks.note_exclusive_creation(path, _intent.is_retried())
    if not flags & (os.O_WRONLY | os.O_RDWR):
        _note(path, Action.READ)
    elif _may_be_shared(flags):
        _note(path, Action.APPEND)
    else:
        _note(path, Action.WRITE)
        if _report.member.settings.purpose is Purpose.RUN:
            _written[path] = _Written(call_site(), None, None)


def _may_be_shared(flags: int) -> bool:
    """Any number of ranks may create or extend a file, or map it and each use a part."""
    if flags & (os.O_APPEND | os.O_EXCL):
        return True
    return not flags & os.O_TRUNC and bool(flags & os.O_CREAT or _intent.is_mapping())


def _note_late_writes() -> None:
    """A file that was open at the rank's last call, and has grown, was written after that call."""
    for path, (site, descriptor, old_size) in list(_written.items()):
        size = os.stat(path).st_size if os.access(path, os.F_OK) else None
        if None not in (size, old_size) and size != old_size:
            _report.send(FileAccess(path, Action.WRITE, site, locks=_locks.held()))
        descriptor = _descriptor_of(path) if descriptor is None else descriptor
        if descriptor is None or _locks.file_of(descriptor) != path:
            del _written[path]
        else:
            _written[path] = _Written(site, descriptor, size)


def _descriptor_of(path: str) -> int | None:
    descriptors = map(int, os.listdir("/proc/self/fd"))
    return next((each for each in descriptors if _locks.file_of(each) == path), None)


def _remove(name: object, folder: int | None, is_folder: bool = False) -> None:
    if path := _entry(name, folder):
        _note(path, Action.REMOVE, is_folder)
        _locks.note_removal(path)


def _remove_empty_folder(name: object, folder: int) -> None:
    """`os.removedirs` tries each parent, up to one that is not empty."""
    if (path := _entry(name, folder)) and not os.listdir(path):
        _remove(path, None, True)


def _rename(source: object, target: object, folder: int, target_folder: int) -> None:
    old, new = _entry(source, folder), _entry(target, target_folder)
    is_folder = old is not None and _backups.is_folder(old)
    if not (is_folder and new and os.path.isdir(new) and os.listdir(new)):  # That would fail.
        _note(old, Action.MOVE, is_folder)
        _note(new, Action.REPLACE, is_folder)


def _make_folder(name: object, mode: int, folder: int) -> None:
    if path := _entry(name, folder):
        _locks.note_exclusive_creation(path, _intent.is_retried())
        if backups := _report.member.settings.backups:
            _backups.note_folder(backups, path)


def _list(name: object) -> None:
    if (path := _target(name or os.curdir)) and not _is_installed(path + os.sep):
        _note(os.path.join(path, ""), Action.AWAIT if _intent.is_polling() else Action.LIST, True)


def _ask(name: object, exists: bool) -> None:
    """A rank that polls waits for the answer that it needs, so its question is no race."""
    if (path := _target(name)) and not _is_installed(path):
        if _intent.is_polling():
            _note(path, Action.AWAIT)
            return
        _note(path, Action.ASK)
        if exists:
            _note(path, Action.FIND)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _open,
    "os.truncate": lambda name, _: _note(_target(name), Action.WRITE),
    "os.remove": _remove,
    "os.rmdir": _remove_empty_folder,
    "shutil.rmtree": lambda name, folder: _remove(name, folder, True),
    "os.rename": _rename,
    "os.symlink": lambda _, name, folder: _note(_entry(name, folder), Action.REPLACE),
    "os.link": lambda _, name, __, folder: _note(_entry(name, folder), Action.REPLACE),
    "os.mkdir": _make_folder,
    "os.listdir": _list,
    "os.scandir": _list,
    "fcntl.flock": _locks.note_lock,
    "fcntl.lockf": _locks.note_lock,
}


def _exists(exists: Any, path: object, /, *args: Any, **kwargs: Any) -> bool:
    found: bool = exists(path, *args, **kwargs)
    if not torch.compiler.is_compiling():
        _observe(_ask, path, found)
    return found


def _use(name: object, action: Action) -> None:
    _observe(lambda: _note(_target(name), action))


def _save(initialize: Any, writer: object, name: str) -> None:
    _use(name, Action.WRITE)
    initialize(writer, name)


def _watch_safetensors(module: Any) -> None:
    """Its functions open files in Rust."""
    opened = module.safe_open

    def serialize_file(
        serialize: Any, tensors: object, filename: object, *args: Any, **options: Any
    ) -> Any:
        _use(filename, Action.WRITE)
        if not _report.member.settings.has_values:
            _backups.require_restore(_report.member.settings.backups)
        return serialize(tensors, filename, *args, **options)

    class AnyOpened(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, opened)

        def __call__(cls, filename: object, *args: Any, **options: Any) -> Any:
            _use(filename, Action.READ)
            return opened(filename, *args, **options)

    wrap(module, "serialize_file", serialize_file)
    replace(module, "safe_open", AnyOpened("safe_open", (), {}))
    update_imported_names(
        filter(None, map(sys.modules.get, ("safetensors.torch", "safetensors.numpy")))
    )
