"""Makes `torch.cuda` work on virtual GPUs, within a process of a simulation.

To PyTorch's C++, every tensor is on the host. A tensor is on a GPU if its storage has a block of
that GPU's memory (`_allocation/`), and Python's view of it says so (`_api/`). A dispatch mode sees
each operator (`_operators/`). It computes the values at once, places the results, and queues a
kernel (`_commands`) for the library's virtual GPU in the parent, which finds the races and lays out
the kernels' times. Under the device "meta", large tensors have no values (`_meta/`).
"""

from rankwise.torch._sim._rank._member import Member

from . import _calls, _commands, _prediction
from ._allocation import _memory
from ._api import _autocast, _backward, _properties, _runtime, _storages, _tensors
from ._meta import _checkpoints, _clocks, _values
from ._operators import _attention, _costs, _cuda_code, _decompositions, _dispatch, _fusion


def install(member: Member) -> None:
    _properties.install(member.settings.cluster)
    _costs.install(member.settings.cluster)
    _commands.install(member, _costs.model)
    _memory.install(member, _properties.gpu.memory)
    _runtime.install()
    _tensors.install()
    _storages.install()
    _autocast.install()
    _attention.install()
    _decompositions.install()
    _backward.install(at_end=_fusion.end_chain)
    _cuda_code.install()
    _fusion.install()
    _calls.install(member)
    _prediction.install()
    if not member.settings.has_values:
        _values.install()
        _clocks.install()
        _checkpoints.install()
    _dispatch.install()
