"""What takes the place of PyTorch's interface to CUDA.

That is the runtime, streams, events, graphs and generators, the devices of tensors and storages,
and the rules that autocast and the backward pass have on CUDA.
"""
