"""What each rank saw of a parameter in one step, and which ranks hold the same parameter.

Every array is the same sample of the whole parameter, with NaN where a rank holds no element.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitproof.oracle import Array


@dataclass
class Loss:
    """What the top of the graph shows about one backward pass."""

    factor: float = 1.0  # the gradient that reached the loss's own reduction
    scale: float = 1.0  # the largest gradient on the way there
    terms: int = 1  # how many elements that reduction adds up; 1 if it averages them
    shape: tuple[int, ...] = ()  # of what it reduces
    known: bool = True  # false if the reduction is hidden, as in compiled code
    scaler: bool = False  # the scale is that of torch's GradScaler
    repeats: bool = False  # an earlier pass started from the very same loss
    finite: bool = True
    other_leaves: bool = False  # it also gave the gradient of something that is no parameter


@dataclass
class Term:
    """What one backward pass made for a parameter. Many passes may be merged into one term."""

    backward: int
    values: Array
    slack: float = 0.0  # of the norm, if `values` is only an estimate
    call: int | None = None  # set if a layer's call added it by itself, and not through autograd


@dataclass
class Clip:
    factor: float
    max_norm: float
    later: float = 1.0  # the factor that was applied after it


@dataclass
class Copy:
    rank: int
    mesh: tuple[int, ...]  # the ranks that hold this parameter together
    weight: Array  # at the start of the step
    model: str = ""  # the outermost module that it belongs to
    read: Array | None = None  # what the passes computed with, if that is another tensor
    read_element: str = "fp32"
    master: Array | None = None  # the optimizer's own copy, if it has one
    terms: list[Term] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)  # by `Term.backward`
    optimizer: str | None = None  # None if none of this rank's holds it
    gradient: Array | None = None  # what reached the optimizer. None if that was not seen
    smallest: float = 0.0  # the least positive value of the gradient's dtype
    previous: Array | None = None  # the gradient of the step before
    carried: bool = False  # the first pass added to that gradient
    clip: Clip | None = None


@dataclass
class RankStep:
    parameters: dict[str, Copy]
    reworked: bool = False  # random numbers were drawn, or GEMMs ran, between backward and step
    all_to_all: bool = False  # tokens were exchanged, so ranks may hold different experts
    strays: bool = False  # an optimizer had gradients that no backward pass gave it
    averages: bool = False  # the run has an object that averages the ranks' weights
    idle: bool = False  # an optimizer had no gradient at all


def merged(arrays: Iterable[Array | None]) -> Array | None:
    """Each element from the first array that holds it."""
    whole = None
    for array in arrays:
        if array is not None:
            whole = array if whole is None else np.where(np.isnan(whole), array, whole)
    return whole


def distance(a: Array, b: Array) -> float:
    """The norm of the difference, over the elements that both hold."""
    return float(np.sqrt(np.nansum(np.square(a - b))))


def norm(a: Array) -> float:
    return float(np.sqrt(np.nansum(np.square(a))))


def replica_groups(steps: Sequence[RankStep]) -> tuple[dict[str, list[set[int]]], bool]:
    """For each parameter, the groups of ranks that hold it as one; and if any is split by hand.

    Ranks hold the same parameter if they start with equal values, or get equal gradients.
    """
    by_name: dict[str, dict[tuple[int, ...], list[Copy]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        for name, copy in step.parameters.items():
            by_name[name][copy.mesh].append(copy)
    groups = {name: _join(list(meshes.values()), constant=True) for name, meshes in by_name.items()}
    by_hand = any(len(found) > 1 for found in groups.values())
    if by_hand:  # then equal values say nothing about a bias of zeros
        groups = {name: _join(list(m.values()), constant=False) for name, m in by_name.items()}
    return groups, by_hand


def _join(meshes: list[list[Copy]], *, constant: bool) -> list[set[int]]:
    groups: list[set[int]] = []
    known: dict[bytes, set[int]] = {}
    for copies in meshes:
        weight = merged(copy.weight for copy in copies)
        gradient = merged(copy.gradient for copy in copies)
        assert weight is not None
        keys = [b"w" + weight.tobytes()] if constant or np.unique(weight).size > 1 else []
        if gradient is not None and np.unique(gradient[~np.isnan(gradient)]).size > 1:
            keys.append(b"g" + gradient.tobytes())
        group = next((known[key] for key in keys if key in known), None)
        if group is None:
            groups.append(group := set())
        group.update(copy.rank for copy in copies)
        known |= dict.fromkeys(keys, group)
    return groups
