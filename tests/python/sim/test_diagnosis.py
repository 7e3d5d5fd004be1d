"""Mistakes, faults, time and traces."""

import json
import math
import pickle
import time
from datetime import timedelta

import pytest
import rankwise
import torch
import torch.distributed as dist
from findings import failure, line_of
from rankwise.torch import elapse, now, simulate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel


def test_the_hint_for_blocking_receives_is_in_pytorchs_terms():
    def program(rank):
        dist.recv(torch.ones(2), 1 - rank)

    hint = str(failure(rankwise.DeadlockError, 2, program)).partition("\nhint: ")[2]
    assert "send and recv block" in hint and "record(event)" not in hint


def test_a_deadlock_gives_each_ranks_own_line():
    def program(rank):
        if rank == 0:
            dist.send(torch.ones(2), 1)
        else:
            dist.barrier()

    error = failure(rankwise.DeadlockError, 2, program)
    assert line_of(program, "dist.send") in str(error) and line_of(program, "barrier") in str(error)
    assert error.ranks == pickle.loads(pickle.dumps(error)).ranks == [0, 1]


def test_a_call_within_ddp_is_put_down_to_the_users_line():
    def program(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(2 if rank == 0 else 1):
            model(torch.ones(2)).sum().backward()

    assert line_of(program, "backward") in str(failure(rankwise.DeadlockError, 2, program))


def test_a_mismatch_blames_the_odd_rank():
    def program(rank):
        dist.all_reduce(torch.ones(3 if rank == 2 else 4))

    error = failure(rankwise.MismatchError, 4, program)
    assert error.ranks == [2] and line_of(program, "all_reduce") in str(error)


def test_a_group_that_only_some_make_is_a_deadlock_there():
    def program(rank):
        if rank == 0:
            dist.new_group([0])
        dist.new_group([0, 1])

    assert line_of(program, "[0, 1]") in str(failure(rankwise.DeadlockError, 2, program))


def test_a_staged_output_is_poisoned_until_its_wait():
    def program():
        gathered, counts = [torch.zeros(1), torch.zeros(1)], torch.ones(2, 2, dtype=torch.uint8).T
        arrays = gathered[0].numpy(), counts.numpy()  # No operator shows a read of these.
        dist.all_gather(gathered, torch.ones(1), async_op=True)
        work = dist.all_reduce(counts, async_op=True)
        assert math.isnan(arrays[0][0]) and (arrays[1] == 0xA5).all()
        work.wait()
        return torch.cat(gathered).tolist(), counts.unique().tolist()

    assert simulate(2, program) == [([1, 1], [2])] * 2


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("strided", [False, True])
def test_a_write_that_is_no_operator_is_a_race_at_the_wait(waits, strided):
    def program():
        tensor = torch.ones(2, 2).T if strided else torch.ones(3)
        array = tensor.numpy()
        work = dist.all_reduce(tensor, async_op=True)
        array[0] = 5
        return waits and work.wait()

    assert line_of(program, "all_reduce") in str(failure(rankwise.RaceError, 2, program))


@pytest.mark.parametrize("strided", [False, True])
def test_a_read_that_is_no_operator_finds_no_result(strided):
    def program():
        tensor = torch.ones(2, 2).T if strided else torch.ones(2, 2)
        array = tensor.numpy()
        work = dist.all_reduce(tensor, async_op=True)
        early = array[0, 0].item()
        work.wait()
        return early == tensor[0, 0].item()

    assert simulate(2, program) == [False, False]


def test_the_users_own_exception_comes_back():
    mine = KeyError("caf\udce9")

    def program(rank):
        try:
            if rank == 1:
                dist.irecv(torch.ones(1), 0)
                raise mine
            dist.barrier()
        finally:
            dist.destroy_process_group()

    assert failure(KeyError, 3, program).args == mine.args


def test_bad_arguments_leave_the_group_usable():
    def program():
        for text, call in [
            ("expanded", lambda: dist.all_reduce(torch.ones(1).expand(2), async_op=True)),
            ("not reduced", lambda: dist.all_reduce(torch.ones(1).to(torch.float8_e5m2))),
            ("needs 2 tensors", lambda: dist.all_gather([torch.ones(1)], torch.ones(1))),
            ("split evenly", lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3))),
            ("no meta", lambda: dist.all_reduce(torch.ones(1, device="meta"))),
            ("test_diagnosis.py", lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BXOR)),
        ]:
            with pytest.raises(rankwise.UsageError, match=text):
                call()
        dist.barrier()

    simulate(2, program)


