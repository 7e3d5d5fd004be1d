"""Reads a sum before its all_reduce has ended. On GPUs, that may give a wrong norm:

rankwise simulate -n 2 --device virtual missing_wait.py
"""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
gradient = torch.ones(1024, device="cuda")
work = dist.all_reduce(gradient, async_op=True)
print(gradient.norm().item())  # The mistake: work.wait() must come first.
