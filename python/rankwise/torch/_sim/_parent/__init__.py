"""The parent process of a simulation.

`_run` forks the ranks (`_children`, `_output`) and collects their outcomes. `_server` accepts their
connections, and `_world` makes each rank's calls on the library's simulator.
"""
