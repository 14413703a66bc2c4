"""The quantizers. Every operation is one float32 operation, unless it says otherwise."""

import ml_dtypes
import numpy as np

from bitproof.formats import E2M1, E4M3
from bitproof.oracle.elements import BF16, FLOAT32_MAX, Array, cast, decode, pack
from bitproof.oracle.tensor import QuantizedArray, as_matrix, spread, tile_amax
from bitproof.recipes import (
    HADAMARD_SIGNS,
    NVFP4_RANGE,
    DelayedScaling,
    FloatScaling,
    MXScaling,
    NVFP4Scaling,
    Spec,
    as_spec,
    rotates,
)

f32 = np.float32
# The elements just before their cast, and the stored scales in the order of `spec.scales`.
Scaled = tuple[Array, list[Array]]


def quantize(
    x: Array, spec: Spec | str, *, columnwise: bool = False, scale: float = 1.0
) -> QuantizedArray:
    """Quantize x as [M, K], or its transpose. A stochastic spec is rounded to nearest.

    `scale` is the multiplier in force under delayed scaling.
    """
    spec = as_spec(spec)
    scaled, scales = apply_scales(x, spec, columnwise=columnwise, scale=scale)
    rows, columns = scaled.shape
    codes = pack(cast(scaled, spec.format), spec.format)
    return QuantizedArray(codes, scales, spec, (rows, columns))


@np.errstate(all="ignore")
def apply_scales(
    x: Array, spec: Spec, *, columnwise: bool = False, scale: float = 1.0
) -> tuple[Array, dict[str, Array]]:
    """`quantize` without its last step: the scaled elements before their cast, and the scales."""
    matrix = as_matrix(x.astype(f32), columnwise)
    if columnwise and rotates(spec):
        matrix = hadamard(matrix).astype(f32)
    match spec:
        case FloatScaling():
            scaled, stored = _float(matrix, spec, x.dtype)
        case DelayedScaling():
            scaled, stored = _delayed(matrix, f32(scale))
        case MXScaling():
            scaled, stored = _mx(matrix, spec)
        case NVFP4Scaling():
            scaled, stored = _nvfp4(matrix, spec)
    return scaled, dict(zip(spec.scale_names, stored, strict=True))


@np.errstate(all="ignore")
def hadamard(x: Array) -> Array:
    """Transform each group of 16 along a row, and round to bf16. A short group is zero-padded."""
    rows, columns = x.shape
    padded = np.pad(x.astype(f32), ((0, 0), (0, -columns % 16)))
    runs = padded.reshape(-1, 16)
    total = np.zeros_like(runs)
    for i, sign in enumerate(HADAMARD_SIGNS):
        weights = np.array([sign * (-1) ** (i & j).bit_count() / 4 for j in range(16)], f32)
        total += runs[:, i : i + 1] * weights
    return total.reshape(rows, padded.shape[1]).astype(BF16)


def _float(x: Array, spec: FloatScaling, dtype: np.dtype) -> Scaled:
    amax = tile_amax(x, spec.tile, skip_nan=spec.convention == "te")
    if spec.convention == "te":
        amax = np.maximum(amax, f32(spec.epsilon))
        scale = f32(spec.format.max) / amax
        scale[np.isinf(scale)] = ml_dtypes.finfo(dtype if spec.max_scale == "input" else f32).max
        scale[(amax == 0) | np.isinf(amax)] = 1
    else:
        scale = (spec.format.max / np.maximum(amax.astype(np.float64), spec.epsilon)).astype(f32)
    if spec.pow2:
        fraction, exponent = np.frexp(scale)
        scale = np.ldexp(np.floor(2 * fraction), exponent - 1)
    stored = 1 / scale if spec.scales[0].direction == "decode" else scale
    return x * spread(scale, spec.tile, x.shape), [stored]


def _delayed(x: Array, scale: np.float32) -> Scaled:
    return x * scale, [np.full((1, 1), f32(1) / scale, f32)]


def _mx(x: Array, spec: MXScaling) -> Scaled:
    fmt = spec.format
    amax = tile_amax(x, spec.tile, skip_nan=False)
    source = amax * (f32(1) / f32(fmt.max)) if spec.rule == "rceil" else amax
    # source = significand * 2^power, significand in [1, 2). Infinity counts as 2^128.
    half, power = np.frexp(np.minimum(source.astype(np.float64), 2.0**128))
    significand = 2 * half
    power = power - 1
    if spec.rule in ("rceil", "ceil"):
        power += significand > 1
    elif spec.rule == "even":
        power += significand >= 2 - 2.0 ** -(fmt.mantissa_bits + 1)
    infinite = np.isinf(amax) | ((spec.rule == "even") & (power == 128))
    if spec.rule != "rceil":
        power -= fmt.emax
    power = np.where(source == 0, -127, np.clip(power, -127, 127))
    nan = np.isnan(amax) | (infinite & (spec.on_inf == "nan"))
    multiplier = np.where(nan, f32("nan"), np.ldexp(f32(1), -power))
    stored = np.where(nan, 255, power + 127).astype(np.uint8)
    return x * spread(multiplier, spec.tile, x.shape), [stored]


def _nvfp4(x: Array, spec: NVFP4Scaling) -> Scaled:
    block_amax = tile_amax(x, spec.tile, skip_nan=spec.convention == "te")
    amax = block_amax.max(keepdims=True, initial=0)
    if spec.convention == "te":
        encode = np.minimum(f32(NVFP4_RANGE) / amax, FLOAT32_MAX)
        encode[(amax == 0) | (encode == 0)] = 1
        block = cast(block_amax * (encode * (f32(1) / f32(E2M1.max))), E4M3)
        multiplier = np.minimum(1 / (decode(block, E4M3) * (1 / encode)), FLOAT32_MAX)
        scaled = x * spread(multiplier, spec.tile, x.shape)
        per_tensor = amax
    else:
        per_tensor, sixth = (
            value * (f32(1) / f32(constant)) if spec.reciprocal else value / f32(constant)
            for value, constant in ((amax, NVFP4_RANGE), (block_amax, E2M1.max))
        )
        # torchao's formula gives 0 / 0 here, and 0 * inf below. The spec keeps zeros as zeros.
        ratio = np.where((sixth == 0) & (per_tensor == 0), f32(0), sixth / per_tensor)
        block = cast(np.maximum(ratio, f32(2.0**E4M3.emin)), E4M3)
        multiplier = (1 / per_tensor) / decode(block, E4M3)
        scaled = np.where(x == 0, x, x * spread(multiplier, spec.tile, x.shape))
    per_row = np.repeat(block, spec.tile[0] or 1, axis=0)[: x.shape[0]]
    return scaled, [per_row, per_tensor]