def test_faults_come_from_the_config():
    def program():
        dist.barrier()
        dist.all_reduce(torch.ones(1))

    config = {"sim": {"faults": [{"kind": "crash", "rank": 2, "at_call": 3}]}}
    error = failure(rankwise.PeerError, 4, program, config=config)
    assert error.ranks == [2] and line_of(program, "all_reduce") in str(error)
    assert "timeuot" in str(failure(rankwise.ConfigError, 2, program, config={"timeuot": 1}))


def test_a_timeout_names_the_arguments_that_set_it():
    def program(rank):
        rankwise.torch.elapse(50 * rank)
        dist.barrier(timeout=timedelta(seconds=5))

    assert "passes to PyTorch" in str(failure(rankwise.TimeoutError, 2, program))


def test_collectives_of_two_groups_on_one_tensor_are_a_race():
    def program():
        tensor, other = torch.ones(3), dist.new_group([0, 1])
        work = dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(tensor, group=other)
        work.wait()

    assert line_of(program, "group=other") in str(failure(rankwise.RaceError, 2, program))


def test_a_sleep_counts_on_the_clock():
    def program(rank):
        time.sleep(0.05 * rank)
        dist.barrier()

    assert failure(rankwise.TimeoutError, 2, program, config={"timeout": "10ms"}).ranks == [1]


def test_time_and_traces_come_from_the_config(tmp_path):
    def program(rank):
        elapse(1 + rank)
        dist.all_reduce(torch.ones(250_000))
        return now()

    cluster = {"algorithms": "ideal", "ranks_per_node": 1, "nic": {"bandwidth": 1e6}}
    file = tmp_path / "world.json"
    file.write_text(json.dumps({"trace": str(tmp_path / "run.json"), "sim": {"cluster": cluster}}))
    assert simulate(2, program, config=file) == pytest.approx([3, 3], rel=0.01)
    assert line_of(program, "all_reduce") in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("hook", [None, "allreduce_hook", "fp16_compress_hook", "FP16_COMPRESS"])
def test_ddp_reduces_buckets_while_the_backward_pass_goes_on(hook):
    def step_time(compute):
        def program():
            layers = [torch.nn.Linear(500, 500, bias=False) for _ in range(4)]
            for layer in layers:
                layer.weight.register_hook(lambda _: elapse(compute))
            model = DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.9)
            if hook == "FP16_COMPRESS":
                model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
            elif hook:
                model.register_comm_hook(None, getattr(default_hooks, hook))
            for _ in range(3):
                start = now()
                model(torch.ones(500)).sum().backward()
            return now() - start

        cluster = {"algorithms": "ideal", "ranks_per_node": 1, "nic": {"bandwidth": 1e6}}
        return simulate(2, program, config={"sim": {"cluster": cluster}})[0]

    bucket = 0.5 if "16" in str(hook) else 1
    assert (step_time(0), step_time(1)) == pytest.approx((4 * bucket, 4 + bucket), abs=0.1)


def test_what_the_machine_lacks_is_named(monkeypatch):
    import torch.distributed._symmetric_memory as symmetric

    assert "symmetric memory" in str(failure(rankwise.BackendError, 2, lambda: symmetric.empty(4)))
    if not torch.cuda.is_available():
        error = failure(rankwise.BackendError, 2, lambda: torch.ones(1).cuda())
        assert "needs CUDA, and this machine has none; simulate it with --device virtual" in str(
            error
        )
    monkeypatch.delattr(dist.distributed_c10d, "_new_process_group_helper")
    error = failure(rankwise.BackendError, 2, lambda: None)
    assert "_new_process_group_helper" in str(error) and torch.__version__ in str(error)


@pytest.mark.parametrize("op", ["PRODUCT", "MAX", "BAND"])
def test_complex_numbers_are_not_reduced_part_by_part(op):
    def program():
        dist.group.WORLD.allreduce([torch.tensor([1j])], getattr(dist.ReduceOp, op)).wait()

    assert f"has no {op}" in str(failure(rankwise.UsageError, 2, program))


@pytest.mark.parametrize("seconds", [-1, 1e30, float("nan")])
def test_elapse_refuses_what_is_no_time(seconds):
    assert "from 0 to" in str(failure(rankwise.UsageError, 1, lambda: elapse(seconds)))
