"""Replicas that drift apart, and programs whose parameters rightly differ."""

import contextlib
import copy

import pytest
import rankwise
import torch
import torch.distributed as dist
from findings import (
    Sum,
    average_gradients,
    backward,
    batches,
    failure,
    finding,
    line_of,
    network,
    passes,
    train,
)
from rankwise.torch import simulate
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP


def bypass(rank):
    model = DDP(network(rank))
    train(model.module, batches(rank))


def test_a_finding_is_one_warning_and_leaves_the_results(capfd):
    assert simulate(3, lambda rank: bypass(rank) or rank) == [0, 1, 2]
    text = capfd.readouterr().err
    assert text.count("rankwise: warning: ") == 1
    assert '"model.0.weight" differs between ranks 0-2 after step 1' in text
    assert "never reduced, because the forward pass calls the module within DDP" in text
    assert line_of(bypass, "DDP") in text and line_of(train, "step()") in text


def test_a_check_is_switched_off_as_a_whole_or_by_name():
    assert passes(2, bypass, ignore=["drift"]) and passes(2, bypass, ignore=["drift:model.*"])
    assert '"model.2.weight"' in finding(2, bypass, ignore=["drift:*.0.*"])
    assert "same-batches" in str(failure(rankwise.ConfigError, 2, bypass, ignore=["drfit"]))
    error = failure(rankwise.TrainingError, 2, bypass, config={"sim": {"strict": True}})
    assert error.ranks == [0, 1]


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        ("rate", "after step 3.*the learning rates differ: 0.1 on rank 0 and 0.5 on rank 1"),
        ("state", "after step 3.*the optimizer's state differs"),
        ("skip", "after step 3.*rank 1 skipped the step"),
        ("skip last", "after step 5.*rank 1 skipped the step"),
        ("never steps", "after step 1.*rank 1 skipped the step"),
        ("clip", "after step 3.*clipping factor.*rank 1 is 0.5 times that on rank 0"),
        ("no_sync", "after step 3.*under no_sync"),
        ("load", "before step 3.*changed outside the optimizer"),
        ("no gradient", "after step 3.*no gradient on rank 1"),
    ],
)
def test_the_cause_and_the_first_step(mistake, says):
    def program(rank):
        model = DDP(network(rank))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step, batch in enumerate(batches(rank, 5), 1):
            with model.no_sync() if (mistake, step) == ("no_sync", 3) else contextlib.nullcontext():
                backward(model, batch)
            match mistake, rank, step:
                case "rate", 1, 3:
                    optimizer.param_groups[0]["lr"] = 0.5
                case "state", 1, 3:
                    optimizer.state.clear()
                case "clip", 1, 3:
                    model.module[0].weight.grad *= 0.5
                case "load", 1, 3:
                    model.module.load_state_dict(network(7).state_dict())
                case "no gradient", 1, 3:
                    model.module[0].weight.grad = None
                case ("skip", 1, 3) | ("skip last", 1, 5) | ("never steps", 1, _):
                    continue
            optimizer.step()

    with pytest.raises(rankwise.TrainingError, match=f"(?s){says}"):
        simulate(2, program, strict=True)


def test_a_gradient_that_is_reduced_over_another_group():
    def program(rank):
        model, (pair, _) = network(rank), dist.new_subgroups(2)
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
        train(model, batches(rank), lambda: average_gradients(model.parameters(), pair))

    text = finding(4, program)
    assert "reduces it with ranks 0 and 1, which leaves out rank 2" in text
    assert f"by broadcast at {line_of(program, 'broadcast')}" in text


def test_hybrid_shards_are_compared_with_their_replicas():
    def program(rank, seed):
        model = fully_shard(
            network(seed),
            mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")),
        )
        train(model, batches(rank))

    assert passes(4, lambda rank: program(rank, 0))
    assert "ranks 0 and 2 before step 1" in finding(4, lambda rank: program(rank, rank))


