"""Runs PyTorch's operators as kernels of a virtual GPU.

`_dispatch` sees each operator. It has the values computed on the host (`_kernels`), asks for the
kernel's time (`_costs`, `_fusion`), and queues the kernel with its accesses (`_operands`).
"""
