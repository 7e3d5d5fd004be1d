"""Rank programs for 4 ranks. Those in LIKE_GLOO return what Gloo must give too."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

LIKE_GLOO, BY_HAND = [], []


def like_gloo(case):
    LIKE_GLOO.append(case)
    return case


def by_hand(case):
    BY_HAND.append(case)
    return case


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that the order of a sum does not matter."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 4, shape, generator=generator).to(dtype)


def in_every_form(case):
    """Blocking and not, on contiguous tensors and on strided ones."""

    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    def waited(call, *args, **kwargs):
        call(*args, **kwargs, async_op=True).wait()

    def blocking(call, *args, **kwargs):
        call(*args, **kwargs)

    def all_forms(rank, size):
        results = [case(rank, size, blocking, torch.clone)]
        if dist.get_backend() != "gloo":  # It takes strided tensors in only some calls.
            for form in [(waited, torch.clone), (blocking, strided), (waited, strided)]:
                torch.testing.assert_close(case(rank, size, *form), results[0], rtol=0, atol=0)
        return results

    all_forms.__name__ = case.__name__
    return like_gloo(all_forms)


@in_every_form
def reductions(rank, size, run, make):
    results = []
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8):
        ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        for op in (
            ops if dtype.is_floating_point else [*ops, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        ):
            results.append(make(values(rank, 2, 3, dtype=dtype)))
            run(dist.all_reduce, results[-1], op)
    for tensor in (values(rank, 9) + rank > 4, values(rank, 3) * (1 + 2j), values(rank, 0)):
        results.append(make(tensor))
        run(dist.all_reduce, results[-1])
    reduced = make(values(rank, 5))
    run(dist.reduce, reduced, 2)
    return [*results, reduced if rank == 2 else None]


@in_every_form
def moves(rank, size, run, make):
    def empties():
        return [make(torch.zeros(2, 3)) for _ in range(size)]

    own, copy, part = make(values(rank, 2, 3)), make(values(rank, 2, 3)), make(torch.zeros(2, 3))
    everywhere, at_root = empties(), empties() if rank == 1 else None
    whole = make(torch.zeros(2 * size, 3))
    run(dist.broadcast, copy, 3)
    run(dist.all_gather, everywhere, own)
    run(dist.all_gather_into_tensor, whole, own)
    run(dist.gather, own, at_root, 1)
    run(
        dist.scatter,
        part,
        [make(values(9 + r, 2, 3)) for r in range(size)] if rank == 2 else None,
        2,
    )
    return copy, everywhere, whole, at_root, part


@in_every_form
def scattered_sums(rank, size, run, make):
    from_list, from_tensor = make(torch.zeros(3)), make(torch.zeros(2, 3))
    run(dist.reduce_scatter, from_list, [make(values(rank * size + r, 3)) for r in range(size)])
    run(dist.reduce_scatter_tensor, from_tensor, make(values(rank, 2 * size, 3)), ReduceOp.MAX)
    return from_list, from_tensor


@in_every_form
def all_to_all(rank, size, run, make):
    even = make(torch.zeros(2 * size, 2))
    run(dist.all_to_all_single, even, make(values(rank, 2 * size, 2)))
    sent = [(rank + 2 * r) % 3 for r in range(size)]
    received = [(r + 2 * rank) % 3 for r in range(size)]
    uneven = make(torch.zeros(sum(received), 2))
    run(dist.all_to_all_single, uneven, make(values(rank, sum(sent), 2)), received, sent)
    return even, uneven


@like_gloo
def objects(rank, size):
    own = {"rank": rank, "text": "é" * 100 * rank}
    everywhere, at_root = [None] * size, [None] * size if rank == 1 else None
    copies, part, received = [own, rank], [None], [None]
    dist.all_gather_object(everywhere, own)
    dist.gather_object(own, at_root, dst=1)
    dist.broadcast_object_list(copies, src=2)
    dist.scatter_object_list(part, [[r] * r for r in range(size)] if rank == 0 else None)
    if rank % 2:
        dist.send_object_list([own], rank - 1)
    else:
        dist.recv_object_list(received, rank + 1)
    return repr((everywhere, at_root, copies, part, received))


@like_gloo
def ring(rank, size):
    left, right = torch.zeros(70_000), torch.zeros(70_000)
    before, after = (rank - 1) % size, (rank + 1) % size
    batch = [
        dist.P2POp(dist.isend, values(rank, 70_000), after),
        dist.P2POp(dist.isend, -values(rank, 70_000), before),
        dist.P2POp(dist.irecv, left, before),
        dist.P2POp(dist.irecv, right, after),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return left, right


@like_gloo
def tags_cross(rank, size):
    first, second = torch.zeros(2), torch.zeros(2)
    if rank % 2:
        for work in [dist.isend(values(tag, 2) + 10 * tag, rank - 1, tag=tag) for tag in (1, 2)]:
            work.wait()
    else:
        dist.recv(second, rank + 1, tag=2)
        dist.recv(first, rank + 1, tag=1)
    return first, second


@like_gloo
def only_the_count_of_elements_must_agree(rank, size):
    tensor = values(rank, *[(6,), (2, 3)][rank % 2])
    dist.broadcast(tensor, 0)
    return tensor


@like_gloo
def groups(rank, size):
    odd, most = dist.new_group([1, 3]), dist.new_group([0, 1, 2])
    total, copy = values(rank, 3), values(rank, 3)
    if rank % 2:
        dist.all_reduce(total, group=odd)
        dist.destroy_process_group(odd)
    if rank < 3:
        dist.broadcast(copy, 2, most)
        if torch.__version__ >= (2, 16):  # Earlier ones allow it only under Gloo's name.
            dist.monitored_barrier(most)
    return total, copy, dist.get_rank(most)


@like_gloo
def a_barrier_ends_dropped_collectives(rank, size):
    tensors = [values(rank, 4), values(rank, 2, 2).T]
    for tensor in tensors:
        dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    return [tensor.clone() for tensor in tensors]


@like_gloo
def futures_and_polling(rank, size):
    future = dist.all_reduce(values(rank, 2), async_op=True).get_future()
    polled = values(rank, 3)
    work = dist.all_reduce(polled, async_op=True)
    while not work.is_completed():
        pass
    return future.then(lambda done: done.value()[0] * 2).wait(), polled


@like_gloo
def functional_collectives(rank, size):
    world, own = dist.group.WORLD, values(rank, size, 2)
    results = [
        functional.all_reduce(own, "sum", world),
        functional.all_gather_tensor(own, 1, world),
        functional.reduce_scatter_tensor(own, "sum", 0, world),
        functional.all_to_all_single(own, None, None, world),
        *functional.all_reduce_coalesced([own, own[0]], "max", world),
    ]
    dist.all_reduce(results[0])
    return [result + 0 for result in results]


@like_gloo
def the_groups_own_methods(rank, size):
    world, tensors = dist.group.WORLD, [values(rank, 1, 2) + rank for _ in range(4)]
    gathered = [torch.zeros(1, 2) for _ in range(size)]
    world.allreduce(tensors[0]).wait()
    world.allreduce([tensors[1]], ReduceOp.MAX).wait()
    world.broadcast(tensors[2], 1).wait()
    world.allgather(gathered, tensors[3]).wait()
    world.reduce(tensors[3], 2, ReduceOp.MIN).wait()
    return tensors[: 4 if rank == 2 else 3], gathered


@like_gloo
def sparse(rank, size):
    tensor = torch.sparse_coo_tensor(
        [[rank, 5, 5]], values(rank, 3, 2), (7, 2), check_invariants=True
    )
    dist.all_reduce(tensor)
    return tensor.coalesce().indices(), tensor.to_dense()


@by_hand
def uneven_lists(rank, size):
    gathered = [torch.zeros(r, 2) for r in range(size)]
    dist.all_gather(gathered, values(rank, rank, 2))
    torch.testing.assert_close(gathered, [values(r, r, 2) for r in range(size)])

    total = torch.zeros(rank)
    dist.reduce_scatter(total, [values(rank, r) for r in range(size)])
    torch.testing.assert_close(total, sum(values(r, rank) for r in range(size)))

    received = [torch.zeros(r + rank) for r in range(size)]
    dist.all_to_all(received, [values(rank * size + r, rank + r) for r in range(size)])
    torch.testing.assert_close(received, [values(r * size + rank, r + rank) for r in range(size)])


@by_hand
def the_ops_that_nccl_has(rank, size):
    def reduced(tensor, op):
        dist.all_reduce(tensor, op)
        return tensor.tolist()

    assert reduced(torch.tensor([rank + 0.0]), ReduceOp.AVG) == [1.5]
    assert reduced(torch.tensor([rank, -rank]), ReduceOp.AVG) == [1, -1]
    assert reduced(torch.tensor([rank + 0.0]), dist._make_nccl_premul_sum(0.5)) == [3]
    assert reduced(torch.tensor([True, rank > 0]), ReduceOp.PRODUCT) == [True, False]


@by_hand
def in_place_and_foreign_dtypes(rank, size):
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        whole = torch.full((size,), float(rank)).to(dtype)
        dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
        assert whole.float().tolist() == [0, 1, 2, 3]
    both = torch.arange(size) + 10 * rank
    dist.all_to_all_single(both, both)
    assert both.tolist() == [rank + 10 * r for r in range(size)]


@by_hand
def a_dropped_send_frees_its_tensor_with_the_answer(rank, size):
    message, answer = torch.zeros(1), torch.zeros(1)
    for step in range(3):
        if rank % 2:
            dist.isend(message.fill_(step), rank - 1)
            dist.recv(answer, rank - 1)
            assert answer.item() == step + 1
        else:
            dist.recv(message, rank + 1)
            dist.send(message + 1, rank + 1)
