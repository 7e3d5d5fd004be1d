"""Compares the backend "rankwise" with "gloo", within the same processes.

torchrun --nproc-per-node 2 bench/pytorch.py

It prints a Markdown table. A cell holds Gloo's time over ours, and then our time.
"""

import functools
import statistics
import time
from collections.abc import Callable

import rankwise.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RUNS = 11
RUN_SECONDS = 0.05
SIZES = {"8 B": 8, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}
WIDTHS = (256, 1536)


def seconds_for(work: Callable[[], object], repeats: int) -> float:
    """For one call, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    took = torch.tensor((time.perf_counter() - start) / repeats)
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return took.item()


def compare(ours: Callable[[], object], gloo: Callable[[], object]) -> str:
    """Lets the two take turns, and returns their cell of the table."""
    repeats = [max(1, round(RUN_SECONDS / seconds_for(work, 3))) for work in (ours, gloo)]
    runs = [(seconds_for(ours, repeats[0]), seconds_for(gloo, repeats[1])) for _ in range(RUNS)]
    speed_up = statistics.median(theirs / own for own, theirs in runs)
    microseconds = statistics.median(own for own, _ in runs) * 1e6
    return f"{speed_up:.2f} ({microseconds:.{1 if microseconds < 100 else 0}f} µs)"


def ddp_step(group: dist.ProcessGroup | None, width: int) -> Callable[[], None]:
    layers = (torch.nn.Linear(width, width) for _ in range(8))
    model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    dist.init_process_group("rankwise")
    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup)
    groups = None, gloo
    size = dist.get_world_size()
    cells = []
    for nbytes in SIZES.values():
        data = torch.empty(nbytes // 4)
        calls = [functools.partial(dist.all_reduce, data, group=group) for group in groups]
        for call in calls:
            data.fill_(dist.get_rank())
            call()
            assert bool((data == size * (size - 1) // 2).all())
        data.zero_()
        cells.append(compare(*calls))
    cells += [compare(*(ddp_step(group, width) for group in groups)) for width in WIDTHS]
    if dist.get_rank() == 0:
        titles = ["Ranks", *SIZES, *(f"DDP step, {width} wide" for width in WIDTHS)]
        print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
        print(f"| {size} | {' | '.join(cells)} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
