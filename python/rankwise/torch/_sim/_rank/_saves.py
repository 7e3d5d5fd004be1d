"""The calls of the thread on which `checkpoint.async_save` runs.

Ranks mix them with their other calls in any order. The simulator matches a rank's collectives in
the order of their calls, across all groups, so these are made of transfers, which need no order.
"""

import dataclasses
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from rankwise import UsageError
from rankwise._core import Kind
from rankwise.torch._backend._buffers import Buffers
from rankwise.torch._backend._call import Call

from ._remote import Group


def as_transfers(call: Call) -> list[Call]:
    """Also copies the member's own part. The call's buffers must have been prepared."""
    own = cast(Group, call.group).own_place
    transfers, own_parts = [], {}
    for kind, peer, tensor in _parts(call):
        if peer == own:
            own_parts[kind] = tensor
        else:
            plain = dataclasses.replace(call, buffers=Buffers(), is_transfer=True, blocking=False)
            plain.kind, plain.peer, plain.source, plain.target = kind, peer, tensor, None
            transfers.append(plain)
    if len(own_parts) == 2:
        own_parts[Kind.RECV].copy_(own_parts[Kind.SEND])
    return transfers


def _parts(call: Call) -> Iterator[tuple[Kind, int, Tensor]]:
    _, own, size = cast(Group, call.group)
    root, members, nothing = call.peer, range(size), torch.empty(0, device="cpu")
    source, target = (nothing if t is None else t.data.view(-1) for t in (call.source, call.target))
    if call.kind in (Kind.ALLGATHER, Kind.BARRIER) and not call.rows:
        yield from ((Kind.SEND, peer, source) for peer in members)
        yield from ((Kind.RECV, *each) for each in enumerate(target.tensor_split(size)))
    elif call.kind is Kind.GATHER:
        yield Kind.SEND, root, source
        parts = target.tensor_split(size) if own == root else ()
        yield from ((Kind.RECV, *each) for each in enumerate(parts))
    elif call.kind is Kind.SCATTER:
        parts = source.tensor_split(size) if own == root else ()
        yield from ((Kind.SEND, *each) for each in enumerate(parts))
        yield Kind.RECV, root, target
    elif call.kind is Kind.BROADCAST and own == root:
        yield from ((Kind.SEND, peer, source) for peer in members)
    elif call.kind is Kind.BROADCAST:
        yield Kind.RECV, root, source
    else:
        raise UsageError(f"the simulator has no {call.describe()} on the thread of async_save")
