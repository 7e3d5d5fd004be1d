"""The simulator for PyTorch programs. Each rank is a process, and the parent simulates the cluster.

`_simulation` is the entry point. The code in `_parent/` runs in the process that calls it, and the
code in `_rank/` runs in the ranks' processes. Both sides use the other modules of this folder.
"""
