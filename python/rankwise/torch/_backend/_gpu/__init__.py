"""The calls on CUDA tensors.

`_routes` decides whether they run on NCCL or go through the host. `_gpu_calls` makes those on NCCL,
and `_synchronize` has `torch.cuda.synchronize()` wait for both kinds. Only `_cuda` uses streams and
GPU memory, so tests can replace it. Virtual GPUs use `_gpu_calls` too.
"""
