"""Fits a linear model under DDP, on CUDA and NCCL. It is an ordinary script for torchrun:

torchrun --nproc-per-node 4 ddp.py
rankwise simulate -n 4 --device virtual ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = DDP(torch.nn.Linear(8, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

losses = []
for _ in range(20):
    x = torch.randn(64, 8).cuda()
    loss = (model(x) - x.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"on {torch.cuda.get_device_name()}, loss {losses[0]:.2f} -> {losses[-1]:.2f}")
dist.destroy_process_group()
