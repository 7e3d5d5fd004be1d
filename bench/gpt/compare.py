"""Compares the time that parallelism adds to train_gpt's step with what it adds to PyTorch's.

python bench/gpt/compare.py build/release/bin

It prints a Markdown table. Each process has one thread that computes, and the same batch.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WARM_UP = 2
SIZES = "n_layer", "n_embd", "n_head", "n_positions", "vocab_size"
# The sizes, and then the tokens in a sequence, the sequences on each rank, and the steps.
MODELS = {
    "tiny": ((4, 64, 4, 64, 256), (64, 2, 300)),
    "distilgpt2": ((6, 768, 12, 1024, 50257), (32, 1, 22)),
}

Times = dict[str, list[tuple[float, float]]]


def times_of(*command: object) -> Times:
    """Returns the milliseconds of the gradients and of the whole step, for each way and step."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(list(map(str, command)), text=True, env=environment)
    times: Times = {}
    for way, gradients, step in map(str.split, output.splitlines()):
        times.setdefault(way, []).append((1e3 * float(gradients), 1e3 * float(step)))
    return {way: steps[WARM_UP:] for way, steps in times.items()}


def step(times: Times, way: str) -> float:
    return statistics.median(whole for _, whole in times[way])


def added(times: Times, way: str) -> float:
    """It leaves out the optimizer, whose work sharding divides."""
    pairs = zip(times[way], times["alone"], strict=True)
    return statistics.median(parallel[0] - alone[0] for parallel, alone in pairs)


def main() -> None:
    programs = Path(sys.argv[1])
    torchrun = sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"
    script = Path(__file__).with_name("torch_step.py")
    print("| Model | Processes | Kind | Our step | PyTorch's | We add | PyTorch adds | Ratio |")
    print("|---" * 8 + "|")
    for name, (sizes, arguments) in MODELS.items():
        with tempfile.NamedTemporaryFile("w") as config:
            json.dump(dict(zip(SIZES, sizes, strict=True)), config)
            config.flush()
            for size in 1, 2:
                launcher = programs / "rankwise", "run", "-n", size, "--"
                ours = times_of(*launcher, programs / "bench_gpt", config.name, *arguments)
                theirs = times_of(
                    *torchrun, "--nproc-per-node", size, script, config.name, *arguments
                )
                for way, kind in ("dp", "Replicated"), ("fsdp", "Sharded"):
                    figures = [f(times, way) for f in (step, added) for times in (ours, theirs)]
                    cells = " | ".join(f"{ms:.{2 if abs(ms) < 100 else 0}f} ms" for ms in figures)
                    ratio = figures[2] / figures[3]
                    print(f"| {name} | {size} | {kind} | {cells} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
