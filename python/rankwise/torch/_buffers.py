"""Turns a call's tensors into what the library takes: contiguous, on the host, of its dtypes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import UsageError
from .._core import Op

_NATIVE = {torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64}
_NATIVE |= {torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64}
_OPS = {getattr(ReduceOp, op.name): op for op in Op}
_ON_BOOL = {Op.SUM: Op.MAX, Op.PRODUCT: Op.MIN}


class Buffers:
    """One call's. A tensor that fits is used in place, and any other through a copy."""

    def __init__(self) -> None:
        self.op = Op.SUM
        self._reduces = False
        self._factor: float | Tensor | None = None
        self._divisor = 1
        self._last_steps: list[Callable[[], object]] = []

    def reducing(self, op: ReduceOp, dtype: torch.dtype, members: int) -> "Buffers":
        """Gives `op` PyTorch's meaning. Call it before the methods below."""
        self._reduces = True
        kind = op.op
        if kind == ReduceOp.PREMUL_SUM:
            self._factor = op.__getstate__()[1]  # type: ignore[index]
        elif kind == ReduceOp.AVG and not (dtype.is_floating_point or dtype.is_complex):
            self._divisor = members
        elif kind in _OPS:
            self.op = _OPS[kind]
        else:
            raise UsageError(f"there is no reduction {kind}")
        if dtype.is_complex and self.op not in (Op.SUM, Op.AVG):  # Its parts are reduced apart.
            raise UsageError(f"{dtype} can be summed or averaged, but has no {self.op.name}")
        if dtype is torch.bool:
            self.op, self._divisor = _ON_BOOL.get(self.op, self.op), 1
        return self

    def read(self, tensor: Tensor) -> Tensor:
        tensor = self._plain(tensor)
        if self._factor is not None:
            tensor = (tensor.data * self._factor).to(tensor.dtype)
        return tensor if _fits(tensor) else tensor.data.cpu().contiguous()

    def update(self, tensor: Tensor) -> Tensor:
        """For a call that reads and writes it."""
        tensor = self._plain(tensor)
        return self._landing_in(tensor, self.read(tensor))

    def write(self, tensor: Tensor) -> Tensor:
        tensor = self._plain(tensor)
        return self._landing_in(tensor, tensor if _fits(tensor) else _room(tensor.numel(), tensor))

    def read_all(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """The tensors end to end, and the count of each one's elements."""
        parts = [self.read(tensor).data.view(-1) for tensor in _alike(tensors)]
        return torch.cat(parts), [part.numel() for part in parts]

    def write_all(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        targets = [self._plain(tensor) for tensor in _alike(tensors)]
        counts = [target.numel() for target in targets]
        whole = _room(sum(counts), targets[0])
        for target, part in zip(targets, whole.split(counts), strict=True):
            self._landing_in(target, part)
        return whole, counts

    def finish(self) -> None:
        """The call has ended: puts its results where they belong."""
        if self._last_steps:
            with torch.inference_mode():
                for step in self._last_steps:
                    step()

    def _landing_in(self, target: Tensor, buffer: Tensor) -> Tensor:
        # Through `data`, so that autograd sees no more of it than of any backend's writes.
        if self._divisor > 1:
            self._last_steps.append(lambda: buffer.data.div_(self._divisor, rounding_mode="trunc"))
        if buffer is not target:
            self._last_steps.append(lambda: target.data.copy_(buffer.view(target.shape)))
        return buffer

    def _plain(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # The result of a functional collective.
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise UsageError("this call takes no meta or sparse tensors")
        if tensor.dtype in _NATIVE:
            return tensor
        if tensor.is_complex():
            return torch.view_as_real(tensor.data)
        if self._reduces:
            raise UsageError(f"{tensor.dtype} can be moved, but not reduced")
        return tensor.data.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)


def _fits(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _room(elements: int, like: Tensor) -> Tensor:
    return torch.empty(elements, dtype=like.dtype, device="cpu")


def _alike(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise UsageError(f"a list's tensors need one dtype, not {sorted(map(str, dtypes))}")
    return tensors
