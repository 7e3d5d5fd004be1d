"""Programs that the observers of training must leave as they are."""

import gc
import os
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from findings import backward, batches, network, passes, train
from rankwise.torch import now, simulate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

KINDS = ["drift", "same-batches", "same-dropout", "same-order", "different-batches", "file-race"]


@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_the_checks_change_nothing(device):
    def program(rank):
        where = f"cuda:{rank}" if device == "virtual" else "cpu"
        model = DDP(nn.Sequential(network(rank), nn.Dropout()).to(where))
        train(model, batches(rank).to(where))
        memory = torch.cuda.max_memory_allocated(where) if device == "virtual" else 0
        return model.module[0][0].weight.tolist(), torch.rand(1).item(), now(), memory

    checked = simulate(2, program, device=device, strict=True)
    assert checked == simulate(2, program, device=device, ignore=KINDS)


def converts_after_training(rank):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    train(model, batches(rank))
    model.to("cpu")
    train(model, batches(2 + rank))


def per_sample_gradients(rank):
    model = network()

    def loss(weights, sample):
        return torch.func.functional_call(model, weights, sample).sum()

    gradients = torch.vmap(torch.func.grad(loss), (None, 0))(
        dict(model.named_parameters()), batches(rank)[0]
    )
    assert gradients["0.weight"].shape == (8, 8, 4)


def keeps_its_variables(rank):
    config = locals()
    model = DDP(network())
    train(model, batches(rank))
    assert config == {"rank": rank}


def drops_its_dataset(rank):
    dataset = TensorDataset(batches(rank)[0])
    reference = weakref.ref(dataset)
    train(DDP(network()), (batch for (batch,) in DataLoader(dataset, 2, shuffle=True)))
    del dataset
    gc.collect()
    assert reference() is None


def pickles_functions():
    for function in (os.path.exists, torch.manual_seed, nn.utils.clip_grad_norm_):
        assert pickle.loads(pickle.dumps(function)) is function


def has_a_lazy_layer_and_a_cycle(rank):
    model, unused = network(), nn.LazyLinear(2)
    model.register_forward_pre_hook(lambda _, arguments: arguments[0][0])
    optimizer = torch.optim.SGD([*model.parameters(), *unused.parameters()])
    cycle = [batches(rank)[0]]
    cycle.append(cycle)
    backward(model, cycle)
    optimizer.step()


def compiles_while_a_call_is_in_flight(rank):
    work = dist.all_reduce(torch.ones(1), async_op=True)
    train(torch.compile(network(), backend="aot_eager", fullgraph=True), batches(0, 2))
    work.wait()


@pytest.mark.parametrize(
    "program",
    [
        converts_after_training,
        per_sample_gradients,
        keeps_its_variables,
        drops_its_dataset,
        pickles_functions,
        has_a_lazy_layer_and_a_cycle,
        compiles_while_a_call_is_in_flight,
    ],
)
def test_unusual_programs(program):
    assert passes(2, program)


def test_an_observers_failure_is_one_notice(capfd):
    class Unreadable(dict):
        def values(self):
            raise KeyError("unreadable")

    def program():
        identity = nn.Identity()
        return [type(identity(Unreadable())).__name__ for _ in range(2)]

    assert simulate(1, program, strict=True) == [["Unreadable"] * 2]
    assert capfd.readouterr().err.count("cannot follow test_observers.py") == 1
