"""The events of the laws in `capture.laws`. A label is the name of the module where it happened."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from bitproof.audit.events import Array, Event, Sample
from bitproof.audit.events import Source as Lines

# What must not reach a token: later ones, an earlier document of its row, or padding.
Source = Literal["later", "document", "padding"]
LOSS = "loss"  # the label of logits that are seen only as the input of cross entropy


# Backward passes


@dataclass(frozen=True)
class AdjointInput:
    """For each direction v of one input of a Function, the sums of `tangents.products`."""

    name: str
    expected: Array  # <dy, J·v>
    claimed: Array | None  # <dx, v>. None if the backward pass returns no gradient for it
    noise: Array | None = None  # the variance of `expected`, if that is from a difference quotient
    moves: bool = True  # some output depends on it smoothly
    needs_gradient: bool = True  # it is the first input, or a weight


@dataclass(frozen=True)
class Adjoint(Event):
    label: str
    function: str
    inputs: tuple[AdjointInput, ...]
    unit: float  # the relative error of one rounding in its arithmetic
    quantizes: bool = False  # it casts to FP8
    has_steps: bool = False  # it rounds in another way
    is_identity: bool = False  # its forward pass only hands inputs on
    communicates: bool = False  # in its backward pass


@dataclass(frozen=True)
class Applied(Event):
    """A Function was given x and a weight, and its result has the shape of their product."""

    label: str  # of the weight's layer
    function: str
    x: Lines
    weights: tuple[Lines, ...]  # as [out, in]. A square one may lie either way
    result: Array
    biases: tuple[Array, ...]  # its vectors that could be one
    numbers: tuple[float, ...]  # among its arguments
    means: tuple[Array, ...]  # of the other tensors that it takes and returns
    quantizes: bool = False  # it casts to FP8
    is_hidden: bool = False  # it has a kernel that torch does not see
    in_layer: bool = False  # the layer's own forward pass calls it
    is_stock: bool = False  # the layer has the forward pass of nn.Linear


@dataclass(frozen=True)
class Severed(Event):
    """A layer's input needs a gradient, and its output has no graph."""

    label: str


@dataclass(frozen=True)
class Escaped(Event):
    """A module computed a tensor under reentrant checkpointing, and another has used it since."""

    label: str
    reader: str


@dataclass(frozen=True)
class Overwrite(Event):
    """A gradient that another node has yet to read, before and after a Function's backward pass."""

    label: str
    function: str
    before: Sample
    after: Sample


@dataclass(frozen=True)
class LongSum(Event):
    """Some of a gradient that a kernel has added up over tokens, and the same sum in float32."""

    operator: str
    result: Array
    exact: Array


@dataclass(frozen=True)
class Computed(Event):
    """A module's first input or output, under activation checkpointing."""

    label: str
    module: int  # the same in one step
    role: str
    sums: Array
    element: str
    again: bool


@dataclass(frozen=True)
class Diverged(Event):
    """Activation checkpointing runs a module again, and not as the forward pass did."""

    label: str
    how: str


@dataclass(frozen=True)
class Threefold:
    """The same sums of one tensor: compiled, eager, and eager from inputs one rounding away."""

    name: str
    compiled: Array
    eager: Array
    jittered: Array


@dataclass(frozen=True)
class Replayed(Event):
    label: str
    tensors: tuple[Threefold, ...]
    unit: float


# Attention, tokens and data


@dataclass(frozen=True)
class Head(Event):
    """Some rows of one head, in a fused attention kernel's forward or backward pass."""

    label: str
    rows: Array
    operands: Mapping[str, Array]  # q, k, v and any mask. In backward also dy, out and lse
    results: Mapping[str, Array]  # y, or dq. With all rows also dk and dv
    scale: float
    causal: bool
    may_use_tf32: bool = False


@dataclass(frozen=True)
class Window:
    """How many tokens a query of one attention may see, with its own."""

    label: str
    size: int
    is_exact: bool = False  # its library declares it. Another may keep a size in layers with none


@dataclass(frozen=True)
class Read:
    """The tokens [batch, length] that an embedding read."""

    ids: Array
    # For each attention over them, whether each position can see the next one.
    sees_next: tuple[tuple[str, Array], ...] = ()
    # For each that has a window, whether each later position can see just beyond that.
    sees_beyond: tuple[tuple[Window, Array], ...] = ()


@dataclass(frozen=True)
class Labels(Event):
    """From the gradient of what may be logits."""

    label: str
    texts: tuple[Read, ...]
    largest: Array  # in each row, where the element with the largest size is
    share: Array  # its share of the row's sizes. It is a half for cross entropy, and NaN for zeros


@dataclass(frozen=True)
class TokenWeights(Event):
    """Of one cross entropy. A fused one shows only how many tokens have a label."""

    number: int  # of the pass
    weights: Array | None
    count: Array | None = None


@dataclass(frozen=True)
class TwoSoftmaxes(Event):
    """The log-softmax of a loss is given the result of a softmax."""


@dataclass(frozen=True)
class Batch(Event):
    """Samples of what a model was given."""

    inputs: tuple[Array, ...]


@dataclass(frozen=True)
class Fetched(Event):
    """A DataLoader has given the first batch of each of two workers."""

    workers: int
    is_repeated: bool


@dataclass(frozen=True)
class Narrowed(Event):
    """The last elements of a tensor that is cast to 16 bits."""

    label: str
    values: Array
    element: str


@dataclass(frozen=True)
class Blank(Event):
    """A forward pass read memory from `to_empty` that nothing has computed or loaded."""

    name: str
    is_zeroed: bool  # something filled it with zeros, and the forward pass multiplies by those


# The full level


@dataclass(frozen=True)
class Balance(Event):
    """The gradients that entered a segment of the graph, with a sign of 1, and those that left."""

    label: str
    order: int  # it grows towards the loss
    signs: tuple[int, ...]
    terms: Array  # for each, the sums of `tangents.products`
    unit: float
    lost: str | None = None  # why it cannot be judged
    incomplete: str | None = None  # why terms may be missing


@dataclass(frozen=True)
class Rescaled(Event):
    """A module's output has come here with the same values. These are its tangents then and now."""

    label: str
    then: Array
    now: Array
    at_root: bool  # a backward pass starts from it, as in a stage of a pipeline


@dataclass(frozen=True)
class Boundary(Event):
    """The gradient of an activation at which a backward pass ends or starts."""

    key: int  # a hash of the activation
    sums: Array
    made: bool  # the pass ends here


@dataclass(frozen=True)
class Reach(Event):
    """How far tangents got that started at some tokens' embeddings."""

    ids: Array
    sources: Mapping[Source, Array]  # where each starts, and where it must not arrive
    # For each output of a module, the size of each tangent at each token.
    sizes: tuple[tuple[str, Array], ...]
    lost: str | None = None
    suspect: str = ""  # what the run passes that is known to turn a library's packing off


@dataclass(frozen=True)
class Refused(Event):
    """The full level cannot run on this rank."""

    reason: str


# Optimizers


@dataclass(frozen=True)
class WholeUpdate(Event):
    """One step on one small matrix, for a rule that is not elementwise."""

    optimizer: str
    rule: Literal["Muon", "Adafactor", "orthogonalizing"]
    name: str
    settings: Mapping[str, object]
    gradient: Array
    before: Mapping[str, Array]  # the weight and its state
    after: Mapping[str, Array]


@dataclass(frozen=True)
class Twins(Event):
    """The change that copies of an optimizer make to a few small weights, each in its own way."""

    optimizer: str
    changes: Mapping[str, Array]
