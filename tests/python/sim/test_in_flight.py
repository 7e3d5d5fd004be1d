"""Operators on a host tensor between an asynchronous call and its wait."""

import pytest
import rankwise
import torch
import torch.distributed as dist
from findings import failure, line_of
from rankwise.torch import simulate

USES = {
    "compare": lambda tensor: tensor > 0,
    "item": lambda tensor: tensor[0, 0].item(),
    "tolist": lambda tensor: tensor.tolist(),
    "print": lambda tensor: repr(tensor),
    "view": lambda tensor: tensor.data.T[1:].sum(),
    "write": lambda tensor: tensor.zero_(),
    "out": lambda tensor: torch.ones(2, 2, out=tensor),
    "list": lambda tensor: torch._foreach_norm([torch.ones(1), tensor]),
    "inference": lambda tensor: torch.inference_mode()(torch.matmul)(tensor, tensor),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_an_output_is_a_race_at_its_line(use):
    def program():
        first = dist.all_reduce(torch.ones(1), async_op=True)
        work = dist.all_reduce(tensor := torch.ones(2, 2), async_op=True)
        first.wait()
        USES[use](tensor)
        work.wait()

    text = str(failure(rankwise.RaceError, 2, program))
    assert line_of(program, "tensor :=") in text and line_of(USES[use], use) in text


@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_an_input_may_be_read_but_not_written(device):
    def program(rank, writes):
        work = dist.isend(sent := torch.ones(4), 1 - rank)
        dist.recv(received := torch.empty(4), 1 - rank)
        total = (sent.mul_(1) if writes else sent).sum() + received.sum()
        work.wait()
        return total.item()

    assert simulate(2, lambda rank: program(rank, False), device=device) == [8, 8]
    error = failure(rankwise.RaceError, 2, lambda rank: program(rank, True), device=device)
    assert f'"aten::mul_" at {line_of(program, "mul_")}' in str(error)


def test_views_and_other_parts_of_the_storage_are_free():
    def program():
        matrix = torch.ones(4, 2)
        works = [dist.all_reduce(matrix[:2, 0], async_op=True)]
        matrix[:, 1] += 1
        matrix[2:].mul_(5)
        assert matrix[torch.tensor([3])].tolist() == [[5, 10]]
        assert torch.zeros_like(matrix.view(-1).detach()).shape == (8,)
        works.append(dist.all_reduce(matrix[:2, 0], async_op=True))
        for work in works:
            work.wait()
        return matrix.tolist(), torch._C._len_torch_function_stack()

    assert simulate(2, program) == [([[4, 2], [4, 2], [5, 10], [5, 10]], 0)] * 2


def test_a_later_node_of_the_backward_pass_is_checked():
    def program(waits):
        def reduce(gradient):
            works.append(dist.all_reduce(gradient := gradient.clone(), async_op=True))
            if waits:
                works[0].wait()
            return gradient

        works, leaf = [], torch.ones(4, requires_grad=True)
        hidden = leaf.tanh().view(2, 2)
        hidden.register_hook(reduce)
        hidden.sum().backward()
        return works[0].wait()

    assert simulate(2, lambda: program(True)) == [True, True]
    assert "aten::tanh_backward" in str(failure(rankwise.RaceError, 2, lambda: program(False)))


def test_the_programs_own_modes_keep_their_places():
    def program():
        with torch.device("meta"):
            work = dist.all_reduce(tensor := torch.ones(1, device="cpu"), async_op=True)
            assert torch.ones(1).is_meta
        with torch.device("meta"):
            work.wait()
        return tensor.item(), torch.ones(1).is_meta

    assert simulate(2, program) == [(2, False)] * 2
