"""Makes storages say where they are. Saving, loading, deep copies and FSDP work on them."""

from typing import Any

import torch
from torch import UntypedStorage

from rankwise.torch._util._private import wrap

from .. import _commands
from .._allocation import _memory
from .._allocation._memory import Block, PinnedBlock
from .._commands import as_device
from .._meta import _values
from .._operators import _operands

_Storage: Any = torch._C.StorageBase
_CPU = torch.device("cpu")


def install() -> None:
    for name, method in {
        "__new__": staticmethod(_new_storage),
        "device": property(_storage_device),
        "resize_": _resize_storage,
    }.items():
        setattr(UntypedStorage, name, method)
    wrap(torch._C, "_construct_storage_from_data_pointer", _storage_at)
    wrap(torch.serialization, "location_tag", _tag_for_saving)


def _tag_for_saving(tag: Any, storage: Any) -> Any:
    """torch.save reads a storage of the host without an operator."""
    if type(getattr(storage, "rankwise_place", None)) is PinnedBlock:
        whole = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage)
        _operands.read_on_host(whole, "torch.save")
    return tag(storage)


def _new_storage(kind: type, *args: Any, **kwargs: Any) -> Any:
    device = _CPU if kwargs.get("device") is None else as_device(kwargs["device"])
    if device.type != "cuda":
        return _Storage.__new__(kind, *args, **kwargs)
    torch.cuda.init()
    storage = _Storage.__new__(kind, *args, **kwargs | {"device": _CPU})
    _memory.put_on_gpu(storage, _commands.index_of(device))
    return storage


def _storage_at(construct: Any, pointer: int, device: torch.device, size: int) -> Any:
    """The storage only borrows its memory, so it has no address, and no access to it is checked."""
    if device.type != "cuda":
        return construct(pointer, device, size)
    storage = construct(pointer, _CPU, size)
    storage.rankwise_place = Block(_commands.index_of(device), 0)
    return storage


def _storage_device(storage: Any) -> Any:
    place = storage.rankwise_place
    return (
        torch.device("cuda", place.gpu)
        if type(place) is Block
        else _Storage.device.__get__(storage)
    )


def _resize_storage(storage: Any, size: int) -> Any:
    if _values.is_unbacked(storage):
        _values.resize(storage, size)
    else:
        _Storage.resize_(storage, size)
    if type(place := storage.rankwise_place) is Block:
        if _commands.capture is not None and not _values.is_on:
            _commands.capture.append(lambda: storage.resize_(size))
        gpu, place = place.gpu, None
        _memory.put_on_gpu(storage, gpu)
    elif type(place) is PinnedBlock:
        _memory.pin(storage)
    return storage
