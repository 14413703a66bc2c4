"""Grades a difference from the oracle by what it does to the values. The limits are choices."""

import ml_dtypes
import numpy as np

from bitproof.formats import E4M3, Format
from bitproof.judge.results import Harm
from bitproof.oracle import Array, QuantizedArray, decode
from bitproof.oracle.tensor import spread, tile_amax
from bitproof.recipes import NVFP4_RANGE, NVFP4Scaling, Spec, Tile

_TINY = 2.0**-100  # to lose a value below this is no more than added error
_ULPS = 2  # within these, a float has only other bits
_CLIPPED = 0.35  # more than a valid scale rule clips of a value, and less than a factor of 2
_MORE = 1.25  # times the recipe's error
_TYPICAL = 0.42  # the RMS error of rounding to nearest, as a share of the largest


@np.errstate(all="ignore")
def grade_bits(got: Array, want: Array, fmt: Format | None, source: Array | None) -> Harm:
    """For elements whose bits differ. With `fmt` they are codes, made from `source`."""
    if (got >= 2**fmt.bits).any() if fmt else got.dtype.kind in "biu":
        return "wrong-value"
    a, b = ((decode(x, fmt) if fmt else x).astype(np.float64) for x in (got, want))
    if (np.isfinite(b) & ~np.isfinite(a)).any():
        return "not-finite"
    if fmt is None:
        near = np.abs(a - b) <= _ULPS * float(ml_dtypes.finfo(want.dtype).eps) * np.abs(b)
        return "other-bits" if near.all() else "wrong-value"
    if source is None:
        return "other-bits" if (a == b).all() else "wrong-value"
    x = np.clip(source.astype(np.float64), -fmt.max, fmt.max)
    step = np.maximum(np.abs(x), 2.0**fmt.emin) * 2.0**-fmt.mantissa_bits
    excess = (np.abs(a - x) - np.abs(b - x)) / step
    if not (excess <= 1).all():
        return "wrong-value"
    return "more-error" if excess.max() > (_MORE - 1) / 2 else "other-bits"


@np.errstate(all="ignore")
def grade(
    x: Array, got: QuantizedArray, want: QuantizedArray, where: Array, *, ignore_tiny: bool = False
) -> tuple[Harm, Array]:
    """The worst harm among the elements `where`, and the elements that show it."""
    if not where.any():
        return "other-bits", where
    spec, fmt = want.spec, want.spec.format
    x = x.astype(np.float64)
    values, right = got.exact(), want.exact()
    finite = np.isfinite(x)
    # NaN or infinity may spread to all that shares a scale with it, but must not vanish.
    spoilt = _per_tile((~finite).astype(np.float32), _scope(spec)) > 0
    if (harmed := where & ~spoilt & ~np.isfinite(values)).any():
        return "not-finite", harmed
    differing, where = where, where & np.isfinite(values)
    vanished = (np.isnan(x) & ~np.isfinite(right)) | (np.isinf(x) & ~(values * x > 0))
    tiny = np.maximum(np.abs(x), np.abs(values)) < _TINY
    judged = where & finite & ~(tiny & ignore_tiny)
    amax = _per_tile(np.where(finite, x, 0), spec.tile)
    unit = 2.0 ** -(fmt.mantissa_bits + 1)
    # The step between the smallest codes, under a scale that is twice the least one.
    floor = 2 * amax / fmt.max * 2.0 ** (fmt.emin - fmt.mantissa_bits)
    if isinstance(spec, NVFP4Scaling):  # a block's scale may be raised to the least normal one
        floor = floor + amax.max() / NVFP4_RANGE * 2.0**E4M3.emin / 2
    floor = np.where(spoilt, np.maximum(floor, amax * unit), floor)
    error, usual = np.abs(values - x), np.nan_to_num(np.abs(right - x), nan=0, posinf=0)
    far = judged & (error > usual + np.maximum(min(2 * unit, _CLIPPED) * np.abs(x), floor))
    if (harmed := (where & vanished) | (far & ~tiny)).any():
        return "wrong-value", harmed
    if far.any():
        return "more-error", far
    if (pooled := judged & ~spoilt & (amax > 0)).any():
        largest = np.maximum(unit * np.abs(x), floor / 4)[pooled]
        own, theirs = (np.sqrt(np.mean(np.square(e[pooled] / largest))) for e in (error, usual))
        if own > _MORE * max(theirs, _TYPICAL * (1 + 2 / np.sqrt(largest.size))):
            return "more-error", pooled & (error > usual)
    return "other-bits", differing


@np.errstate(all="ignore")
def wrong_by_value(
    x: Array, got: QuantizedArray, want: QuantizedArray, usual: QuantizedArray, wrong: Array
) -> Array:
    """What is left of `wrong` under `edges="values"`. `usual` is the recipe's own result.

    A zero may have either sign, and a tile at an end of the range any bits that do no harm.
    """
    if x.size == 0:
        return wrong
    if wrong.any():
        same_scale = got.block_factors() == want.block_factors()
        wrong = wrong & ~((got.values() == 0) & (want.values() == 0) & same_scale)
    edges = np.logical_or.reduce(list(_extremes(x, want.spec).values()))
    harm, harmed = grade(x, got, usual, edges, ignore_tiny=True)
    return (wrong & ~edges) | (harmed & (harm != "other-bits"))


@np.errstate(all="ignore")
def symptom(x: Array, got: QuantizedArray, want: QuantizedArray, at: tuple[int, ...]) -> str:
    """Says what sets this element apart, in words that fit every case with the same cause."""
    spec = want.spec
    family = {"mx": "MX", "nvfp4": "NVFP4"}.get(spec.kind, "FP8")
    family += f"FP{spec.format.bits}" * (family == "MX")
    if extreme := next((name for name, mask in _extremes(x, spec).items() if mask[at]), None):
        return f"{family}, {extreme}"
    ours, theirs = (q.block_factors()[at] * q.tensor_factor() for q in (want, got))
    if ours != theirs:
        return f"{family}, another scale"
    if got.values()[at] == want.values()[at]:
        return f"{family}, the sign of zero"
    is_tie = (got.exact()[at] + want.exact()[at]) / 2 == x[at]
    return f"{family}, {'ties' if is_tie else 'other codes under the right scale'}"


def _extremes(x: Array, spec: Spec) -> dict[str, Array]:
    info = ml_dtypes.finfo(x.dtype)
    x = x.astype(np.float32)
    amax = _per_tile(x, _scope(spec))
    # Below this, a scale in the input's dtype would be subnormal.
    top = NVFP4_RANGE if isinstance(spec, NVFP4Scaling) else spec.format.max
    least = max(2 * top * float(info.smallest_normal), _TINY)
    return {
        "beside a NaN": np.isnan(amax),
        "beside an infinity": np.isinf(amax),
        "a tile of zeros": _per_tile(x, spec.tile) == 0,
        "a tiny amax" + " in float16" * (info.dtype == np.float16): amax < least,
        "a huge amax": amax > float(info.max) / 2,
    }


def _scope(spec: Spec) -> Tile:
    """The elements on which one element's scales depend."""
    return spec.scales[-1].tile


def _per_tile(x: Array, tile: Tile) -> Array:
    return spread(tile_amax(x, tile, skip_nan=False), tile, x.shape)
