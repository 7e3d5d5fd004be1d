"""Trains Llama 3 8B on random tokens under FSDP2. It is an ordinary script for torchrun:

torchrun --nnodes 128 --nproc-per-node 8 llama.py
rankwise simulate -n 1024 --device meta --play 0 llama.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

HIDDEN, FFN, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 4096, 14336, 32, 8, 128, 128256


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return (x * angles.cos() + torch.cat((-high, low), dim=-1) * angles.sin()).type_as(x)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias=False)
        self.out = nn.Linear(HEADS * HEAD_SIZE, HIDDEN, bias=False)
        self.gate_and_up = nn.Linear(HIDDEN, 2 * FFN, bias=False)
        self.down = nn.Linear(FFN, HIDDEN, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_SIZE))
        q, k, v = (part.transpose(1, 2) for part in heads.split([HEADS, KV_HEADS, KV_HEADS], 2))
        q, k = rotate(q, angles), rotate(k, angles)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)  # type: ignore[no-any-return]


class Llama(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        rates = 5e5 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device="cuda").repeat(2)
        angles = torch.outer(torch.arange(tokens.shape[1], device="cuda"), rates)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(x)  # type: ignore[no-any-return]


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains Llama 3 8B under FSDP2.")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--seq", type=int, default=8192)
    parser.add_argument("--batch", type=int, default=1, help="the sequences of each rank")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="compile the layers and the loss")
    options = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    with torch.device("meta"):
        model = Llama(options.layers)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for layer in model.layers:
        layer.compile(disable=not options.compile)
    for module in (model.embedding, *model.layers, model.head, model):
        fully_shard(module, mp_policy=policy)
    model.to_empty(device="cuda")
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.dim() == 1), std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    compute_loss = torch.compile(loss_of, disable=not options.compile)

    for step in range(options.steps):
        start = time.perf_counter()
        tokens = torch.randint(VOCABULARY, (options.batch, options.seq + 1), device="cuda")
        loss = compute_loss(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        value, seconds = loss.item(), time.perf_counter() - start
        if dist.get_rank() == 0:
            peak = torch.cuda.max_memory_allocated() / 2**30
            print(f"step {step}: loss {value:.2f}, {seconds:.3f} s, {peak:.1f} GiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
