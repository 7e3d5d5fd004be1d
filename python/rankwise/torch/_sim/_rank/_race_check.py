"""Exposes a write to a staged tensor, or a read of a staged output, while its call is in flight.

The simulator checks and poisons the memory that a call gives it, which for a staged tensor is only
a copy.
"""

import torch
from torch import Tensor

from rankwise import RaceError
from rankwise.torch._backend._call import Call


class RaceCheck:
    """Make it once the call has started, and call `verify` before its results are copied back."""

    def __init__(self, call: Call) -> None:
        # The library itself writes these, and a staged input may be a view of one.
        lent = (each for each in (call.source, call.target) if each is not None)
        storages = {each.untyped_storage().data_ptr() for each in lent}
        inputs, outputs = (
            [each for each in tensors if each.untyped_storage().data_ptr() not in storages]
            for tensors in (call.buffers.copied_in, call.buffers.copied_out)
        )
        with torch.inference_mode():
            for tensor in outputs:
                tensor.copy_(_poison(tensor.dtype))
        self._before = [(tensor, _bytes(tensor)) for tensor in inputs + outputs]

    def verify(self, call: Call, rank: int) -> None:
        if not all(_bytes(tensor).equal(before) for tensor, before in self._before):
            raise RaceError(
                f"race: rank {rank} wrote to a tensor of a call that it had not waited for\n"
                f"  rank {rank}  {call.describe()}\n"
                "hint: wait for the call before you change its tensors",
                [rank],
            )


def _bytes(tensor: Tensor) -> Tensor:
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    copy.view(tensor.shape).copy_(tensor)
    return copy.view(torch.uint8)


def _poison(dtype: torch.dtype) -> Tensor:
    """A float of 16 bits or more gets a signalling NaN, whose bits even `x *= 2` changes."""
    if dtype is torch.bool:
        return torch.tensor(True, device="cpu")
    if dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex):
        return torch.full((dtype.itemsize,), 0xA5, dtype=torch.uint8, device="cpu").view(dtype)[0]
    parts = torch.full((2,), torch.inf, dtype=dtype.to_real(), device="cpu")
    parts.view(torch.uint8)[:: parts.element_size()] += 1
    return parts.view(dtype)[0]
