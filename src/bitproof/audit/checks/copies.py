"""What one rank saw of each weight in one step. Ranks send this towards the first of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from bitproof.audit.events import Sample, Summand
from bitproof.audit.layout import Region, Stage, Weight
from bitproof.oracle import Array


@dataclass(frozen=True)
class Values:
    """A sample of a whole tensor, and sums with random signs over the part that a rank holds."""

    grid: Array  # NaN where the rank holds no element. The second half moves from step to step
    sketch: Array | None = None
    fraction: float = 1.0  # of the tensor that the sketch is over. Above 1 if it has replicas

    @classmethod
    def of(cls, sample: Sample, factor: float = 1.0) -> "Values":
        sketch = sample.sketch
        return cls(
            (sample.dense() * factor).astype(np.float32),
            None if sketch is None else (sketch.ravel() * sample.share * factor).astype(np.float32),
            sample.fraction,
        )

    def __add__(self, other: "Values") -> "Values":
        """An element that only one of the two holds counts as zero in the other."""
        unheld = np.isnan(self.grid) & np.isnan(other.grid)
        grid = np.where(unheld, np.nan, np.nansum([self.grid, other.grid], axis=0))
        if self.sketch is None or other.sketch is None:
            return Values(grid)
        return Values(grid, self.sketch + other.sketch)

    def __sub__(self, other: "Values") -> "Values":
        assert self.sketch is not None
        return Values(self.grid - other.grid, self.sketch - other.sketch)

    def steady(self) -> "Values":
        """Without the elements that another step does not sample."""
        return Values(steady(self.grid), self.sketch, self.fraction)

    def any(self) -> bool:
        return bool(
            np.nan_to_num(self.grid).any() or (self.sketch is not None and self.sketch.any())
        )


@dataclass
class Loss:
    """What the top of the graph shows about one backward pass."""

    value: float = 0.0  # 0 if the pass starts from other tensors
    exists: bool = True  # false for such a pass, as in an earlier stage of a pipeline
    factor: float = 0.0  # the gradient that reached the loss's own reduction
    scale: float = 1.0  # the largest gradient on the way there
    terms: int = 1  # how many elements that reduction adds up; 1 if it averages them
    shape: tuple[int, ...] = ()  # of what it reduces
    known: bool = True  # false if the reduction is hidden, as in compiled code
    scaler: bool = False  # torch's GradScaler multiplied it
    repeats: bool = False  # an earlier pass started from the very same loss
    finite: bool = True  # it and the gradients of its pass are
    other_leaves: bool = False  # it also gave the gradient of something that is no parameter
    trial: bool = False  # the run had no optimizer yet
    number: int = 0
    parts: int = 0  # how many reductions it adds up
    reached: int = 0  # how many weights it gave a gradient
    weights: int = 0  # a hash of some of their values

    @property
    def is_scaled(self) -> bool:
        """Loss scales are powers of two, so that they change no mantissa."""
        return self.scaler or (self.scale > 1 and math.frexp(self.scale)[0] == 0.5)


@dataclass
class Term:
    """What one backward pass made for a weight. Many passes may be merged into one term."""

    backward: int
    values: Values
    slack: float = 0.0  # of the norm, if `values` is only an estimate
    call: int | None = None  # set if a layer's call added it by itself, and not through autograd
    whole: bool = True  # it is a plain tensor, and not one rank's part of a larger one
    restarts: bool = False  # it found the gradient empty
    power: tuple[float, ...] | None = None  # if it is a sum over ranks: see `powers`

    def powers(self) -> tuple[float, ...]:
        """The squared norms of the grid and of the sketch, added up over the ranks in it."""
        parts = self.values.grid, self.values.sketch
        return self.power or tuple(0.0 if part is None else norm(part) ** 2 for part in parts)


@dataclass
class Clip:
    factor: float
    max_norm: float
    later: float = 1.0  # the factor that was applied after it


@dataclass(frozen=True)
class Norms:
    """Of some ranks' parts of a gradient, just before it was clipped by the norm `total`."""

    total: float
    sums: Array  # of sizes, and of squares
    amax: float
    fraction: float  # of the gradient that the sums are over. Above 1 if it has replicas

    def __add__(self, other: "Norms") -> "Norms":
        total = self.total if math.isclose(self.total, other.total, rel_tol=1e-3) else math.nan
        sums, fraction = self.sums + other.sums, self.fraction + other.fraction
        return Norms(total, sums, max(self.amax, other.amax), fraction)


