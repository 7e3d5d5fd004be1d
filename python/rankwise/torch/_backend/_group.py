"""torch.distributed's calls, in terms of the library's."""

# PyTorch's stubs give these methods the overloads of its own bindings.
# mypy: disable-error-code="override, assignment"

import itertools
import math
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import UsageError
from rankwise._core import Kind
from rankwise.torch._util._site import frames

from . import _timeouts
from ._buffers import Buffers
from ._call import ANY_SOURCE
from ._endpoint import T
from ._group_base import GroupBase
from ._work import Work

Tensors = Tensor | list[Tensor]


def _hidden_from_the_compiler(cls: type[T]) -> type[T]:
    """Keeps torch.compile from tracing into the calls, which no other backend allows either."""
    for name, method in list(vars(cls).items()):
        if getattr(method, "__annotations__", {}).get("return") is Work:
            setattr(cls, name, torch.compiler.disable(method))
    return cls


@_hidden_from_the_compiler
class Group(GroupBase):
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        calls, tensors = [], _listed(tensors)
        for tensor in tensors:
            if tensor.is_sparse:
                self._allreduce_sparse(tensor, opts)
                continue
            buffers = self._reducing(opts, tensor)
            calls += self._submit(Kind.ALLREDUCE, opts, buffers, buffers.update(tensor))
        return self._work(calls, tensors)

    def reduce(self, tensors: Tensors, opts: Any, op: object = None) -> Work:
        (tensor,), root = _listed(tensors), _root(opts)
        buffers = self._reducing(opts if op is None else op, tensor)
        data = buffers.update(tensor) if self._rank == root else buffers.read(tensor)
        return self._work(self._submit(Kind.REDUCE, opts, buffers, data, peer=root), [tensor])

    def broadcast(self, tensors: Tensors, opts: Any = 0) -> Work:
        (tensor,), root = _listed(tensors), _root(opts)
        given, buffers = _as_given_to_broadcast(tensor), self._buffers(tensor)
        data = buffers.read(given) if self._rank == root else buffers.write(given)
        return self._work(self._submit(Kind.BROADCAST, opts, buffers, data, peer=root), [tensor])

    def allgather(self, outputs: list[Any], inputs: Tensors, opts: Any = None) -> Work:
        calls, outputs, inputs = [], _nested(outputs), _listed(inputs)
        for targets, tensor in zip(outputs, inputs, strict=True):
            buffers = self._buffers(tensor)
            whole, counts = buffers.write_all(self._one_each(targets))
            source = buffers.read(tensor)
            calls += self._submit(
                Kind.ALLGATHER, opts, buffers, source, whole, rows=_uneven(counts)
            )
        return self._work(calls, [target for targets in outputs for target in targets])

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self.allgather([list(column) for column in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        calls = []
        for output, tensor in zip(outputs, inputs, strict=True):
            buffers = self._buffers(tensor)
            source, target = buffers.read(tensor), buffers.write(output)
            calls += self._submit(Kind.ALLGATHER, opts, buffers, source, target)
        return self._work(calls, outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Any], opts: Any = None) -> Work:
        calls, outputs, inputs = [], _listed(outputs), _nested(inputs)
        for output, sources in zip(outputs, inputs, strict=True):
            buffers = self._reducing(opts, output)
            whole, counts = buffers.read_all(self._one_each(sources))
            target = buffers.write(output)
            calls += self._submit(
                Kind.REDUCE_SCATTER, opts, buffers, whole, target, rows=_uneven(counts)
            )
        return self._work(calls, outputs)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        calls = []
        for output, tensor in zip(outputs, inputs, strict=True):
            buffers = self._reducing(opts, tensor)
            source, target = buffers.read(tensor), buffers.write(output)
            calls += self._submit(Kind.REDUCE_SCATTER, opts, buffers, source, target)
        return self._work(calls, outputs)

    def gather(self, outputs: list[Any], inputs: Tensors, opts: Any) -> Work:
        outputs, inputs = _nested(outputs), _listed(inputs)
        buffers, root = self._buffers(inputs[0]), _root(opts)
        targets = self._one_each(outputs[0], even=True) if self._rank == root else []
        whole = buffers.write_all(targets)[0] if targets else None
        calls = self._submit(Kind.GATHER, opts, buffers, buffers.read(inputs[0]), whole, root)
        return self._work(calls, targets)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        buffers, root = self._buffers(tensor), _root(opts)
        whole = buffers.write(output) if self._rank == root else None
        calls = self._submit(Kind.GATHER, opts, buffers, buffers.read(tensor), whole, root)
        return self._work(calls, [] if whole is None else [output])

    def scatter(self, outputs: Tensors, inputs: list[Any], opts: Any) -> Work:
        outputs, inputs = _listed(outputs), _nested(inputs)
        buffers, root = self._buffers(outputs[0]), _root(opts)
        sources = self._one_each(inputs[0], even=True) if self._rank == root else []
        whole = buffers.read_all(sources)[0] if sources else None
        calls = self._submit(Kind.SCATTER, opts, buffers, whole, buffers.write(outputs[0]), root)
        return self._work(calls, outputs)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        buffers = self._buffers(self._one_each(inputs)[0])
        source, sent = buffers.read_all(inputs)
        target, received = buffers.write_all(self._one_each(outputs))
        calls = self._submit(Kind.ALLTOALL, opts, buffers, source, target, 0, sent, received)
        return self._work(calls, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        # Always the uneven call, since one member may give the splits that another leaves out.
        buffers = self._buffers(tensor)
        target = buffers.write(output)
        source = buffers.read(tensor, copy=tensor.data_ptr() == output.data_ptr())
        sent, received = self._counts(tensor, input_splits), self._counts(output, output_splits)
        calls = self._submit(Kind.ALLTOALL, opts, buffers, source, target, 0, sent, received)
        return self._work(calls, [output])

    def barrier(self, opts: Any = None) -> Work:
        if self.endpoint.gpu is not None:
            timeout_ns = _timeouts.given(getattr(opts, "timeout", None)) or self._timeout_ns
            self.endpoint.gpu.before_barrier(self._native(0), timeout_ns)
        return self._work(self._submit(Kind.BARRIER, opts, Buffers()), [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier's error names all the ranks that are late."""
        self.wait_for_members(timeout)

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        buffers = self._transfer_buffers(tensors[0], Kind.SEND, peer, tag)
        calls = self._submit(Kind.SEND, None, buffers, buffers.read(tensors[0]), peer=peer, tag=tag)
        return self._work(calls, tensors)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        buffers = self._transfer_buffers(tensors[0], Kind.RECV, peer, tag)
        calls = self._submit(
            Kind.RECV, None, buffers, buffers.write(tensors[0]), peer=peer, tag=tag
        )
        return self._work(calls, tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        if len(self._members) == 1:
            raise UsageError("a receive without `src` needs a group with another member")
        return self.recv(tensors, ANY_SOURCE, tag)

    allreduce_coalesced = allreduce
    # The same calls in older releases.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _reducing(self, opts: Any, tensor: Tensor) -> Buffers:
        op = getattr(opts, "reduceOp", opts)
        if type(op) is not dist.ReduceOp:
            op = dist.ReduceOp(op if isinstance(op, dist.ReduceOp.RedOpType) else dist.ReduceOp.SUM)
        return self._buffers(tensor).reducing(op, tensor.dtype, len(self._members))

    def _one_each(self, tensors: list[Tensor], even: bool = False) -> list[Tensor]:
        counts = [tensor.numel() for tensor in tensors]
        if len(counts) != len(self._members) or (even and _uneven(counts)):
            raise UsageError(
                f"the list needs {len(self._members)} tensors{' of one size' if even else ''}, "
                f"one for each member, but its sizes are {counts}"
            )
        return tensors

    def _counts(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Returns the number of elements in each split of the rows."""
        size, rows = len(self._members), tensor.shape[0] if tensor.dim() else 1
        if not splits and rows % size:
            raise UsageError(f"all_to_all_single: {rows} rows cannot be split evenly in {size}")
        row = math.prod(tensor.shape[1:]) * (2 if tensor.is_complex() else 1)
        return [split * row for split in splits or [rows // size] * size]

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> None:
        """Reduces it as a dense tensor. The result has each entry that any member has."""
        own = tensor.detach().coalesce()
        # to_dense() loses a single value that was made by `expand`, as a sum's gradient is.
        dense = own.values().new_zeros(own.shape)
        dense[tuple(own.indices())] = own.values()
        present = dense.new_zeros(own.shape[: own.sparse_dim()], dtype=torch.bool)
        present[tuple(own.indices())] = True
        self.allreduce([dense], opts).wait()
        self.allreduce([present]).wait()
        with torch.no_grad():
            total = torch.sparse_coo_tensor(
                present.nonzero().T, dense[present], own.shape, check_invariants=False
            )
            tensor.copy_(total.coalesce())


# PyTorch's methods also take a tensor for a list of one, and a root or an op for the options.


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _nested(lists: list[Any]) -> list[list[Tensor]]:
    return [lists] if lists and isinstance(lists[0], Tensor) else lists


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else int(opts.rootRank)


def _as_given_to_broadcast(tensor: Tensor) -> Tensor:
    """`dist.broadcast` views a float8 as bytes, which would hide that members' dtypes differ.

    Only the frame of that function's decorator still has the program's own tensor.
    """
    if tensor.dtype is torch.uint8:
        for frame in itertools.islice(frames(sys._getframe()), 9):
            if frame.f_globals.get("__name__") == "torch.distributed.c10d_logger":
                names = frame.f_locals
                given = next(iter(names.get("args", ())), names.get("kwargs", {}).get("tensor"))
                same = isinstance(given, Tensor) and _view_of(given) == _view_of(tensor)
                return given if same else tensor
    return tensor


def _view_of(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def _uneven(counts: list[int]) -> list[int]:
    """Returns the counts, or an empty list if they are all the same."""
    return counts if len(set(counts)) > 1 else []
