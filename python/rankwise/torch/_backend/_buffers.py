"""Turns a call's tensors into what the library takes: contiguous, on one device, of its dtypes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from rankwise import UsageError
from rankwise._core import Op

from ._gpu import _cuda
from ._gpu._cuda import HOST

NATIVE_DTYPES = {
    torch.bool,
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.uint32,
    torch.int64,
}
NATIVE_DTYPES |= {torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64}
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
NATIVE_DTYPES |= _FLOAT8
_OPS = {getattr(ReduceOp, op.name): op for op in Op}
_ON_BOOL = {Op.SUM: Op.MAX, Op.PRODUCT: Op.MIN}


class Buffers:
    """The memory of one call. A tensor that fits is used in place, and any other is staged.

    Staging goes through a buffer on `gpu`, or on the host if that is HOST. `prepare` fills it and
    `finish` empties it, so a call may start some time after it was made.
    """

    op = Op.SUM
    dtype: torch.dtype | None = None
    name = ""  # A dtype that the library lacks travels as integers. Ranks compare this name of it.
    through_host = False  # It has a tensor on a GPU, but runs on the host.
    _reduces = False
    _factor: float | Tensor | None = None
    _divisor = 1

    def __init__(self, gpu: int = HOST) -> None:
        self.gpu = gpu
        self.accesses: list[tuple[Tensor, bool]] = []  # The caller's tensors; True if written.
        self.copied_in: list[Tensor] = []  # Those of them that are read through a buffer.
        self.copied_out: list[Tensor] = []  # And those that are written through one.
        self._first_steps: list[Callable[[], object]] = []
        self._last_steps: list[Callable[[], object]] = []

    @property
    def staged(self) -> bool:
        """Whether Python touches the caller's tensors, outside the library's order of calls."""
        return bool(self._first_steps or self._last_steps)

    @property
    def has_last_steps(self) -> bool:
        """Whether the results are in place only after `finish`."""
        return bool(self._last_steps)

    def reducing(self, op: ReduceOp, dtype: torch.dtype, members: int) -> "Buffers":
        """Gives `op` PyTorch's meaning. Call it before the methods below."""
        self._reduces = True
        if (known := _OPS.get(op.op)) is None:
            if op.op != ReduceOp.PREMUL_SUM:
                raise UsageError(f"there is no reduction {op.op}")
            self._factor = op.__getstate__()[1]  # type: ignore[index]
        elif known is Op.AVG and not (dtype.is_floating_point or dtype.is_complex):
            self._divisor = members
        else:
            self.op = known
        if dtype.is_complex and self.op not in (Op.SUM, Op.AVG):  # Its parts are reduced apart.
            raise UsageError(f"{dtype} can be summed or averaged, but has no {self.op.name}")
        if dtype is torch.bool:
            self.op, self._divisor = _ON_BOOL.get(self.op, self.op), 1
        return self

    def read(self, tensor: Tensor, copy: bool = False) -> Tensor:
        return _real(self._source(self._accept(tensor, False), copy))

    def update(self, tensor: Tensor) -> Tensor:
        """Returns the buffer for a tensor that the call both reads and writes."""
        tensor = self._accept(tensor, True)
        return _real(self._stage_output(tensor, self._source(tensor)))

    def write(self, tensor: Tensor) -> Tensor:
        tensor = self._accept(tensor, True)
        buffer = tensor if self._fits(tensor) else self._new_buffer(tensor.numel(), tensor)
        return _real(self._stage_output(tensor, buffer))

    def read_all(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Returns one buffer with the tensors end to end, and each one's number of elements."""
        return self._joined(tensors, written=False)

    def write_all(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        return self._joined(tensors, written=True)

    def prepare(self) -> None:
        """The call is about to start: copies its staged inputs."""
        if self._first_steps:
            _run(self._first_steps)

    def finish(self) -> None:
        """The call has ended: puts its results where they belong."""
        if self._last_steps:
            _run(self._last_steps)

    def _joined(self, tensors: Sequence[Tensor], written: bool) -> tuple[Tensor, list[int]]:
        tensors = [self._accept(tensor, written) for tensor in tensors]
        counts = [tensor.numel() for tensor in tensors]
        whole = self._new_buffer(sum(counts), tensors[0])
        stage = self._stage_output if written else self._stage_input
        for tensor, part in zip(tensors, whole.split(counts), strict=True):
            stage(tensor, part)
        return _real(whole), [2 * count for count in counts] if whole.is_complex() else counts

    def _source(self, tensor: Tensor, copy: bool = False) -> Tensor:
        if self._fits(tensor) and self._factor is None and not copy:
            return tensor
        return self._stage_input(tensor, self._new_buffer(tensor.numel(), tensor))

    def _stage_input(self, source: Tensor, buffer: Tensor) -> Tensor:
        factor, data = self._factor, source.data
        self.copied_in.append(data)
        self._first_steps.append(
            lambda: buffer.view(data.shape).copy_(data if factor is None else data * factor)
        )
        return buffer

    def _stage_output(self, target: Tensor, buffer: Tensor) -> Tensor:
        # Through `data`, so that autograd sees no more of it than of any backend's writes.
        if (divisor := self._divisor) > 1:
            self._last_steps.append(lambda: buffer.data.div_(divisor, rounding_mode="trunc"))
        if buffer is not target:
            if _is_expanded(target):
                raise UsageError("an output cannot be expanded, since its elements share memory")
            data = target.data
            self.copied_out.append(data)
            self._last_steps.append(lambda: data.copy_(buffer.view(data.shape)))
        return buffer

    def _accept(self, tensor: Tensor, written: bool) -> Tensor:
        """Checks and records a tensor. A dtype that the library lacks is viewed as integers."""
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # The result of a functional collective.
        if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_quantized:
            raise UsageError("this call takes no meta, sparse or quantized tensors")
        dtype = tensor.dtype
        if self.dtype is not dtype and self.dtype is not None:
            raise UsageError(f"a call's tensors need one dtype, not {self.dtype} and {dtype}")
        self.dtype = dtype
        if not tensor.is_cpu:
            self.through_host = self.gpu == HOST
        self.accesses.append((tensor, written))
        is_native = dtype in NATIVE_DTYPES or dtype.is_complex
        if self._reduces and (dtype in _FLOAT8 or not is_native):
            raise UsageError(f"{dtype} can be moved, but not reduced")
        if is_native:
            return tensor
        self.name = f"dtype={dtype}"
        return tensor.data.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)

    def _fits(self, tensor: Tensor) -> bool:
        """Whether it can be used in place. A view by `conj()` has a sign that its memory lacks."""
        here = tensor.is_cpu if self.gpu == HOST else _cuda.gpu_of(tensor) == self.gpu
        return here and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())

    def _new_buffer(self, elements: int, like: Tensor) -> Tensor:
        if self.gpu == HOST:
            return torch.empty(elements, dtype=like.dtype, device="cpu")
        return _cuda.empty(elements, like.dtype, self.gpu)


def _is_expanded(tensor: Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return not tensor.is_contiguous() and any(size > 1 and stride == 0 for size, stride in steps)


def _real(buffer: Tensor) -> Tensor:
    return torch.view_as_real(buffer.data) if buffer.is_complex() else buffer


def _run(steps: list[Callable[[], object]]) -> None:
    with torch.inference_mode():
        for step in steps:
            step()