@dataclass(frozen=True)
class Totals:
    """Of all that a rank holds of a gradient."""

    amax: float
    at_amax: int  # how many elements have it
    power: float  # the sum of squares
    row_power: float  # the sum of the squared sums of the rows


@dataclass
class Copy:
    rank: int
    layout: Weight
    weight: Values  # at the start of the step
    shard: str = ""  # equal on the ranks that hold the same elements of the gradient
    turn: int = 0
    side: int = 8  # the columns of each grid
    read: Array | None = None  # what the passes computed with, if that is another tensor
    read_element: str = "fp32"
    master: Array | None = None  # the optimizer's own copy, if it has one
    updated: Array | None = None  # the weight right after the step
    terms: list[Term] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)  # by `Term.backward`
    returned: bool = False  # its terms are results of `autograd.grad`
    region: Region | None = None
    stage: Stage | None = None
    multiplied: bool = False  # a GEMM reads it
    optimizer: str | None = None  # None if none of this rank's holds it
    gradient: Values | None = None  # what reached the optimizer
    unseen: str | None = None  # why that cannot be compared with the terms
    is_hidden: bool = False  # the step went unseen, so ranks may have been read at other times
    partial: bool = False  # ranks still have to add it up
    totals: Totals | None = None
    reduced: Values | None = None  # what the last pass left, if the layout has a divisor
    smallest: float = 0.0  # the least positive value of the gradient's dtype
    previous: Values | None = None  # the gradient of the step before
    carried: bool = False  # the first pass added to that gradient
    clip: Clip | None = None
    norms: Norms | None = None
    count: int = 1  # of the ranks that are merged into it. `rank` is the lowest

    @property
    def has_loss(self) -> bool:
        return any(loss.exists for loss in self.losses)


@dataclass
class RankStep:
    weights: dict[str, Copy] = field(default_factory=dict)
    summands: list[Summand] = field(default_factory=list)
    crosses_ranks: bool = False  # its passes exchanged activations, so ranks may share one loss
    has_untraced_gradients: bool = False  # an optimizer had some that no backward pass gave it
    idle: bool = False  # an optimizer had no gradient at all
    clipped: dict[float, int] = field(default_factory=dict)  # by a norm, the most in one call


def steady(grid: Array) -> Array:
    return np.where(np.arange(len(grid)) < len(grid) // 2, grid, np.nan)


def merged(arrays: Iterable[Array | None]) -> Array | None:
    """Each element from the first array that holds it."""
    whole = None
    for array in arrays:
        if array is not None:
            whole = array if whole is None else np.where(np.isnan(whole), array, whole)
    return whole


def joined(shards: Iterable[tuple[str, Values | None]]) -> Values | None:
    """The whole tensor, from the first rank that holds each shard of it."""
    parts: dict[str, Values] = {}
    for shard, values in shards:
        if values:
            parts.setdefault(shard, values)
    if (grid := merged(values.grid for values in parts.values())) is None:
        return None
    sketches = [values.sketch for values in parts.values() if values.sketch is not None]
    times = sum(values.fraction for values in parts.values())
    is_whole = len(sketches) == len(parts) and ("" not in parts or len(parts) == 1)
    is_whole &= math.isclose(times, max(round(times), 1))
    return Values(grid, np.sum(sketches, axis=0) / round(times) if is_whole else None)


def ranks_in(copies: Iterable[Copy]) -> int:
    return sum(copy.count for copy in copies)


def distance(a: Array, b: Array) -> float:
    """The norm of the difference, over the elements that both hold."""
    return norm(a.astype(np.float64) - b)


def norm(a: Array) -> float:
    return float(np.sqrt(np.nansum(np.square(a, dtype=np.float64))))
