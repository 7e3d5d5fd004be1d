"""Undoes what a run does to files.

A further run must leave them as the run itself does. And a run without values must leave no
checkpoint, least of all in place of a real one.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rankwise import BackendError

_INDEX = "index"  # It has the paths in order, each with a NUL after it. New folders end in "/".
_REQUIRED = "required"  # This file exists if a rank has saved tensors without values.
# Downloads and compiled code may stay.
_CACHE = re.compile(r"/(\.cache/(huggingface|torch)|__pycache__|torchinductor_[^/]*)(/|$)")


def save(folder: str, path: str) -> None:
    """A rank calls this before it changes the path."""
    if _CACHE.search(path):
        return
    try:
        with open(os.path.join(folder, _INDEX), "ab") as index:
            fcntl.flock(index, fcntl.LOCK_EX)
            if any(_mark_of(folder, str(each)).exists() for each in (path, *Path(path).parents)):
                return
            if is_folder(path):
                shutil.copytree(path, _copy_of(folder, path), symlinks=True)
            elif os.path.lexists(path):
                shutil.copy2(path, _copy_of(folder, path), follow_symlinks=False)
            index.write(os.fsencode(path) + b"\0")
            index.flush()
            _mark_of(folder, path).write_text(_identity_of(path))
    except OSError as error:
        raise BackendError(f"the simulator cannot keep a copy of {path}: {error}") from error


def note_folder(folder: str, path: str) -> None:
    """A rank calls this before it makes a folder."""
    if not (_CACHE.search(path) or os.path.lexists(path)):
        with open(os.path.join(folder, _INDEX), "ab") as index:
            index.write(os.fsencode(path) + b"/\0")


def require_restore(folder: str) -> None:
    Path(folder, _REQUIRED).touch()


def restore_if_required(folder: str) -> bool:
    """Returns whether it did. New text files stay, since they are mostly logs.

    A program can save in ways that nothing notices, so any change to a binary file requires it too.
    """
    paths = _paths_in(folder)
    copies = filter(os.path.lexists, (_copy_of(folder, path) for path in paths))
    if paths and (Path(folder, _REQUIRED).exists() or not all(map(_is_text, copies))):
        restore(folder, keeps_new_text=True)
        return True
    shutil.rmtree(folder)
    return False


def restore(folder: str, keeps_new_text: bool = False) -> None:
    """Also removes the folder. Another thread does it, so that Ctrl-C cannot cut it short."""
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(_restore_all, folder, keeps_new_text)
        try:
            done.exception()
        finally:
            while not done.done():
                with contextlib.suppress(KeyboardInterrupt):
                    done.exception()
    done.result()


def _restore_all(folder: str, keeps_new_text: bool) -> None:
    failures = []
    for path in reversed(_paths_in(folder)):
        try:
            is_new = not os.path.lexists(_copy_of(folder, path))
            if not (keeps_new_text and is_new and _is_text(path)):
                _restore(folder, path)
        except OSError as error:
            failures.append(f"\n  {path}, which is kept as {_copy_of(folder, path)}: {error}")
    if failures:
        raise BackendError(f"what a run did to files could not be undone for{''.join(failures)}")
    shutil.rmtree(folder)


def _restore(folder: str, path: str) -> None:
    copy, mark = _copy_of(folder, path), _mark_of(folder, path)
    if path.endswith("/"):
        with contextlib.suppress(OSError):  # It stays if it holds what nobody has noted.
            os.rmdir(path)
    elif not mark.exists():
        pass  # The rank was killed before it changed anything.
    elif _identity_of(path) and _identity_of(path) == mark.read_text() and os.path.lexists(copy):
        shutil.copy2(copy, path)  # It stays the same file, for its links and whoever has it open.
    else:
        if is_folder(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.remove(path)
        if os.path.lexists(copy):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(copy, path)


def _paths_in(folder: str) -> list[str]:
    index = Path(folder, _INDEX)
    return [*map(os.fsdecode, index.read_bytes().split(b"\0")[:-1])] if index.exists() else []


def _is_text(path: str) -> bool:
    if not _identity_of(path):
        return False
    with open(path, "rb") as file:
        return b"\0" not in file.read(4096)


def _identity_of(path: str) -> str:
    """Returns nothing unless it is a plain file."""
    if not os.path.isfile(path) or os.path.islink(path):
        return ""
    return f"{os.stat(path).st_ino} {os.stat(path).st_nlink}"


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _copy_of(folder: str, path: str) -> str:
    return os.path.join(folder, hashlib.sha256(os.fsencode(path)).hexdigest())


def _mark_of(folder: str, path: str) -> Path:
    """Returns a file that exists once the path is saved, even if there was nothing to copy."""
    return Path(f"{_copy_of(folder, path)}.saved")
