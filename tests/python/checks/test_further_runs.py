"""The comparison of two sizes, and that further runs leave no trace."""

import os
import shutil
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from findings import Sum, backward, batches, failure, finding, line_of, network, passes, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP


def shares(rank, size):
    return batches(0, 6).chunk(size, dim=1)[rank]


def ddp(rank, size):
    train(DDP(network()), shares(rank, size))


def fsdp_with_adam(rank, size):
    model = network()
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in shares(rank, size):
        backward(model, batch)
        optimizer.step()


def in_16_bits(rank, size):
    model = DDP(network())
    model.forward = torch.autocast("cpu")(model.forward)
    train(model, shares(rank, size))


def shards_by_hand(rank, size):
    model = network()
    first, last = model[0], model[2]
    first.weight.data, first.bias.data = (p.data.chunk(size)[rank] for p in first.parameters())
    last.weight.data, last.bias = last.weight.data.chunk(size, 1)[rank].clone(), None
    model.register_forward_hook(lambda _, __, output: Sum.apply(output))
    train(model, batches(0))


@pytest.mark.parametrize("program", [ddp, fsdp_with_adam, in_16_bits, shards_by_hand])
def test_sizes_that_agree(program, capfd):
    assert passes(2, program, compare=1)
    assert capfd.readouterr().err.endswith("on 2 ranks and on 1 rank agree in the first 3 steps\n")


def test_a_plain_factor_is_named_with_its_line():
    def program(rank, size):
        model = DDP(network())
        train(model, shares(rank, size), lambda: [p.grad.mul_(size) for p in model.parameters()])

    text = finding(4, program, compare=1)
    assert 'gradient of "model.0.weight" is 4 times too large: the world\'s size' in text
    assert f"{line_of(program, 'mul_')} multiplies by 4" in text
    assert "2 times too small: the ratio" in finding(2, program, compare=4)


def test_a_gradient_that_is_not_finite_on_one_size_does_not_agree():
    def program(rank, size):
        model = DDP(network())
        train(model, shares(rank, size), lambda: model.module[0].bias.grad.div_(2.0 - size))

    assert "is finite either here or on 1 rank" in finding(2, program, compare=1)


def test_a_rate_that_depends_on_the_size():
    def program(rank, size):
        model = DDP(network())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * size)
        backward(model, shares(rank, size)[0])
        optimizer.step()

    assert "lr is 0.2 here, and 0.1 there" in finding(2, program, compare=1)


@pytest.mark.parametrize(
    ("program", "says"),
    [
        (lambda rank, size: train(DDP(network(size)), shares(rank, size)), "first weights differ"),
        (lambda rank: train(DDP(network()), batches(rank)), "global batch of step 1 differs"),
        (lambda rank, size: train(DDP(network()), shares(rank, size) + size), "other samples"),
        (lambda: None, "makes no step"),
        (lambda rank, size: ddp(rank, size) if size > 1 else [][0], "world of 1, the script fails"),
    ],
)
def test_runs_that_cannot_be_compared(program, says, capfd):
    assert passes(2, program, compare=1)
    assert says in capfd.readouterr().err


def test_further_runs_leave_no_output_and_no_files(tmp_path, monkeypatch, capfd):
    def program(rank, size):
        if rank == 0:
            print("begun")
            with open("log", "a") as log:
                log.write(f"{size}\n")
            os.makedirs(f"new{size}/inner", exist_ok=True)
            torch.save(size, f"new{size}/inner/size")
            if size == 1:
                os.rename("kept", "moved")
                shutil.rmtree("moved")
                Path("link").write_text("through the link")
                os.remove("last")
                os.link("best", "last")
                os.makedirs("empty/inner")
                os.removedirs(tmp_path / "empty/inner")
        ddp(rank, size)
        if rank == 1:
            dist.barrier()

    monkeypatch.chdir(tmp_path)
    Path("kept").mkdir()
    Path("kept/file").write_text("text")
    for name in ("best", "last"):
        Path(name).write_text(name)
    os.symlink("best", "link")
    assert "branch:" in str(failure(rankwise.DeadlockError, 2, program, compare=1))
    assert [Path(name).read_text() for name in ("best", "last", "link")] == ["best", "last", "best"]
    assert capfd.readouterr().out == "begun\n"
    assert sorted(os.listdir()) == ["best", "kept", "last", "link", "log", "new2"]
    assert (Path("log").read_text(), Path("kept/file").read_text()) == ("2\n", "text")
