"""The process of a simulated rank.

`_process` runs the program, after `_patches` has made its groups simulated ones (`_group`,
`_endpoint`). `_member` holds the process's state, and `_remote` hands its calls to the parent.
`_in_flight` and `_race_check` find accesses to the tensors of calls that have not ended.
"""
