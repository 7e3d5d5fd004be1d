"""The mistakes that virtual GPUs name, and the code that they cannot run."""

import importlib.util
import os
import subprocess
import sysconfig

import pytest
import rankwise
import torch
import torch.distributed as dist
from gpus import on_gpus
from rankwise.torch import simulate
from torch import nn


@on_gpus
def test_nccl_takes_no_tensor_of_the_host():
    dist.init_process_group("nccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="Tensors must be CUDA"):
        dist.all_gather([torch.ones(1)] * 2, torch.ones(1).cuda())
    total, ranks = torch.ones(1), [None, None]
    dist.all_reduce(total, group=dist.new_group(backend="gloo"))
    dist.all_gather_object(ranks, dist.get_rank())
    assert (total.item(), ranks) == (2, [0, 1])


def test_a_deadlock_on_gpus_gives_the_lines():
    def program(rank):
        dist.recv(torch.ones(1, device=rank), 1 - rank)

    with pytest.raises(
        rankwise.DeadlockError, match=r"rank 1  recv from 0 .* test_virtual_errors.py:"
    ):
        simulate(2, program, device="virtual")


def test_ranks_that_share_a_gpu_are_named():
    def program(backend, rank):
        dist.init_process_group(backend)
        if rank != 2:
            torch.cuda.set_device(rank)
        dist.all_reduce(total := torch.ones(1).cuda())
        return total

    with pytest.raises(rankwise.BackendError, match=r"(?s)ranks 0 and 2 use the same.*set_device"):
        simulate(3, lambda rank: program("nccl", rank), device="virtual")
    assert (
        simulate(3, lambda rank: program("gloo", rank), device="virtual") == [torch.tensor(3)] * 3
    )


def test_a_rank_may_choose_its_gpu_by_the_variable(monkeypatch):
    def program(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        dist.all_reduce(total := torch.ones(1).cuda())
        return str(total.device), torch.cuda.device_count()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert simulate(2, program, device="virtual") == [("cuda:0", 1)] * 2


def test_cuda_code_is_named(tmp_path, monkeypatch):
    (tmp_path / "fused.c").write_text(
        """#include <Python.h>
__attribute__((used, section(".nv_fatbin"))) static const char kernels[] = "1";
static PyObject* step(PyObject* self, PyObject* tensor) { Py_RETURN_TRUE; }
static PyMethodDef methods[] = {{"step", step, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fused", 0, -1, methods};
PyObject* PyInit_fused(void) { return PyModule_Create(&module); }
"""
    )
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(
        ["cc", "-shared", "-fPIC", include, "fused.c", "-o", "fused.so"], cwd=tmp_path, check=True
    )
    monkeypatch.syspath_prepend(tmp_path)

    def program():
        import fused
        from torch.utils import cpp_extension

        tensor = torch.ones(1, 1, 1, 1).cuda()
        assert fused.step(tensor.cpu())
        for name, call in {
            "torch.export": lambda: torch.export.export(nn.ReLU(), (tensor,)),
            "fused.step": lambda: fused.step(tensor),
            "extension mine": lambda: cpp_extension.load("mine", ["mine.cu"], build_directory="."),
            "aten::cudnn_grid_sampler": lambda: torch.cudnn_grid_sampler(tensor, tensor),
        }.items():
            with pytest.raises(rankwise.BackendError, match=f"test_virtual_errors.py:.* {name}"):
                call()

    simulate(1, program, device="virtual")


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it comes with CUDA builds")
@on_gpus
def test_a_triton_kernel_is_named():
    import triton

    @triton.jit
    def scale(pointer):
        pass

    with pytest.raises(rankwise.BackendError, match="the Triton kernel scale"):
        scale[(1,)](torch.ones(1).cuda())
