"""Masks of the elements that a known finding can spoil. A finding's `trigger` names one.

Each function takes the input matrix and the oracle's result. The matrix is float32, apart from
the masks in `OF_FLOAT16`, which get it as it was given.
"""

import numpy as np

from bitproof.formats import E2M1, E4M3
from bitproof.oracle import Array, QuantizedArray, decode
from bitproof.oracle.tensor import spread, tile_amax
from bitproof.recipes import NVFP4_RANGE, FloatScaling, MXScaling, NVFP4Scaling

# A float32 log2 below 128 is good to 2^-17, so it cannot tell values this near a power of two.
_LOG2_RESOLUTION = 2.0**-17


def _amax_just_over_boundary(x: Array, want: QuantizedArray) -> Array:
    amax = tile_amax(x, want.spec.tile, skip_nan=False).astype(np.float64)
    excess = 2 * np.frexp(amax / want.spec.format.max)[0] - 1
    return spread((excess > 0) & (excess < _LOG2_RESOLUTION), want.spec.tile, x.shape)


def mx_smallest_scale(x: Array, want: QuantizedArray) -> Array | bool:
    if not isinstance(want.spec, MXScaling):
        return False
    return spread(want.scales["scale_e8m0"] == 0, want.spec.tile, x.shape)


def mx_rceil_boundary(x: Array, want: QuantizedArray) -> Array | bool:
    if not (isinstance(want.spec, MXScaling) and want.spec.rule == "rceil"):
        return False
    return _amax_just_over_boundary(x, want)


def mx_block_with_nan(x: Array, want: QuantizedArray) -> Array | bool:
    if not isinstance(want.spec, MXScaling):
        return False
    return spread(np.isnan(tile_amax(x, want.spec.tile, skip_nan=False)), want.spec.tile, x.shape)


def mx_negative_zero(x: Array, want: QuantizedArray) -> Array | bool:
    return isinstance(want.spec, MXScaling) and (x == 0) & np.signbit(x)


def block_not_finite(x: Array, want: QuantizedArray) -> Array | bool:
    if not (isinstance(want.spec, FloatScaling) and want.spec.tile[1]):
        return False
    infinite = np.isinf(tile_amax(x, want.spec.tile, skip_nan=True))
    return np.isnan(x) | spread(infinite, want.spec.tile, x.shape)


def pow2_boundary(x: Array, want: QuantizedArray) -> Array | bool:
    if not (isinstance(want.spec, FloatScaling) and want.spec.pow2):
        return False
    return _amax_just_over_boundary(x, want)


def scale_underflow(x: Array, want: QuantizedArray) -> Array | bool:
    """Tiles for which amax / Q is zero, at least in bf16."""
    if not isinstance(want.spec, FloatScaling):
        return False
    amax = tile_amax(x, want.spec.tile, skip_nan=False)
    return spread(amax / want.spec.format.max < 2.0**-133, want.spec.tile, x.shape)


def float16_scale_subnormal(x: Array, want: QuantizedArray) -> Array | bool:
    """Tiles of float16 values for which amax / Q is subnormal in float16."""
    if not (isinstance(want.spec, FloatScaling) and x.dtype == np.float16):
        return False
    amax = tile_amax(x.astype(np.float32), want.spec.tile, skip_nan=False)
    return spread((amax > 0) & (amax / want.spec.format.max < 2.0**-14), want.spec.tile, x.shape)


def nvfp4_float16_overflow(x: Array, want: QuantizedArray) -> Array | bool:
    """A tensor of float16 values whose multiplier is beyond float16."""
    is_nvfp4 = isinstance(want.spec, NVFP4Scaling)
    return is_nvfp4 and x.dtype == np.float16 and bool(0 < np.abs(x).max() < NVFP4_RANGE / 65504)


def mx_block_not_finite(x: Array, want: QuantizedArray) -> Array | bool:
    if not isinstance(want.spec, MXScaling):
        return False
    amax = tile_amax(x, want.spec.tile, skip_nan=False)
    return spread(~np.isfinite(amax), want.spec.tile, x.shape)


def mx_amax_rounds_to_infinity(x: Array, want: QuantizedArray) -> Array | bool:
    """Blocks whose amax rounds up past the last power of two of float32 or float16."""
    if not isinstance(want.spec, MXScaling):
        return False
    fraction, exponent = np.frexp(tile_amax(x, want.spec.tile, skip_nan=False))
    return spread((fraction >= 0.875) & np.isin(exponent, (16, 128)), want.spec.tile, x.shape)


def scale_overflow(x: Array, want: QuantizedArray) -> Array | bool:
    """Tiles for which Q / amax is beyond float32."""
    if not isinstance(want.spec, FloatScaling):
        return False
    amax = tile_amax(x, want.spec.tile, skip_nan=False)
    overflows = np.isinf(np.float32(want.spec.format.max) / amax) & (amax > 0)
    return spread(overflows, want.spec.tile, x.shape)


def mxfp4_tie(x: Array, want: QuantizedArray) -> Array | bool:
    """The midpoints from which rounding to even goes away from zero."""
    if not (isinstance(want.spec, MXScaling) and want.spec.format == E2M1):
        return False
    return np.isin(np.abs(x / want.block_factors()), (0.75, 1.75, 3.5))


def nvfp4_zero_tensor_scale(x: Array, want: QuantizedArray) -> Array | bool:
    return isinstance(want.spec, NVFP4Scaling) and want.tensor_factor() == 0


def nvfp4_multiplier_overflow(x: Array, want: QuantizedArray) -> Array | bool:
    if "tensor_scale" not in want.scales or want.tensor_factor() == 0:
        return False
    multiplier = (1 / want.scales["tensor_scale"]) / decode(want.scales["scale_e4m3"], E4M3)
    return (x == 0) & spread(np.isinf(multiplier), (1, 16), x.shape)


MASKS = {
    mask.__name__: mask
    for mask in (
        mx_smallest_scale,
        mx_rceil_boundary,
        mx_block_with_nan,
        mx_negative_zero,
        block_not_finite,
        pow2_boundary,
        scale_underflow,
        float16_scale_subnormal,
        nvfp4_float16_overflow,
        mx_block_not_finite,
        mx_amax_rounds_to_infinity,
        scale_overflow,
        mxfp4_tie,
        nvfp4_zero_tensor_scale,
        nvfp4_multiplier_overflow,
    )
}
OF_FLOAT16 = {float16_scale_subnormal, nvfp4_float16_overflow}
