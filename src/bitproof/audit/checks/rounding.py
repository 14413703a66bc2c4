"""Tells whether the operand of a GEMM is a rounding of a tensor, without knowing the recipe.

Both are samples of whole rows. The operand may be scaled, by any factor for each row. How far each
element may be off depends on the source and the format, and never on the operand.
"""

from dataclasses import dataclass

import numpy as np

from bitproof.formats import ELEMENT_FORMATS
from bitproof.oracle import Array

# The largest relative error of one rounding to nearest.
ROUNDOFF = {name: 2.0 ** -(fmt.mantissa_bits + 1) for name, fmt in ELEMENT_FORMATS.items()}
ROUNDOFF |= {"bf16": 2.0**-8, "fp16": 2.0**-11, "fp32": 2.0**-24, "fp64": 2.0**-53}
# Integers have no relative error of their own. They are given that of a float format like them.
ROUNDOFF |= {"int8": ROUNDOFF["e4m3"], "rounded": ROUNDOFF["e2m1"]}
_DEVIATIONS = 6
_SMALL = 2.0**-6  # an element below this share of its row's largest may have underflowed
_HEADROOM = 2.0**6  # by which a margin, or an earlier and larger amax, may lower a scale
_CHANGES = 40  # if this many codes should have changed and none has, that is no chance
_BLOCK = 16  # the fewest elements that share a scale in any recipe
_BLOCKS = 32  # of each row, that show its format


def is_quantized(element: str) -> bool:
    return ROUNDOFF.get(element, 0) > ROUNDOFF["bf16"]


def precision_name(left: str, right: str) -> str:
    """One name for a GEMM, whichever operand comes first."""
    return " x ".join(sorted({left, right}))


