"""The memory of virtual GPUs.

`_memory` gives each storage on a GPU a block. `_allocator` counts the blocks as PyTorch's caching
allocator would, `_workspaces` adds those of CUDA's libraries, and `_out_of_memory` words the error.
"""
