"""Batches, dropout masks and epochs that are alike where they should differ, and the converse."""

import pytest
import torch
import torch.nn.functional as F
from findings import Sum, average_gradients, batches, finding, line_of, network, passes, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

SAMPLES = batches(0, 1, 32)[0]


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP", "by hand"])
def test_data_parallel_ranks_with_the_same_batches(wrapper):
    def program(seed):
        model = network()
        if wrapper == "by hand":
            return train(model, batches(seed), lambda: average_gradients(model.parameters()))
        is_ddp = wrapper == "DDP"
        train(
            DDP(model) if is_ddp else fully_shard(model, mesh=init_device_mesh("cpu", (3,))),
            batches(seed),
        )

    assert passes(3, program)
    assert "same batches: ranks 0 and 2 are" in finding(3, lambda rank: program(rank % 2))


def test_a_loader_that_is_not_split_is_named_even_with_noise():
    def program(rank):
        model = DDP(network(rank))
        train(model, (batch + torch.randn_like(batch) for batch in DataLoader(SAMPLES, 8)))

    assert f"batch    {line_of(program, 'DataLoader')}" in finding(2, program)


def test_shares_that_overlap():
    def program(seed):
        sampler = DistributedSampler(SAMPLES[:31], seed=seed)
        train(DDP(network()), DataLoader(SAMPLES[:31], 4, sampler=sampler))

    assert passes(2, lambda: program(0))
    assert "ranks 0 and 1 are data-parallel, but share" in finding(2, program)


def cuts_its_share(rank):
    train(DDP(network()), (batch.chunk(2)[rank] for batch in DataLoader(SAMPLES, 8)))


def constant_input(rank):
    train(DDP(network()), torch.ones(4, 8, 4))


def other_targets(rank):
    model = DDP(network())
    model.register_forward_hook(lambda _, __, output: output - rank)
    train(model, batches(0))


def same_validation(rank):
    model, validation = (
        DDP(network()),
        DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, 1, 0)),
    )
    for epoch in range(3):
        train(model.train(), batches(rank + 2 * epoch))
        with torch.no_grad():
            for batch in validation:
                model.eval()(batch)


def tensor_parallel(rank):
    model = nn.Sequential(nn.Dropout(), network(rank))
    model.register_forward_hook(lambda _, __, output: Sum.apply(output))
    torch.manual_seed(0)
    train(model, batches(0))


def features_split_by_rank(rank):
    model = nn.Linear(4, 4, bias=False)
    model.register_forward_hook(lambda _, __, output: Sum.apply(output))
    train(model, batches(rank))


def shared_choice_of_layers(rank):
    model = DDP(network())
    model.module.register_forward_hook(lambda _, __, output: output * torch.rand(()))
    train(model, batches(rank))


def unshuffled(rank):
    model = DDP(network())
    loader = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, shuffle=False))
    train(model, (batch for _ in range(2) for batch in loader))


@pytest.mark.parametrize(
    "program",
    [
        cuts_its_share,
        constant_input,
        other_targets,
        same_validation,
        tensor_parallel,
        features_split_by_rank,
        shared_choice_of_layers,
        unshuffled,
    ],
)
def test_what_is_rightly_alike(program):
    assert passes(2, program)


class FunctionalDropout(nn.Module):
    def forward(self, batch):
        return F.dropout(batch, 0.5, self.training)


@pytest.mark.parametrize(
    ("device", "dropout"), [("cpu", FunctionalDropout), ("virtual", nn.Dropout)]
)
def test_the_same_dropout_masks(device, dropout):
    def program(rank, seed):
        where = f"cuda:{rank}" if device == "virtual" else "cpu"
        if device == "virtual":
            torch.cuda.set_device(rank)
        model = DDP(nn.Sequential(network(), dropout()).to(where))
        torch.manual_seed(seed)
        train(model, batches(rank).to(where))

    assert passes(2, lambda rank: program(rank, rank), device=device)
    text = finding(2, lambda rank: program(rank, 5), device=device)
    assert text.startswith("same dropout") and line_of(program, "manual_seed") in text


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_that_repeats_the_order(workers):
    def program(sets_epoch):
        model, sampler = DDP(network()), DistributedSampler(SAMPLES)
        loader = DataLoader(
            SAMPLES, 4, sampler=sampler, num_workers=workers, persistent_workers=bool(workers)
        )
        next(iter(loader))
        for epoch in range(2):
            sampler.set_epoch(epoch * sets_epoch)
            train(model, loader)

    assert passes(2, lambda: program(True))
    assert "epoch 2 repeats the order of epoch 1" in finding(2, lambda: program(False))


def test_tensor_parallel_ranks_with_different_batches():
    def program(rank):
        model = network(rank)
        model.register_forward_hook(lambda _, __, output: Sum.apply(output))
        train(model, batches(rank))

    assert "ranks 0 and 1 are tensor-parallel, but get different batches" in finding(2, program)
