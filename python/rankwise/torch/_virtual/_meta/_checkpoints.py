"""Has the simulator restore the program's files if it saves tensors without values."""

from typing import Any

import torch

from rankwise.torch._sim import _backups
from rankwise.torch._util._private import after_import, private, wrap

from .. import _commands
from .._allocation._memory import storage_of
from . import _values


class _SparseArchive:
    """It leaves a hole in the file where a large tensor's stand-ins would be."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def write_record(self, name: str, data: Any, size: int) -> None:
        if _lacks_values(data) and _values.is_large(torch.uint8, size, has_values=False):
            self._archive.write_record_metadata(name, size)
        else:
            self._archive.write_record(name, data, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


def install() -> None:
    wrap(private("torch.serialization", "_open_zipfile_writer_file"), "__enter__", _open_archive)
    wrap(torch.serialization, "location_tag", _tag)
    wrap(torch.Tensor, "numpy", _to_numpy)
    if _commands.member.settings.play:  # The absent ranks' shards are missing from the plan.
        after_import(
            "torch.distributed.checkpoint.default_planner",
            lambda module: wrap(module, "_validate_global_plan", _accept_plan),
        )


def _lacks_values(storage: object) -> bool:
    return getattr(storage, "rankwise_values", None) is not None


def _note(storage: object) -> None:
    if _lacks_values(storage):
        _backups.require_restore(_commands.member.settings.backups)


def _open_archive(enter: Any, opener: object) -> Any:
    """This is for a file that torch.save gets by name. A stream may be unable to seek."""
    return _SparseArchive(enter(opener))


def _tag(tag: Any, storage: Any) -> Any:
    """torch.save calls this for each storage, in all its formats."""
    _note(storage)
    return tag(storage)


def _to_numpy(convert: Any, tensor: torch.Tensor, **options: Any) -> Any:
    """Counts as a save, since NumPy could save the array unnoticed."""
    if _values.is_unbacked(storage := storage_of(tensor)):
        _note(storage)
    return convert(tensor, **options)


def _accept_plan(validate: Any, *args: Any) -> Any:
    """Returns the verdict on an empty plan, whose form depends on PyTorch's release."""
    return validate([], private("torch.distributed.checkpoint", "Metadata")({}))
