"""What a rank tells the checks. Ranks count in the world, and tensors appear as hashes."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankwise._core import Kind
from rankwise.torch._util._site import Site

Ranks = tuple[int, ...]
WHOLE_UP_TO = 2**16  # A `Sample` has all the elements of a tensor up to this size.


class Declaration(NamedTuple):
    """The program's statement that some ranks hold replicas of a parameter."""

    by: str  # It is "DDP", "DTensor" or "broadcast".
    ranks: Ranks
    identity: object  # It is the same for all the replicas, and for nothing else.
    site: Site | None


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layer: str  # The name of the module that holds it, or its own.
    declaration: Declaration | None
    is_sharded: bool  # It is a DTensor that is cut up.
    is_local: bool  # Its name, or DDP's list to ignore, says that it is the rank's own.
    is_norm: bool  # It belongs to a layer norm.
    is_constant: bool  # All its first values are the same.


class Values(NamedTuple):
    fingerprint: int
    sample: tuple[float, ...]  # It shows whether replicas have come closer to each other.


class Summary(NamedTuple):
    """Enough of a gradient to tell an equal one, a multiple of it and another one apart."""

    norm: float
    sample: tuple[float, ...]
    epsilon: float  # The precision of its dtype.


class Update(NamedTuple):
    """What a step did to one parameter. For `--compare`, the first three fields are `Sample`s."""

    before: Any  # It is `Values`, as is the next.
    after: Any
    gradient: Any  # A `Summary`, or None.
    state: int  # The optimizer's state before the step.
    options: dict[str, str]  # Those of its parameter group.
    reduced_over: Ranks | None  # The group of a call that reduced this very gradient in place.


class Sample(NamedTuple):
    """A tensor's values as float64. Of a large tensor, it has only some."""

    shape: tuple[int, ...]
    values: bytes


class Sums(NamedTuple):
    """Over all parts of a batch, these add up to the same however it is split."""

    elements: int
    total: float
    squares: float


@dataclass
class Iteration:
    """What a rank did between two steps."""

    sites: dict[str, Site] = field(default_factory=dict)  # By what happened there.
    inputs: list[int] = field(default_factory=list)  # The tensors of its forward passes.
    # For --compare: the tensors of each micro-batch, by the fingerprint of its first.
    input_sums: dict[int, list[Sums]] = field(default_factory=dict)
    loaded: list[int] = field(default_factory=list)  # The batches that a DataLoader gave for them.
    losses: list[int] = field(default_factory=list)
    draws_random: bool = False
    dropout_state: int | None = None  # The generators' state where a model with dropout began.
    skips_ddp: str = ""  # It is "bypass" or "no_sync" if the last forward pass did so.
    scalings: dict[Site, float] = field(default_factory=dict)  # For --compare.
    has_16_bits: bool = False  # For --compare.
    sampler_shares: int = 0  # The number of ranks among which a DistributedSampler splits the data.
    sums: set[Ranks] = field(default_factory=set)  # The groups that reduced anything.
    gradient_sums: dict[Ranks, int] = field(default_factory=dict)  # Counts of elements.
    exchanges: dict[Ranks, set[Kind]] = field(default_factory=dict)  # The calls on activations.
    tensor_parallel: Ranks | None = None  # The group that summed partial results of the batch.


class Step(NamedTuple):
    number: int  # It counts from 1, for the optimizer's oldest parameter.
    site: Site
    iteration: Iteration
    is_new_iteration: bool  # It is false for a second optimizer after the same backward pass.
    parameters: dict[int, Parameter]  # Those that no earlier step had, by the rank's own numbers.
    updates: dict[int, Update]
    elements: int  # Of the parameters, as far as this rank holds them.
    backward_passes: int  # So far.
    gradient_calls: dict[Ranks, int]  # So far.
    moved: int  # The elements so far of the calls that may have carried weights.


class End(NamedTuple):
    """The rank has finished training."""

    backward_passes: int
    values: dict[int, Values | None]  # Of the parameters that are still there.
    moved: int
    last_sizes: set[int]  # Of the reductions and broadcasts since the last step.
    averages: bool  # The program uses PyTorch's own means for local SGD.
    joins: bool  # It uses `Join`, within which ranks make different numbers of steps.


class Epoch(NamedTuple):
    """A pass over a shuffling DataLoader, other than the first one, on which a model trained."""

    site: Site
    sampler: str
    has_set_epoch: bool
    number: int
    repeats: bool  # It has the order of the pass before.
    orders: int  # The number of orders that it could have had, up to a limit.


class Share(NamedTuple):
    """The samples of the first whole pass over a DataLoader on which a model trained."""

    site: Site
    samples: frozenset[int]


class Action(enum.Enum):
    READ = "read"
    WRITE = "written"
    APPEND = "appended to"
    REMOVE = "removed"
    MOVE = "renamed"
    REPLACE = "renamed into place"
    ASK = "looked for"
    LIST = "listed"  # The path is that of a folder, with a slash at its end.
    FIND = "found"
    AWAIT = "polled for"
    LOCK = "locked"


class FileAccess(NamedTuple):
    path: str
    action: Action
    site: Site
    is_folder: bool = False
    is_new: bool = False  # Nothing had that path.
    expects_failure: bool = False  # The code handles a missing file.
    locks: frozenset[str] = frozenset()  # Those that the rank holds.


class Enter(NamedTuple):
    """The rank enters a function of the user's. Each of its lines is then an int, and 0 its end."""

    file: str
    name: str


class MadeCall(NamedTuple):
    ranks: Ranks  # For a transfer, its sender and its receiver.
    kind: Kind  # It is SEND for both ends of a transfer.
    elements: int  # It is 0 where the members need not agree.
