"""Times what step.cpp times, for Transformers' GPT-2 alone, under DDP and under FSDP2, on Gloo.

torchrun --nproc-per-node 2 bench/gpt/torch_step.py CONFIG SEQ SEQUENCES_PER_RANK STEPS
"""

import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel


def model_for(way: str, config: GPT2Config) -> torch.nn.Module:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config)
    if way == "dp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    if way == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    assert isinstance(model, torch.nn.Module)
    return model


def main() -> None:
    config = GPT2Config.from_json_file(sys.argv[1])
    config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False})
    config.bos_token_id = config.eos_token_id = None
    length, sequences, steps = map(int, sys.argv[2:])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    models = {way: model_for(way, config) for way in ("alone", "dp", "fsdp")}
    optimizers = {
        way: torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        for way, model in models.items()
    }
    torch.manual_seed(dist.get_rank())
    ids = torch.randint(config.vocab_size, (sequences, length))
    for _ in range(steps):
        for way, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            optimizers[way].zero_grad()
            model(ids, labels=ids).loss.backward()
            gradients = time.perf_counter() - start
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizers[way].step()
            seconds = torch.tensor([gradients, time.perf_counter() - start])
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            if dist.get_rank() == 0:
                print(way, *seconds.tolist(), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
