"""What capture saw, as frozen records of plain data. They are internal, and no stored format.

An array may still be on its way from a GPU when its event is made. It is complete by the time that
a check reads it. Arrays keep the dtype of their tensors, and a scalar is an array too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bitproof.audit.layout import Peers, Region, Stage, Weight
from bitproof.oracle.modes import Mode
from bitproof.oracle.operand import BlockKind

Array = NDArray[Any]
Phase = Literal["forward", "backward", "optimizer"]
Role = Literal["y", "dgrad", "wgrad"]


class Event:
    """The base of all that capture sends. The other classes here are parts of events."""


# The run as a whole


@dataclass(frozen=True)
class Joined(Event):
    """This process is one rank of several."""

    rank: int
    world: int


@dataclass(frozen=True)
class StepBegan(Event):
    step: int
    follows: bool = True  # the step before it was watched
    watched: bool = True  # otherwise only what the run loads is


@dataclass(frozen=True)
class StepEnded(Event):
    device: str
    precisions: Mapping[str, tuple[str, int]]  # each parameter's dtype and size
    complete: bool = True  # an optimizer has stepped. Otherwise the run or the audit gave up


@dataclass(frozen=True)
class Noticed(Event):
    """The script did something that gets a warning, whatever the values are."""

    warning: str
    subject: str = ""


@dataclass(frozen=True)
class Unread(Event):
    """Something ran that the audit cannot judge."""

    kind: Literal["gemm", "layer", "kernel", "update", "backward", "attention", "compiled"]
    subject: str
    reason: str
    variant: str = ""  # tells several cases of one subject apart
    hides_scales: bool = False  # it may quantize, and no other case would show a wrong scale


@dataclass(frozen=True)
class Hidden(Event):
    """Something hides the backward passes of this step, so its gradients cannot be judged."""

    subject: str
    reason: str


# Samples


@dataclass(frozen=True)
class Sample:
    """Two grids of a tensor's elements. The first is the same in every step, and the second moves.

    The grids depend on the whole tensor's shape, so all ranks sample the same elements.
    """

    values: Array  # [2, rows, columns]
    held: Array  # where `values` means anything. Other ranks hold the rest
    share: float = 1.0  # below 1 if this is a summand that other ranks hold too
    # A few sums of all held elements, with random signs. It adds up over passes and over shards.
    sketch: Array | None = None
    shard: str = ""
    whole: bool = True  # it is of a plain tensor, and not of one rank's part of a larger one
    fraction: float = 1.0  # of the elements, that this rank holds

    @property
    def is_finite(self) -> bool:
        """Of all held elements if there is a sketch, and else of the sampled ones."""
        parts = self.values[self.held], 0 if self.sketch is None else self.sketch
        return all(np.isfinite(part).all() for part in parts)

    def dense(self) -> Array:
        """Both grids as one float64 vector, with NaN for what is not held."""
        return np.where(self.held, self.values.astype(np.float64) * self.share, np.nan).ravel()

    def steady(self) -> Array:
        """The same, with NaN for the moving grid too. It can be compared with another step's."""
        dense = self.dense()
        dense[len(dense) // 2 :] = np.nan
        return dense


def same(a: Array | None, b: Array | None, tolerance: float = 0) -> bool:
    """Whether two dense samples agree on the elements that both hold, and there are some."""
    if a is None or b is None or a.shape != b.shape:
        return False
    both = np.isfinite(a) & np.isfinite(b)
    return bool(both.any() and (np.abs(a[both] - b[both]) <= tolerance * np.abs(b[both])).all())


@dataclass(frozen=True)
class Rows:
    """Some rows of a matrix [length, depth]. One-byte elements come as their codes."""

    values: Array
    element: str
    length: int
    depth: int
    scale: Array | None = None  # decodes them: one factor, or one for each row
    blocks: Array | None = None  # decodes each block of a row, as floats or as codes
    block: tuple[int, BlockKind] = (0, "fp32")  # its width, and the kind of its scale


# GEMMs


@dataclass(frozen=True)
class Product:
    """A sample of `result = alpha * left @ right^T + beta * added`."""

    left: Rows
    right: Rows
    result: Array  # where the rows of the two sides cross
    places: tuple[Array, Array]  # the indices of those rows
    added: Array | None = None
    group: int | None = None  # in a batched or grouped GEMM
    # The rows and columns of each side that `Matrices` samples of a weight with its shape.
    steady: tuple[tuple[Rows, Array], ...] = ()


@dataclass(frozen=True)
class Gemm(Event):
    site: str
    operator: str
    phase: Phase
    products: tuple[Product, ...]
    mode: Mode
    alpha: float = 1.0
    beta: float = 1.0
    simulated: bool = False
    float32_as: str | None = None  # "tf32" or "bf16", if torch may round float32 operands
    weights: tuple[Weight, ...] = ()  # those of its module that have the shape of an operand


@dataclass(frozen=True)
class Flops(Event):
    """The work of all GEMM calls, sampled or not."""

    # By linear layer, which may be empty, by phase, and by the stored types of the two operands.
    counts: Mapping[tuple[str, Phase, str, str], int]


@dataclass(frozen=True)
class Matrices(Event):
    """The weights that a GEMM outside a linear layer may read. 3-D weights give a few experts."""

    samples: tuple[tuple[Weight, int, Sample], ...]  # each with the number of its expert


# Linear layers


@dataclass(frozen=True)
class Layer:
    name: str
    weight: Weight
    stock: bool = False  # it has the forward pass of nn.Linear
    declared: bool = False  # an adapter knows it to be linear


@dataclass(frozen=True)
class LayerCalled(Event):
    layer: Layer


@dataclass(frozen=True)
class Source:
    """Rows of a layer's input, weight or output gradient, as one side of left @ right^T."""

    rows: Rows
    size: Array | None = None  # the whole tensor's amax and root mean square
    # If `rows` are from the forward pass: the same rows and then some more, read in backward.
    later: Rows | None = None


@dataclass(frozen=True)
class Cast(Event):
    """An extension has quantized a tensor. These are the same rows of both."""

    site: str
    number: int  # within its call
    in_backward: bool
    source: Source
    codes: Rows


@dataclass(frozen=True)
class Candidate:
    """The operands of a GEMM that ran in the layer, in all the rows of the layer's sources."""

    left: Rows
    right: Rows
    mode: Mode
    steady: Rows | None = None  # the rows of `right` that `LayerResult.steady` has of the weight


@dataclass(frozen=True)
class Summed:
    """Marks a result that is the sum of the products of several ranks."""

    peers: Peers
    turn: int  # it tells the calls of one step apart
    held: Array  # the sampled rows of the sum that this rank gets


@dataclass(frozen=True)
class Summand(Event):
    """This rank's part of such a sum, and what it got of the whole."""

    layer: str
    role: Role
    summed: Summed
    part: Array
    total: Array
    slack: float = 0.0  # of the norm of `part`, if that was computed from the layer's inputs
    bias: Array | None = None  # that is added to the sum
    bias_returned: bool = False


@dataclass(frozen=True)
class LayerResult(Event):
    """y, dgrad or wgrad of one call. It should be `left @ right^T + bias`."""

    layer: Layer
    call: int
    role: Role
    left: Source
    right: Source
    result: Array
    bias: Array | None = None
    bias_returned: bool = False  # the layer returns several tensors, and its bias may be one
    candidates: tuple[Candidate, ...] = ()
    other_operands: tuple[Rows, ...] = ()  # of a GEMM in the layer that has another shape
    steady: Rows | None = None  # rows of the weight that are the same in every step
    differentiated: Array | None = None  # the values whose gradient `result` is
    nonlinear: tuple[str, ...] = ()  # autograd nodes that lead to y, and are no linear maps
    # A collective in the call moved a tensor with the size of the left side, or of the result.
    exchanged: bool = False
    summed: Summed | None = None


@dataclass(frozen=True)
class BiasGradient(Event):
    """It should be the sum of y's gradient over the tokens."""

    layer: Layer
    call: int
    result: Array
    sums: Array  # of each column of y's gradient
    norms: Array  # likewise


@dataclass(frozen=True)
class Gathered(Event):
    """A weight that was gathered as codes, and this rank's shard of it."""

    weight: Weight
    rows: Rows  # those of the steady grid
    columns: Array  # likewise
    shard: Sample | None
    dtype: np.dtype  # that the layer computes in
    encoding_scale: Array | None = None  # torchao's


# Backward passes


@dataclass(frozen=True)
class Extremes(Event):
    """The least and the greatest element of activations and their gradients, in order of time."""

    makers: tuple[tuple[str, Phase], ...]  # the module that computed each. Empty outside a model
    values: Array  # [len(makers), 2]


@dataclass(frozen=True)
class PassBegan(Event):
    number: int
    value: Array | None = None  # of the loss. None if there is none, or if it has been freed
    from_loss: bool = False  # it starts from a scalar
    terms: int = 1  # how many elements the loss's own reduction adds up; 1 if it averages them
    shape: tuple[int, ...] = ()  # of what it reduces
    known: bool = True  # false if the reduction is hidden, as in compiled code
    scaler: bool = False  # torch's GradScaler multiplied this loss
    seeds: tuple[Array, Array] | None = None  # of an earlier pass from the same node, and its own
    other_leaves: bool = False  # it also gives the gradient of something that is no parameter
    returns: bool = False  # it returns its gradients, as `autograd.grad` does
    trial: bool = False  # the run has no optimizer yet
    weights: tuple[Sample, ...] = ()  # a few of those that it reaches


@dataclass(frozen=True)
class LossGradient(Event):
    """The gradient of one of the scalars between the loss's reduction and the root."""

    number: int
    value: Array
    reduces: bool  # this scalar is the result of the reduction


@dataclass(frozen=True)
class Term(Event):
    """What one backward pass made for one weight."""

    number: int
    weight: Weight
    values: Sample | None  # None if it cannot be read
    found: Sample | None = None  # the gradient that was already there
    read: Sample | None = None  # the weight, as the pass computed with it
    read_element: str = "fp32"
    is_matrix: bool = False  # a GEMM or an opaque function reads it
    fused: bool = False  # a GEMM has put it into the gradient by itself
    before: Sample | None = None  # what that GEMM added it to, which `values` then includes


@dataclass(frozen=True)
class FusedTerm(Event):
    """A layer's call gave autograd no weight gradient, so it adds that somewhere by itself."""

    number: int
    weight: Weight
    sides: tuple[tuple[Source, Source], ...]  # of each grid of the weight's sample
    held: Array


@dataclass(frozen=True)
class PassEnded(Event):
    number: int
    crosses_ranks: bool = False  # activations or their gradients went to other ranks
    stage: Stage | None = None
    regions: Mapping[str, Region] = field(default_factory=dict)  # by weight
    reduced: Mapping[str, Sample] = field(default_factory=dict)  # where the layout has a divisor
    withheld: frozenset[str] = frozenset()  # gathered weights whose shards have no gradient yet


@dataclass(frozen=True)
class PassesDropped(Event):
    """The passes since the last `Gradients` belong to no step, as in a line search."""


# Optimizers


@dataclass(frozen=True)
class Clipping:
    """One call of torch's own clipping, on a sample of this rank's part of one gradient."""

    before: Sample
    after: Sample
    max_norm: Array
    total: Array | None = None  # the norm that it was given, at the full level
    sums: Array | None = None  # of this rank's part: of sizes, of squares, and the largest size
    count: int = 0  # of the gradients in the call


@dataclass(frozen=True)
class Gradient:
    """One weight, and the gradient that reached the optimizer for it."""

    weight: Weight
    value: Sample | None  # of the weight. None if it cannot be read
    turn: int = 0  # chooses the moving grid of all of this weight's samples since its last step
    master: Sample | None = None
    present: bool = False  # the optimizer found a gradient
    gradient: Sample | None = None
    partial: bool = False  # ranks still have to add it up
    # Over all that this rank holds: the amax, how many elements have it, the sum of squares, and
    # the sum of the squared sums of the rows.
    totals: Array | None = None
    smallest: float = 0.0  # the least positive value of its dtype
    clips: tuple[Clipping, ...] = ()
    after_clips: Sample | None = None  # the clipped tensor's sample, now

    @property
    def is_finite(self) -> bool:
        return self.gradient is None or self.gradient.is_finite


@dataclass(frozen=True)
class Gradients(Event):
    """Before an optimizer's step. With no optimizer, weights that get gradients and have none."""

    optimizer: str | None
    gradients: tuple[Gradient, ...]
    whole: bool = True  # every pass since its last step was watched
    loss_scale: Array | None = None  # that a fused kernel takes out by itself


@dataclass(frozen=True)
class State:
    """A sample of this rank's part of one tensor of an optimizer, and of its moments."""

    samples: Mapping[str, Sample]  # by torch's names, and the tensor itself as "weight"
    count: Array | None  # of steps
    exists: bool  # the optimizer keeps something for it
    scales: Mapping[str, Array] = field(default_factory=dict)  # of samples that are stored scaled
    scalars: Mapping[str, Array] = field(default_factory=dict)
    has_more: bool = False  # it keeps other tensors too, such as the errors of its roundings


@dataclass(frozen=True)
class Update:
    weight: Weight  # the stepped tensor is this weight, or holds its master
    settings: Mapping[str, Any]  # of its group
    before: State | None  # None if it cannot be read
    after: State | None
    gradient: Sample | None
    size: int = 0
    present: bool = True  # the optimizer found a gradient
    partial: bool = False
    reached: bool = True  # a backward pass made a gradient for it since its last step
    trainable: bool = True
    group_has_state: bool = False
    on_cpu: bool = True
    extremes: Array | None = None  # of the whole tensor, after the step
    left: Sample | None = None  # the weight's gradient after the step

    @property
    def name(self) -> str:
        return self.weight.name


@dataclass(frozen=True)
class Updates(Event):
    """One step of one optimizer."""

    optimizer: str  # numbered, if several have one class
    classes: tuple[str, ...]  # its own name, and then those of its bases
    updates: tuple[Update, ...]
    base: str | None = None  # the class of torch's that it derives from
    stock: bool = False  # it has that class's own step, or that of Transformer Engine's Adam
    hooked: bool = False
    wraps: bool = False  # it has called the step of another optimizer
    finding: str | None = None  # the known fault that counts a dummy step for it
    first: bool = False  # it was made under watch, and has taken no real step before
    loaded: bool = False  # the run has loaded its state since its last step
    weights_loaded: bool = False  # and likewise a model's
    loss_scale: Array | None = None


@dataclass(frozen=True)
class Idle(Event):
    """An optimizer whose weights got gradients, and that took none of the watched steps."""

    optimizer: str
    weights: tuple[Weight, ...]


# Building and loading


@dataclass(frozen=True)
class Thawed(Event):
    """A trained parameter took the place of a frozen one."""

    name: str
    frozen: Sample
    now: Sample
    same_place: bool  # in the same module or the same memory, and not in a module that replaced it


@dataclass(frozen=True)
class Tie(Event):
    """Two trained parameters that were once the same."""

    names: tuple[str, str]
    samples: tuple[Sample | None, Sample | None]
    kept: bool
    finding: str | None = None  # the known fault that unties such parameters
    assigned: bool = True  # some code has given one of them a parameter since they were tied


@dataclass(frozen=True)
class StateDict:
    """A sample of an optimizer's state dict."""

    count: int  # of parameters
    samples: Mapping[tuple[int, str], Sample | None]  # by parameter and by the state's name
    source: str = ""
    weights: tuple[Sample | None, ...] | None = None  # at the time, if this process made it
    sizes: tuple[int, ...] = ()
    indexed: bool = False  # its parameters are numbered in order


@dataclass(frozen=True)
class LoadedWeight:
    name: str
    given: Sample
    before: Sample | None
    now: Sample
    skipped_as: str | None  # its name in the file, if a lenient load passed it over


@dataclass(frozen=True)
class Schedule:
    """The learning rate of an optimizer's first group, at its first step after a load."""

    loaded: float
    initial: float  # that the schedule of the saved run began with
    now: float
    scheduled: tuple[float, ...]  # by each of its schedulers
    count: int  # the most steps that one of those has taken


@dataclass(frozen=True)
class LoadedOptimizer:
    name: str
    given: StateDict | None  # None if nothing was loaded into it
    now: StateDict
    schedule: Schedule | None = None
    matrices: Mapping[int, Sample] = field(default_factory=dict)  # some of its weights, by index


@dataclass(frozen=True)
class Resumed(Event):
    """What was loaded since the last step, and what the next one starts from."""

    step: int
    stepping: bool  # false if the run has ended
    weights: tuple[LoadedWeight, ...] = ()
    optimizers: tuple[LoadedOptimizer, ...] = ()
    saved: tuple[StateDict, ...] = ()  # that this process made, or read from files
    loaded: tuple[StateDict, ...] = ()  # into any optimizer
    moments_in_files: frozenset[str] = frozenset()
    requested: frozenset[str] = frozenset()  # names that a distributed checkpoint was asked for
    others_in_files: frozenset[str] = frozenset()  # "schedule" and "scale", if a file has them
    has_fresh_scale: bool = False  # the run has a loss scaler that has loaded nothing