def test_a_layer_that_is_unfrozen_after_ddp_counts_the_optimizers_steps():
    def program(rank):
        net = network()
        net[0].requires_grad_(False)
        model, optimizer = DDP(net), torch.optim.SGD(net[2].parameters(), lr=0.1)
        for step, batch in enumerate(batches(rank), 1):
            if step == 3:
                optimizer.add_param_group({"params": net[0].requires_grad_().parameters()})
            backward(model, batch)
            optimizer.step()

    assert '"net.0.weight" differs between ranks 0 and 1 after step 3' in finding(2, program)


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_data_parallelism_by_hand(has_optimizer):
    def program(rank, seed=0, forgotten=0):
        model = network(seed)
        reduced = list(model.parameters())[forgotten:]
        if has_optimizer:
            return train(model, batches(rank), lambda: average_gradients(reduced))
        for batch in batches(rank):
            backward(model, batch)
            average_gradients(reduced)
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad

    assert passes(2, program)
    assert "never reduced" in finding(2, lambda rank: program(rank, forgotten=1))
    assert "started with different values" in finding(2, lambda rank: program(rank, seed=rank))


@pytest.mark.parametrize("same_seed", [True, False])
def test_of_tensor_parallel_layers_that_start_equal_only_a_norm_is_a_replica(same_seed):
    def program(rank, sums_norm):
        norm, shards = nn.LayerNorm(4), network(0 if same_seed else rank)
        nn.init.zeros_(shards[0].bias)
        model = nn.Sequential(norm, shards)
        model.register_forward_hook(lambda _, __, output: Sum.apply(output * (1 + rank)))
        train(model, batches(0), lambda: average_gradients(norm.parameters() if sums_norm else []))

    assert passes(2, lambda rank: program(rank, True))
    assert '"model.0.weight"' in finding(2, lambda rank: program(rank, False))


@pytest.mark.parametrize("bypasses", [False, True])
def test_a_warm_up_from_zero_hides_nothing(bypasses):
    def program(rank):
        body, head = DDP(network()), nn.Linear(4, 1)
        optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()])
        for step, batch in enumerate(batches(rank)):
            optimizer.param_groups[0]["lr"] = 0.01 * step
            optimizer.zero_grad()
            head((body.module if bypasses else body)(batch)).square().mean().backward()
            optimizer.step()

    text = finding(2, program)
    assert f'"{"body.0" if bypasses else "head"}.weight"' in text
    assert "after step 2" in text and "never reduced" in text


def test_later_calls_and_changes_that_average_nothing_are_no_excuse():
    def program(rank):
        model = DDP(network())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)
        for batch in batches(rank):
            backward(model, batch)
            optimizer.step()
            dist.all_gather([torch.empty(99), torch.empty(99)], torch.ones(99))
            for parameter in model.parameters():
                parameter.data.mul_(0.999)

    assert "learning rates differ" in finding(2, program)


def test_a_router_is_a_replica_beside_experts_that_start_equal():
    def program(rank, reduces):
        def dispatch(_, arguments):
            dist.all_to_all_single(torch.empty(8, 4), torch.ones(8, 4))

        model = nn.Sequential()
        model.router, model.expert = network(), network()
        model.expert.register_forward_pre_hook(dispatch)
        reduced = list(model.router.parameters()) if reduces else []
        train(model, batches(rank), lambda: average_gradients(reduced))

    assert passes(2, lambda rank: program(rank, True))
    assert '"model.router.0.weight"' in finding(2, lambda rank: program(rank, False))


def columns_with_a_loss_each(rank):
    model = network()
    model.register_forward_hook(lambda _, __, output: output - rank)
    train(model, batches(0), lambda: dist.all_reduce(torch.ones(1)))


def flat_part_of_zeros(rank):
    whole, part = nn.Linear(4, 1, bias=False), nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([part], lr=0.1)
    for batch in batches(rank):
        dist.all_gather_into_tensor(whole.weight.data[0], part.data)
        whole.zero_grad()
        (whole(batch) - 1).square().mean().backward()
        part.grad = torch.empty(2)
        dist.reduce_scatter_tensor(part.grad, whole.weight.grad[0])
        optimizer.step()


