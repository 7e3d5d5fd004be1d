"""The search for the line at which the ranks' paths parted."""

import os

import pytest
import rankwise
import torch
import torch.distributed as dist
from findings import failure, line_of
from rankwise.torch import simulate


def skips_a_batch(rank):
    for step in range(3):
        if rank == 0:
            print(step)
        if (rank, step) == (1, 1):  # here
            continue
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def returns_early(rank):
    def report():
        if rank > 0:  # here
            return
        dist.all_reduce(torch.ones(1))

    for first in (True, False):  # These branches make up for each other.
        if (rank == 0) == first:
            dist.barrier()
    report()


def loops_longer(rank):
    if rank == 0:
        dist.broadcast(torch.ones(1), 0)
    else:
        dist.broadcast(torch.empty(1), 0)
    for _ in range(1 + rank):  # here
        dist.all_reduce(torch.ones(1))


def swallows_an_error(rank):
    try:
        value = torch.tensor(1 / rank)  # here
        dist.all_reduce(value)
    except ZeroDivisionError:
        pass
    dist.barrier()


def within_one_line(rank):
    _ = dist.barrier() if rank == 0 else None  # here
    dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    "program", [within_one_line, skips_a_batch, returns_early, loops_longer, swallows_an_error]
)
def test_the_branch_is_the_line_at_which_the_calls_parted(program):
    error = failure((rankwise.DeadlockError, rankwise.MismatchError), 3, program)
    assert f"paths parted at {line_of(program, '# here')}" in str(error)


def test_no_branch_is_shown_where_there_is_none_or_it_is_switched_off():
    def program(rank):
        if rank == 0:
            print("harmless")
        dist.all_reduce(torch.ones(1 + rank))

    assert "branch" not in str(failure(rankwise.MismatchError, 2, program))
    assert "branch" not in str(failure(rankwise.DeadlockError, 2, loops_longer, ignore=["branch"]))


def test_a_run_that_passes_runs_once():
    reader, writer = os.pipe()
    simulate(1, lambda: os.write(writer, b"1"))
    assert os.read(reader, 9) == b"1"
