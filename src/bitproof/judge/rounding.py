"""Tells whether the operand of a GEMM is a rounding of a tensor, without knowing the recipe.

Both are samples of whole rows. The operand may be scaled, by any factor for each row.
"""

from dataclasses import dataclass

import numpy as np

from bitproof.formats import ELEMENT_FORMATS
from bitproof.oracle import Array

# The largest relative error of one rounding to nearest.
ROUNDOFF = {name: 2.0 ** -(fmt.mantissa_bits + 1) for name, fmt in ELEMENT_FORMATS.items()}
ROUNDOFF |= {"bf16": 2.0**-8, "fp16": 2.0**-11, "fp32": 2.0**-24, "fp64": 2.0**-53}
# Integers have no relative error of their own. They are given that of the coarsest format.
ROUNDOFF |= dict.fromkeys(("int8", "uint8", "rounded"), ROUNDOFF["e2m1"])
_DEVIATIONS = 6
_SMALL = 2.0**-6  # an element below this share of its row's largest may have underflowed
_CHANGES = 40  # if this many codes should have changed and none has, that is no chance


def is_quantized(element: str) -> bool:
    return ROUNDOFF.get(element, 0) > ROUNDOFF["bf16"]


@dataclass(frozen=True)
class Rounding:
    """How an operand stands to its source. Arrays have one entry for each row."""

    scale: Array  # the operand times this is nearest to the source
    scatter: Array  # how far rounding can move that estimate at random, as a share of it
    bias: Array  # and how far it can move it in one direction
    error: float = 0.0  # the norm of the difference, relative to that of the source
    underflow: float = 0.0  # the share of nonzero elements that became zero
    saturation: float = 0.0  # the share that was clipped
    out_of_range: float = 0.0  # the part of `error` that those two make


@np.errstate(all="ignore")
def as_rounding(source: Array, operand: Array, element: str) -> Rounding | None:
    """None if no scale makes the operand a rounding of the source to this type of element."""
    rows = len(source)
    if np.array_equal(source, operand):
        return Rounding(np.ones(rows), np.zeros(rows), np.zeros(rows))
    if not (source * operand >= 0).all():
        return None
    unit = max(ROUNDOFF[element], ROUNDOFF["bf16"])
    order = np.argsort(np.abs(source), axis=1)
    a, v = (np.abs(np.take_along_axis(x, order, 1), dtype=np.float64) for x in (source, operand))
    largest = v == v.max(axis=1, keepdims=True)
    scale, count = _fit(a, v, largest)
    v *= scale[:, None]
    error = np.abs(v - a)
    saturated = largest & (a > v * (1 + 2 * unit)) & (v > 0)
    flushed = (v == 0) & (a > 0)
    in_range = np.where(saturated, 0, error)
    row_error = np.nan_to_num(np.linalg.norm(in_range, axis=1) / np.linalg.norm(a, axis=1))
    scatter = np.minimum(2 * unit, _DEVIATIONS * unit / np.sqrt(count))
    # Rounding on a coarse grid has a small bias, and a row that underflows has a large one.
    bias = ROUNDOFF["bf16"] + unit**2 + 2 * np.maximum(row_error - unit, 0)
    # One whole step is allowed, since rounding may be stochastic, or happen twice.
    step = (2 * unit + scatter + bias.clip(max=unit))[:, None] * np.maximum(a, v)
    smallest = np.min(v, axis=1, where=v > 0, initial=np.inf)
    floor = np.maximum(2 * smallest, a[:, -1] * (0.5 if unit >= ROUNDOFF["e2m1"] else _SMALL))
    if (in_range > step + floor[:, None]).any():
        return None
    size = np.linalg.norm(a) or 1.0
    nonzero = int(np.count_nonzero(a)) or 1
    return Rounding(
        scale,
        scatter,
        bias,
        error=float(np.linalg.norm(error) / size),
        underflow=np.count_nonzero(flushed) / nonzero,
        saturation=np.count_nonzero(saturated) / nonzero,
        out_of_range=float(np.linalg.norm(error[saturated | flushed]) / size),
    )


def _fit(a: Array, v: Array, largest: Array) -> tuple[Array, Array]:
    """Each row's scale, and how many independent roundings it rests on. Rows are sorted by `a`."""
    # Equal elements round alike, so each value counts once. The largest code may be a clipped one.
    usable = (np.diff(a, axis=1, prepend=0) > 0) & (v > 0)
    unclipped = usable & ~largest
    usable = np.where(unclipped.any(axis=1, keepdims=True), unclipped, usable)
    a, v = a * usable, v * usable
    total = v.sum(axis=1)
    scale = np.where(total > 0, a.sum(axis=1) / total, 1)
    return scale, np.where(total > 0, total**2 / np.square(v).sum(axis=1), 1)


@np.errstate(all="ignore")
def is_stale(used: Array, now: Array, earlier: Array, element: str) -> bool:
    """Whether `used` is a rounding of the weight as it was, and cannot be one of it as it is.

    Only elements that have moved by more than two steps of the format can tell the two apart.
    """
    rounding = as_rounding(earlier, used, element)
    if rounding is None:
        return False
    used = used * rounding.scale[:, None]
    floor = 2 * np.min(np.abs(used), axis=1, where=used != 0, initial=np.inf, keepdims=True)
    unit = max(ROUNDOFF[element], ROUNDOFF["bf16"])
    moved = np.abs(now - earlier) > 4 * unit * np.maximum(np.abs(now), np.abs(earlier)) + floor
    nearer_earlier = np.abs(used - earlier) < np.abs(used - now)
    return bool(moved.sum() >= 4 and nearer_earlier[moved].mean() > 0.9)


@np.errstate(all="ignore")
def should_have_changed(used: Array, now: Array, earlier: Array, element: str) -> bool:
    """Whether `used`, a rounding of `earlier`, would surely be another if it were made from `now`.

    A small update moves each element by a share of a step, and so changes that share of the codes.
    """
    rounding = as_rounding(earlier, used, element)
    unit = max(ROUNDOFF[element], ROUNDOFF["bf16"])
    # Weights that begin as values of the format lie far from any boundary.
    if rounding is None or rounding.error < unit / 4:
        return False
    sizes = np.abs(used * rounding.scale[:, None])
    least = np.min(sizes, axis=1, where=sizes > 0, initial=np.inf, keepdims=True)
    along = np.sum(now * earlier, 1, keepdims=True) / np.sum(earlier**2, 1, keepdims=True)
    shares = np.abs(now - along * earlier) / np.maximum(2 * unit * sizes, least)
    unclipped = sizes < sizes.max(axis=1, keepdims=True)
    return bool(np.nansum(np.minimum(shares, 1), where=unclipped) > _CHANGES)