def inner_loop(rank):
    model = DDP(network())
    for batch in batches(rank):
        train(
            copy.deepcopy(model.module), batches(2 + rank), lambda: dist.all_reduce(torch.ones(1))
        )
        train(model, [batch])


def experts(rank):
    model = nn.Sequential()
    model.dense, model.expert = network(), network()
    train(model, batches(rank), lambda: average_gradients(model.dense.parameters()))


def stages(rank):
    model = nn.Sequential(nn.LayerNorm(4), network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches(0):
        if rank == 0:
            dist.send((output := model(batch)).detach(), 1)
            dist.recv(gradient := torch.empty_like(batch), 1)
            output.backward(gradient)
        else:
            dist.recv(batch, 0)
            backward(model, batch.requires_grad_())
            dist.send(batch.grad, 0)
        dist.all_reduce(torch.ones(1))
        optimizer.step()


def local_sgd_by_hand(rank, period=3):
    model = DDP(network(rank)).module
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(batches(rank), 1):
        backward(model, batch)
        optimizer.step()
        if step % period == 0:
            dist.all_reduce(flat := nn.utils.parameters_to_vector(model.parameters()).detach())
            nn.utils.vector_to_parameters(flat / 2, model.parameters())


def averaging_at_the_end(rank):
    local_sgd_by_hand(rank, 4)


def local_sgd_before_its_first_averaging(rank):
    model, (alone, _) = DDP(network(rank)), dist.new_subgroups(1)
    model.register_comm_hook(
        local_sgd.PostLocalSGDState(None, alone, 2), local_sgd.post_localSGD_hook
    )
    train(model, batches(rank))


def independent_models(rank):
    train(network(), batches(rank))


def uneven_inputs(rank):
    model = DDP(network())
    for _ in range(2):
        with Join([model]):
            train(model, batches(rank, 2 + 2 * rank))


def sharded_optimizer(rank):
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for batch in batches(rank):
        backward(model, batch)
        optimizer.step()


def sums_in_another_order(rank):
    model = network()

    def sum_own_first():
        for parameter in model.parameters():
            dist.all_gather(
                parts := [torch.empty_like(parameter) for _ in range(3)], parameter.grad
            )
            parameter.grad = sum(parts[rank:] + parts[:rank])

    train(DDP(model).module, batches(rank, 1), sum_own_first)


def sharpness_aware(rank):
    model = DDP(network())
    ascent, descent = (torch.optim.SGD(model.parameters(), 0.1, maximize=m) for m in (True, False))
    for batch in batches(rank):
        kept = {name: value.clone() for name, value in model.state_dict().items()}
        with model.no_sync():
            backward(model, batch)
        ascent.step()
        backward(model, batch)
        model.load_state_dict(kept)
        descent.step()


@pytest.mark.parametrize(
    "program",
    [
        experts,
        inner_loop,
        columns_with_a_loss_each,
        flat_part_of_zeros,
        stages,
        local_sgd_by_hand,
        averaging_at_the_end,
        local_sgd_before_its_first_averaging,
        independent_models,
        uneven_inputs,
        sharded_optimizer,
        sharpness_aware,
    ],
)
def test_parameters_that_rightly_differ(program):
    assert passes(2, program)


def test_rounding_is_no_drift():
    assert passes(3, sums_in_another_order)


def test_drift_on_virtual_gpus():
    def program(rank):
        torch.cuda.set_device(rank)
        train(DDP(network().cuda()).module, batches(rank).cuda())

    assert "never reduced" in finding(2, program, device="virtual")


def test_a_finding_is_not_lost_when_the_run_fails(capfd):
    def program(rank):
        bypass(rank)
        dist.barrier()
        raise KeyError("later")

    failure(KeyError, 2, program)
    assert "replicas drift apart" in capfd.readouterr().err
    assert "KeyError" in failure(rankwise.TrainingError, 2, program, strict=True).__notes__[0]
