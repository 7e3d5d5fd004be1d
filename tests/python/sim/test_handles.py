"""When the simulator ends a handle's call, and what many handles cost."""

import sys

import pytest
import torch
import torch.distributed as dist
from rankwise.torch import elapse, now, simulate


@pytest.mark.parametrize("polls", [False, True])
def test_a_receive_without_src_takes_the_earliest_send(polls):
    def sender():
        work = dist.irecv(torch.ones(1))
        while polls and not work.is_completed():
            pass
        work.wait()
        return work._source_rank()

    def program(rank):
        if rank == 0:
            return [sender() for _ in range(3)], now()
        elapse([0, 2, 3, 1][rank])
        dist.send(torch.ones(1), 0)

    assert simulate(4, program)[0] == ([3, 1, 2], pytest.approx(3, rel=0.02))


def test_waiting_for_n_handles_takes_work_in_proportion_to_n():
    def lines_run(count, start):
        def program(rank):
            lines = 0

            def trace(frame, event, argument):
                nonlocal lines
                if frame.f_code.co_filename.endswith(("_endpoint.py", "_queue.py", "_work.py")):
                    lines += 1
                    return trace

            sys.settrace(trace)
            for work in [start(rank) for _ in range(count)]:
                work.wait()
            sys.settrace(None)
            return lines

        return max(simulate(2, program))

    shared = [torch.zeros(2, 2).T for _ in range(2)]
    for start in (
        lambda rank: dist.all_reduce(torch.ones(1), async_op=True),
        lambda rank: dist.all_reduce(shared[rank], async_op=True),
        lambda rank: (dist.isend, dist.irecv)[rank](torch.ones(1), 1 - rank),
    ):
        assert lines_run(200, start) < 11 * lines_run(20, start)
