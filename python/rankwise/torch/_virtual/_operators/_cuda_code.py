"""Names the code that needs a real GPU: compiled CUDA extensions and Triton's kernels.

Under "meta", such code can be skipped wherever the shapes of its results are known.
"""

import functools
import importlib.machinery
import mmap
import re
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from rankwise import BackendError
from rankwise.torch._util._private import after_import, replace, wrap
from rankwise.torch._util._schemas import has_kernel
from rankwise.torch._util._site import call_site, origin

from .. import _commands
from .._allocation._memory import Block
from .._meta import _values
from . import _costs, _fusion
from ._operands import Operand, gpu_of, operands_of, queue_kernel

_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ON_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def refusal(what: str) -> BackendError:
    file, line = call_site()
    ranks = [rank.rank] if (rank := _commands.member.rank) else []
    return BackendError(
        f"{file}:{line} needs {what}, and a virtual GPU cannot run CUDA code\n"
        "hint: choose an implementation in PyTorch's own operators for this run",
        ranks,
    )


def install() -> None:
    replace(torch, "cond", _choose_branch)
    wrap(torch.export, "export", _export)
    wrap(importlib.machinery.ExtensionFileLoader, "exec_module", _load_extension)
    after_import("triton.runtime.jit", _guard_triton)
    after_import("torch.utils.cpp_extension", _guard_extension_builder)


@functools.cache
def keys_for(operator: Any) -> Any:
    """Returns the dispatch keys of the kernel to run. One for CUDA can run if it is Python's."""
    name = operator.name()
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU"):
        return _ON_CPU
    if re.search(r"^CUDA.*registered at (.*\.py|/dev/null):", torch._C._dispatch_dump(name), re.M):
        return _ON_CUDA
    raise refusal(f"the operator {name}, which is compiled only for CUDA")


@functools.cache
def has_only_shapes(operator: Any) -> bool:
    """Whether a package has compiled the operator for CUDA, and has told PyTorch of its results."""
    if operator.namespace == "aten" or "c10d" in operator.namespace:
        return False
    keys = torch._C.DispatchKey
    return has_kernel(operator, keys.CUDA) and has_kernel(operator, keys.Meta)


def queue_unknown_kernel(name: str, written: set[str], gpu: int, operands: list[Operand]) -> None:
    _fusion.end_chain_and_write(operands)
    _commands.take_host_time(_commands.operator_seconds)
    seconds = _costs.of_unknown_kernel(name, [operand.tensor for operand in operands])
    queue_kernel(name, written, gpu, operands, seconds)


def _choose_branch(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)


def _export(export: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses a GPU's tensors, with which the tracer's C++ would call CUDA and end the process."""
    if _has_gpu_tensor(args, kwargs):
        raise refusal("torch.export of a GPU's tensors")
    return export(*args, **kwargs)


def _has_gpu_tensor(*values: object) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(values))


def _load_extension(load: Any, loader: Any, module: ModuleType) -> None:
    load(loader, module)
    if origin(loader.path) in ("python", "torch"):
        return
    with open(loader.path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if data.rfind(b"\0.nv_fatbin\0") < 0:  # The section that holds CUDA's kernels.
            return
    for name, function in list(vars(module).items()):
        if isinstance(function, BuiltinFunctionType):
            wrap(module, name, functools.partial(_call_extension, f"{module.__name__}.{name}"))


def _call_extension(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _has_gpu_tensor(args, kwargs):
        raise refusal(f"{name}, of a compiled CUDA extension")
    return function(*args, **kwargs)


def _guard_triton(module: Any) -> None:
    """Every launch is `kernel[grid](...)`, also through an autotuner."""

    def launcher(kernel: Any, grid: object) -> Any:
        def launch(*args: object, **kwargs: object) -> None:
            function = kernel
            while hasattr(function, "fn"):
                function = function.fn
            name = f"the Triton kernel {function.__name__}"
            given = operands_of(("input", each) for each in (*args, *kwargs.values()))
            operands = [each for each in given if type(each.storage.rankwise_place) is Block]
            if not (_values.is_on and operands):
                raise refusal(name)
            for operand in operands:  # Nothing says which of them it writes.
                if operand.tensor.is_floating_point():
                    _values.lose(operand.storage)
            queue_unknown_kernel(name, set(), gpu_of(operands[0]), operands)

        return launch

    module.KernelInterface.__getitem__ = launcher


def _guard_extension_builder(module: Any) -> None:
    def build(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        files = [sources] if isinstance(sources, str) else sources
        if any(str(file).endswith((".cu", ".cuh")) for file in files):
            raise refusal(f"the CUDA extension {name}")
        return original(name, sources, *args, **kwargs)

    wrap(module, "_jit_compile", build)
