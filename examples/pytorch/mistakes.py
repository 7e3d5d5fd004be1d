"""Mistakes that let training run, and make it wrong. This program simulates them:

python examples/pytorch/mistakes.py forward_bypasses_ddp       # Prints the report of one.
python examples/pytorch/mistakes.py >docs/gallery-pytorch.md   # Prints their page of the manual.
"""

import argparse
import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path

import rankwise
import torch
import torch.distributed as dist
from rankwise.torch import simulate
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2


def batches(seed: int) -> Tensor:
    return torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(seed))


def step(loss: Tensor, optimizer: SGD) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model: nn.Module, data: Tensor) -> None:
    optimizer = SGD(model.parameters(), lr=0.1)
    for batch in data:
        step(model(batch).square().mean(), optimizer)


def forward_bypasses_ddp(rank: int, fixed: bool) -> None:
    """The forward pass bypasses DDP

    No gradient is reduced, so each rank trains a model of its own.
    """
    model = DDP(nn.Linear(4, 1))
    optimizer = SGD(model.parameters(), lr=0.1)
    for batch in batches(rank):
        output = model(batch) if fixed else model.module(batch)
        step(output.square().mean(), optimizer)


def scheduler_on_one_rank(rank: int, fixed: bool) -> None:
    """Only rank 0 steps the scheduler

    The call has slipped into the block in which rank 0 logs, so the learning rates part.
    """
    model = DDP(nn.Linear(4, 1))
    optimizer = SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2)
    for batch in batches(rank):
        step(model(batch).square().mean(), optimizer)
        if rank == 0 or fixed:
            scheduler.step()


def seed_shared_by_batches(rank: int, fixed: bool) -> None:
    """All ranks train on the same batches

    The job pays for all its ranks, but learns only as much as one.
    """
    train(DDP(nn.Linear(4, 1)), batches(rank if fixed else 0))


def seed_shared_by_dropout(rank: int, fixed: bool) -> None:
    """All ranks draw the same dropout masks

    A shared seed is right for the initial weights. After that, each rank needs its own.
    """
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)))
    if fixed:
        torch.manual_seed(1 + rank)
    train(model, batches(rank))


def set_epoch_forgotten(rank: int, fixed: bool) -> None:
    """Every epoch has the same order

    A `DistributedSampler` shuffles by its epoch, which stays 0 until you call `set_epoch`.
    """
    dataset = TensorDataset(batches(0).view(32, 4))
    sampler = DistributedSampler[tuple[Tensor, ...]](dataset)
    model = DDP(nn.Linear(4, 1))
    optimizer = SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        if fixed:
            sampler.set_epoch(epoch)
        for (batch,) in DataLoader(dataset, batch_size=4, sampler=sampler):
            step(model(batch).square().mean(), optimizer)


def tensor_parallel_batches_differ(rank: int, fixed: bool) -> None:
    """A tensor-parallel group gets different batches

    Its ranks then add up partial results of different samples.
    """
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    train(model, batches(0 if fixed else rank))


def flag_read_in_flight(rank: int, fixed: bool) -> None:
    """A flag is tested before its wait

    The rank may see its own flag instead of the sum, and so miss another rank's overflow.
    """
    overflow = torch.tensor(float(rank))
    work = dist.all_reduce(overflow, async_op=True)
    if fixed:
        work.wait()
    assert overflow > 0
    work.wait()


def file_read_while_written(rank: int, fixed: bool) -> None:
    """A file is read while rank 0 writes it

    The simulator reports this even if rank 0 happened to finish writing in time.
    """
    if rank == 0:
        Path("best.txt").write_text("epoch 1")
    dist.barrier()
    if rank == 0:
        Path("best.txt").write_text("epoch 2")
    if fixed:
        dist.barrier()
    Path("best.txt").read_text()


def loss_scaled_twice(rank: int, fixed: bool) -> None:
    """The loss is divided by the world's size, and DDP divides again

    All replicas agree, so only `--compare 1` shows it.
    """
    torch.manual_seed(0)
    model, size = DDP(nn.Linear(4, 1)), dist.get_world_size()
    optimizer = SGD(model.parameters(), lr=0.1)
    for batch in batches(0):
        loss = model(batch.chunk(size)[rank]).square().mean()
        step(loss if fixed else loss / size, optimizer)


def early_stop_on_one_rank(rank: int, fixed: bool) -> None:
    """One rank stops early

    The calls that disagree are far from the mistake, so the error also shows the branch.
    """
    for epoch in range(4):
        dist.all_reduce(torch.ones(1024))
        loss = torch.tensor(rank + 1 / (1 + epoch))
        if fixed:
            dist.all_reduce(loss, dist.ReduceOp.AVG)
        if loss < 0.8:
            break
    dist.barrier()


INTRODUCTION = f"""# A gallery of mistakes in PyTorch

Use this page to see what the simulator says about common mistakes in training. A real job would
report few of them. [`examples/pytorch/mistakes.py`](../examples/pytorch/mistakes.py) has a function
for each, and simulates the one that you name on {RANKS} ranks:

```console
$ python examples/pytorch/mistakes.py forward_bypasses_ddp
replicas drift apart: "model.weight" differs between ranks 0 and 1 after step 1
...
hint: call the DDP wrapper itself, and not its .module
```

Each section shows a function and its report. With `fixed`, the function avoids the mistake, and the
simulator reports nothing. `batches(seed)` gives four random batches, `step` takes one step of the
optimizer, and `train` takes a step on each batch.

[Checking training](pytorch-checks.md) has the rules, and [the other gallery](gallery.md) has hangs
and races in C++. Without a name, the program prints this page."""


def report_of(mistake: Callable[..., None]) -> str:
    """Checks that the fixed function passes, and returns the error of the faulty one."""
    compare = 1 if mistake is loss_scaled_twice else None
    run = functools.partial(simulate, RANKS, strict=True, compare=compare)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run(functools.partial(mistake, fixed=True))
        try:
            run(functools.partial(mistake, fixed=False))
        except rankwise.Error as error:
            return str(error)
    raise SystemExit(f"the simulator has missed {mistake.__name__}")


def main() -> None:
    mistakes = {
        name: each
        for name, each in globals().items()
        if inspect.isfunction(each) and "fixed" in inspect.signature(each).parameters
    }
    parser = argparse.ArgumentParser(description="Simulates one mistake in training, or all.")
    parser.add_argument("name", nargs="?", choices=mistakes)
    if name := parser.parse_args().name:
        print(report_of(mistakes[name]))
        return
    print(INTRODUCTION)
    for mistake in mistakes.values():
        head, _, body = inspect.getsource(mistake).split('"""')
        print(f"\n## {inspect.getdoc(mistake)}\n\n```python\n{head.rstrip()}{body}```")
        print(f"\n```text\n{report_of(mistake)}\n```")


if __name__ == "__main__":
    main()
