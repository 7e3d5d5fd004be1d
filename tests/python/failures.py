"""Rank programs for 2 ranks that end their world, each with the error that rank 0 must get.

Each takes the rank and `stall`. In that, rank 1 makes no call until rank 0 has failed.
"""

from datetime import timedelta

import rankwise
import torch
import torch.distributed as dist

CASES = {}
SHORT = timedelta(seconds=0.25)


def raises(kind, text):
    def register(function):
        CASES[function] = kind, text
        return function

    return register


times_out = raises(rankwise.TimeoutError, "held up by rank 1")


@times_out
def timeout_of_wait(rank, stall):
    stall() if rank else dist.all_reduce(torch.ones(1), async_op=True).wait(SHORT)


@times_out
def timeout_of_a_transfers_wait(rank, stall):
    stall() if rank else dist.irecv(torch.ones(1), 1).wait(SHORT.total_seconds())


@times_out
def timeout_of_monitored_barrier(rank, stall):
    stall() if rank else dist.monitored_barrier(timeout=SHORT)


@times_out
def timeout_of_barrier(rank, stall):
    stall() if rank else dist.barrier(timeout=SHORT)


@times_out
def timeout_of_new_group(rank, stall):
    group = dist.new_group(timeout=8 * SHORT)
    stall() if rank else dist.all_reduce(torch.ones(1), group=group)


@times_out
def timeout_of_split_group(rank, stall):
    group = dist.split_group(split_ranks=[[0, 1]], timeout=8 * SHORT)
    stall() if rank else dist.recv(torch.ones(1), 1, group)


@times_out
def timeout_set_later(rank, stall):
    dist.distributed_c10d.set_timeout(SHORT)
    stall() if rank else dist.barrier()


@raises(rankwise.TimeoutError, r"failures.py:\d+, since no member sent anything")
def timeout_without_src(rank, stall):
    stall() if rank else dist.irecv(torch.ones(1)).wait(SHORT)


@raises(rankwise.MismatchError, "(?s)float8_e4m3fn.*float8_e5m2")
def float8_between_members(rank, stall):
    whole = torch.ones(2).to([torch.float8_e4m3fn, torch.float8_e5m2][rank])
    dist.all_gather_into_tensor(whole, whole[rank : rank + 1])


@raises(rankwise.MismatchError, "(?s)float8_e4m3fn.*float8_e5m2")
def float8_in_a_broadcast(rank, stall):
    dist.broadcast(torch.ones(2).to([torch.float8_e4m3fn, torch.float8_e5m2][rank]), 0)


@raises(rankwise.MismatchError, "float8_e5m2fnuz")
def float8_between_ends(rank, stall):
    if rank:
        dist.send(torch.ones(2).to(torch.float8_e5m2fnuz), 0)
    else:
        dist.recv(torch.ones(2, dtype=torch.uint8), 1)
