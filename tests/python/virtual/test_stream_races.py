"""Each program here is right, and has a race on a virtual GPU if one of its waits is left out."""

import functools
import inspect
import io
import re
import sys

import pytest
import rankwise
import torch
import torch.distributed as dist
import training
from rankwise.torch import simulate
from torch.distributed.fsdp import fully_shard


def wait_stream(waits):
    tensor, side = torch.ones(4).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        doubled = tensor * 2  # first
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    return doubled + 1  # second


def event_before_a_call(waits):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.ones(4, device="cuda")  # first
        event = torch.cuda.current_stream().record_event()
    if waits:
        event.wait()
    dist.all_reduce(tensor)  # second


def wait_for_work(waits):
    tensor = torch.ones(4).cuda()
    work = dist.all_reduce(tensor, async_op=True)  # first
    if waits:
        work.wait()
    return tensor > 0  # second


def wait_for_work_on_each_stream(waits):
    tensor, side = torch.ones(4).cuda(), torch.cuda.Stream()
    work = dist.all_reduce(tensor, async_op=True)  # first
    work.wait()
    with torch.cuda.stream(side):
        if waits:
            work.wait()
        return tensor.sum()  # second


def record_stream(waits):
    tensor, side = torch.ones(1000).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        total = tensor.sum()  # first
    if waits:
        tensor.record_stream(side)
    del tensor
    return total, torch.zeros(500, device="cuda")  # second


def copy_to_the_host(waits):
    host = torch.ones(4).cuda().to("cpu", non_blocking=True)  # first
    if waits:
        torch.cuda.synchronize()
    return host.tolist()  # second


def copy_from_pinned_memory(waits):
    host = torch.ones(4, pin_memory=True)
    tensor = host.cuda(non_blocking=True)  # first
    if waits:
        tensor.sum().item()
    host.zero_()  # second


def save_of_a_copy(waits):
    host = torch.ones(4).cuda().to("cpu", non_blocking=True)  # first
    if waits:
        torch.cuda.current_stream().synchronize()
    torch.save(host, io.BytesIO())  # second


def running_statistics(waits):
    norm, side = torch.nn.BatchNorm1d(2).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        norm(torch.ones(3, 2, device="cuda"))  # first
    if waits:
        side.synchronize()
    return norm.running_mean + 1  # second


def overlapping_columns(waits):
    matrix, side = torch.ones(4, 4).cuda(), torch.cuda.Stream()
    matrix[:, :2] += 1  # first
    with torch.cuda.stream(side):
        matrix[:, 2:].mul_(2)
        if waits:
            side.wait_stream(torch.cuda.default_stream())
        matrix[:, 1].mul_(2)  # second


HINTS = {
    wait_stream: "the default stream must wait for stream 1 .* wait_stream",
    event_before_a_call: "the current stream must wait for stream 1",
    wait_for_work: r"call wait\(\) on the work",
    wait_for_work_on_each_stream: "let stream 1 wait for that stream",
    record_stream: r"call record_stream\(\)",
    copy_to_the_host: "is non_blocking",
    copy_from_pinned_memory: "is non_blocking",
    save_of_a_copy: "is non_blocking",
    running_statistics: "the default stream must wait",
    overlapping_columns: "stream 1 must wait for the default stream",
}


def run(program, size=2):
    def rank_main(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        return program()

    return simulate(size, rank_main, device="virtual")


@pytest.mark.parametrize("program", HINTS, ids=lambda program: program.__name__)
def test_a_missing_wait_is_named_by_both_lines(program):
    run(lambda: program(True))
    with pytest.raises(rankwise.RaceError, match=f"hint: .*{HINTS[program]}") as caught:
        run(lambda: program(False))
    lines, start = inspect.getsourcelines(program)
    marked = [start + i for i, line in enumerate(lines) if line.endswith(("first\n", "second\n"))]
    rows = re.findall(r"^  .*? at test_stream_races.py:(\d+)", str(caught.value), re.MULTILINE)
    assert list(map(int, rows)) == marked


def test_a_backward_pass_follows_the_stream_of_its_forward_pass():
    def program():
        weight, side = torch.ones(4).cuda().requires_grad_(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            losses = [weight.exp().sum() for _ in range(2)]
        for loss in losses:
            loss.backward()
        assert weight.grad.tolist() == pytest.approx([2 * torch.e] * 4)

    run(program)


def test_a_wait_between_the_free_and_the_next_tensor_is_enough():
    def program():
        tensor, side = torch.ones(4).cuda(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            total = tensor.sum()
        del tensor
        torch.cuda.current_stream().wait_stream(side)
        assert (torch.ones(4, device="cuda") + total).tolist() == [5] * 4

    run(program)


def test_ddp_may_be_made_on_a_side_stream():
    def program():
        layer = torch.nn.Linear(2, 2).cuda()
        with torch.cuda.stream(torch.cuda.Stream()):
            model = torch.nn.parallel.DistributedDataParallel(layer)
        model(torch.ones(2).cuda()).sum().backward()
        assert layer.bias.grad.tolist() == [1, 1]

    run(program)


def train_under_fsdp2():
    model = training.network()
    for module in (model[0], model[2], model):
        fully_shard(module)
    with torch.device("cuda"):
        training.train(model, dist.get_rank(), 2)


def test_fsdp2_races_without_one_of_its_waits():
    def program(left_out=None):
        def watched(wait):
            def unless_left_out(stream, awaited):
                caller = sys._getframe(1)
                lines.append((caller.f_code.co_filename, caller.f_lineno))
                if lines[-1] != left_out:
                    wait(stream, awaited)

            return unless_left_out

        lines = []
        for name in ("wait_event", "wait_stream"):
            setattr(torch.cuda.Stream, name, watched(getattr(torch.cuda.Stream, name)))
        train_under_fsdp2()
        return {line for line in lines if line[0].endswith("_fsdp_collectives.py")}

    # Some of its waits are redundant, but none of those around its collectives.
    waits = run(program)[0]
    assert len(waits) >= 3
    for line in waits:
        with pytest.raises(rankwise.RaceError):
            run(functools.partial(program, line))


def test_a_race_is_reported_alike_in_every_run():
    def message():
        with pytest.raises(rankwise.RaceError) as caught:
            run(lambda: wait_stream(False), size=4)
        return str(caught.value)

    assert len({message() for _ in range(4)}) == 1