@np.errstate(all="ignore")
def format_of(values: Array) -> str | None:
    """The format that floats were rounded to before they were scaled. None if they show none.

    A scale multiplies a whole block, so a block of E4M3 still has at most 8 different mantissas.
    Blocks of small integers have as few, but span less than FP8 does.
    """
    width = min(_BLOCK, values.shape[1])
    if width <= 8:  # so few elements have at most 8 mantissas anyway
        blocks = np.abs(values, dtype=np.float32).reshape(1, -1)
    else:
        count = min(values.shape[1] // width, _BLOCKS)
        blocks = np.abs(values[:, : count * width], dtype=np.float32).reshape(-1, width)
    mantissas = np.sort(np.frexp(blocks)[0], axis=1)
    most = np.count_nonzero(np.diff(mantissas, axis=1, prepend=0), axis=1).max(initial=0)
    if not 0 < most <= 8:
        return None
    spans = blocks.max(axis=1) / np.min(blocks, axis=1, where=blocks > 0, initial=np.inf)
    if most > 2 and spans.max() > 16:
        return "e4m3" if most > 4 else "e5m2"
    return "e2m1" if most == 2 else "rounded"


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
def as_rounding(source: Array, operand: Array, element: str, amax: float = 0) -> Rounding | None:
    """None if no scale makes the operand a rounding of the source to this type of element.

    `amax` is that of the whole tensor that the source's rows are from.
    """
    rows = len(source)
    if np.array_equal(source, operand):
        return Rounding(np.ones(rows), np.zeros(rows), np.zeros(rows))
    unit = max(ROUNDOFF[element], ROUNDOFF["bf16"])
    a, v = np.abs(source), np.abs(operand)
    if (((np.signbit(source) != np.signbit(operand)) | (a == 0)) & (v > 0)).any():
        return None  # rounding changes no sign, and leaves a zero as it is
    # Gradients can be so small that their squares would underflow.
    top, largest = a.max(axis=1, keepdims=True), v.max(axis=1, keepdims=True)
    size = float(top.max()) or 1.0
    a /= size
    v /= np.where(largest > 0, largest, 1)
    flushed, clipped = v == 0, v == 1
    scale, count = _fit(a, v, ~flushed & ~clipped if is_quantized(element) else ~flushed)
    v *= scale[:, None]
    error = np.abs(v - a)
    saturated = clipped & (a > (scale * (1 + 2 * unit))[:, None]) & is_quantized(element)
    in_range = error * ~saturated
    row_error = np.nan_to_num(np.sqrt(_power(in_range) / _power(a)))
    scatter = np.minimum(2 * unit, _DEVIATIONS * unit / np.sqrt(count))
    # Rounding on a coarse grid has a small bias, and a row that underflows has a large one.
    bias = ROUNDOFF["bf16"] + unit**2 + 2 * np.maximum(row_error - unit, 0)
    # One whole step is allowed, since rounding may be stochastic, or happen twice.
    step = (2 * unit + scatter + bias.clip(max=unit)).astype(a.dtype)[:, None] * np.maximum(a, v)
    step += _floor(top, amax, element) / size
    if not (in_range <= step).all():
        return None
    norm = np.sqrt(_power(a).sum()) or 1.0
    nonzero = int(np.count_nonzero(a)) or 1
    return Rounding(
        np.where(largest[:, 0] > 0, scale.astype(np.float64) * size / largest[:, 0], 1),
        scatter,
        bias,
        error=float(np.sqrt(_power(error).sum()) / norm),
        underflow=np.count_nonzero(flushed & (a > 0)) / nonzero,
        saturation=np.count_nonzero(saturated) / nonzero,
        out_of_range=float(np.sqrt(_power(error * (saturated | flushed)).sum()) / norm),
    )


def _power(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows).astype(np.float64)


def _floor(top: Array, amax: float, element: str) -> Array:
    """How far an element of each row may be off because it is too small for the format."""
    if element == "int8":
        return np.maximum(top, amax) / 63
    if ROUNDOFF[element] >= ROUNDOFF["e2m1"]:  # a tile's scale may be that of a larger row
        return np.maximum(top / 2, amax / 6)
    if (fmt := ELEMENT_FORMATS.get(element)) is None:
        return np.full_like(top, 2.0**-24 if element == "fp16" else 2.0**-126)
    smallest = 2.0 ** (fmt.emin - fmt.mantissa_bits)
    # Delayed scaling starts with a scale of 1. If what that loses stays lost, the layer fails.
    return np.maximum(top * _SMALL, max(smallest, smallest * _HEADROOM * amax / fmt.max))


def _fit(a: Array, v: Array, usable: Array) -> tuple[Array, Array]:
    """Each row's scale, and how many independent roundings it rests on."""
    usable = np.where(usable.any(axis=1, keepdims=True), usable, v > 0)
    a = a * usable
    total, codes = a.sum(axis=1), (v * usable).sum(axis=1)
    # Equal elements round alike, so n of them count as one that is n times as large.
    ordered = np.sort(a, axis=1).ravel()
    starts = np.flatnonzero(np.diff(ordered.reshape(a.shape), axis=1, prepend=np.float32(-1)))
    runs = np.square(np.add.reduceat(ordered, starts))
    power = np.bincount(starts // a.shape[1], runs, len(a))
    return np.where(codes > 0, total / codes, 1), np.where(power > 0, total**2 / power, 1)


def is_stale(used: Array, now: Array, earlier: Array, element: str) -> bool:
    """Whether `used` is a rounding of the weight as it was, and not of the weight as it is."""
    old = as_rounding(earlier, used, element)
    if old is None or not used.any():
        return False
    if (new := as_rounding(now, used, element)) is None:
        return True
    # Weights that began as values of the format have no rounding error to compare with.
    unit = max(ROUNDOFF[element], ROUNDOFF["bf16"])
    return used.size >= 256 and old.error > unit / 4 and new.error > 1.5 * old.error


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
    shares = np.abs(now / along - earlier) / np.maximum(2 * unit * sizes, least)
    unclipped = sizes < sizes.max(axis=1, keepdims=True)
    return bool(np.nansum(np.minimum(shares, 1), where=unclipped) > _CHANGES)
