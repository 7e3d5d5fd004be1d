"""Fine-tunes distilgpt2 for a few steps under FSDP2. It is an ordinary script for torchrun:

    torchrun --nproc-per-node 4 finetune.py
    rankwise simulate -n 4 finetune.py --check
    rankwise simulate -n 4 --device virtual finetune.py

distilbert/distilgpt2 is Hugging Face's, under the Apache License 2.0.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQUENCES, TOKENS = 8, 12
TEXT = (
    "Each rank holds a share of every layer. Before a layer runs, the ranks gather its weights, "
    "and afterwards they let them go. In the backward pass they gather them once more, and each "
    "keeps the mean of its own share of the gradients. No rank ever steps the whole model. "
    "The losses are still those of one process that sees the whole batch, but for the order in "
    "which the sums are taken. A simulated cluster shows this on a laptop, in a few seconds, "
    "before anyone has paid for a single hour on a real one."
)


def train(model: torch.nn.Module, batch: torch.Tensor, steps: int) -> torch.Tensor:
    model.eval()  # No dropout, whose masks would depend on how the batch is shared.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for _ in range(steps):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a GPT-2 under FSDP2.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--backend", help="by default nccl with a GPU for each rank, and else gloo")
    parser.add_argument("--check", action="store_true", help="also train in one process")
    options = parser.parse_args()

    device = "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = "cuda"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(options.backend or ("nccl" if device == "cuda" else "gloo"))
    rank, size = dist.get_rank(), dist.get_world_size()
    if SEQUENCES % size:
        parser.error(f"{size} ranks cannot share {SEQUENCES} sequences evenly")
    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT).input_ids
    batch = torch.tensor(tokens[: SEQUENCES * TOKENS], device=device).view(SEQUENCES, TOKENS)

    model = AutoModelForCausalLM.from_pretrained(options.model)
    mesh = init_device_mesh(device, (size,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    losses = train(model, batch.chunk(size)[rank], options.steps)
    dist.all_reduce(losses)
    losses /= size
    dist.destroy_process_group()

    if rank == 0 and options.check:
        alone = train(
            AutoModelForCausalLM.from_pretrained(options.model), batch.cpu(), options.steps
        )
        for step in range(options.steps):
            print(f"step {step}  loss {losses[step]:.6f}  alone {alone[step]:.6f}")
        torch.testing.assert_close(losses.cpu(), alone, rtol=1e-4, atol=0)
    elif rank == 0:
        print("losses", *(f"{loss:.6f}" for loss in losses))


if __name__ == "__main__":
    main()
