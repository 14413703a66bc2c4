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
            scaled, stored = _nvfp4(matrix, spec, x.dtype)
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


def _narrowed(x: Array | np.floating, dtype: np.dtype) -> Array:
    return np.asarray(x, dtype).astype(f32, copy=False)


def _dtypes(spec: FloatScaling | NVFP4Scaling, dtype: np.dtype) -> tuple[np.dtype, np.dtype]:
    """What the scales are rounded to, and what the scaled elements are."""
    wide = np.dtype(f32)
    return wide if spec.precision == "float32" else dtype, (
        dtype if spec.precision == "input" else wide
    )


def _over(top: float, amax: Array, dtype: np.dtype, *, reciprocal: bool) -> Array:
    quotient = _narrowed(1 / amax, dtype) * f32(top) if reciprocal else f32(top) / amax
    return _narrowed(quotient, dtype)


def _under(amax: Array, bottom: float, *, reciprocal: bool) -> Array:
    return amax * (f32(1) / f32(bottom)) if reciprocal else amax / f32(bottom)


def _power_of_two(x: Array, rounding: np.ufunc) -> Array:
    fraction, exponent = np.frexp(x)
    return np.ldexp(rounding(2 * fraction), exponent - 1)


def _float(x: Array, spec: FloatScaling, dtype: np.dtype) -> Scaled:
    top = spec.format.max
    scales, elements = _dtypes(spec, dtype)
    largest = f32(ml_dtypes.finfo(dtype if spec.max_scale == "input" else scales).max)
    found = tile_amax(x, spec.tile, skip_nan=spec.convention == "te")
    amax = np.maximum(found, f32(spec.epsilon))
    unscaled = (amax == 0) | np.isinf(amax)
    if spec.convention == "torchao" and not spec.reciprocal and spec.precision == "float32":
        encode = (top / np.maximum(found.astype(np.float64), spec.epsilon)).astype(f32)
    else:
        encode = _over(top, amax, scales, reciprocal=spec.reciprocal)
        encode[np.isinf(encode)] = largest
        encode[unscaled] = 1
    if spec.pow2:
        encode = _power_of_two(encode, np.floor)
    if spec.order == "multiply":
        factor = _narrowed(1 / encode, elements)
    else:
        factor = _narrowed(_under(amax, top, reciprocal=spec.reciprocal), scales)
        factor = np.where(unscaled, f32(1), np.maximum(factor, _narrowed(1 / largest, scales)))
        factor = _power_of_two(factor, np.ceil) if spec.pow2 else factor
    if spec.order in ("divide", "invert"):
        encode = np.minimum(_narrowed(1 / factor, elements), largest)
    if spec.order == "divide":
        scaled = x / spread(factor, spec.tile, x.shape)
    else:
        scaled = x * spread(encode, spec.tile, x.shape)
    stored = factor if spec.scales[0].direction == "decode" else encode
    return _narrowed(scaled, elements), [stored]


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
        power += significand >= (spec.threshold or 2 - 2.0 ** -(fmt.mantissa_bits + 1))
    infinite = np.isinf(amax) | ((spec.rule == "even") & (power == 128))
    if spec.rule != "rceil":
        power -= fmt.emax
    power = np.where(source == 0, -127, np.clip(power, -127, 127))
    nan = np.isnan(amax) | (infinite & (spec.on_inf == "nan"))
    multiplier = np.where(nan, f32("nan"), np.ldexp(f32(1), -power))
    stored = np.where(nan, 255, power + 127).astype(np.uint8)
    return x * spread(multiplier, spec.tile, x.shape), [stored]


def _nvfp4(x: Array, spec: NVFP4Scaling, dtype: np.dtype) -> Scaled:
    scales, _ = _dtypes(spec, dtype)
    block_amax = tile_amax(x, spec.tile, skip_nan=spec.convention == "te")
    amax = block_amax.max(keepdims=True, initial=0)
    divides = spec.order == "divide"
    if spec.convention == "torchao":
        per_tensor, sixth = (
            _narrowed(_under(value, constant, reciprocal=spec.reciprocal), scales)
            for value, constant in ((amax, NVFP4_RANGE), (block_amax, E2M1.max))
        )
        ratio = block_amax / (f32(E2M1.max) * per_tensor) if divides else sixth / per_tensor
        # torchao's formula gives 0 / 0 here, and 0 * inf below. The spec keeps zeros as zeros.
        block = _block_scales(np.where((sixth == 0) & (per_tensor == 0), f32(0), ratio), spec)
        factor = decode(block, E4M3) * per_tensor
        multiplier = (1 / per_tensor) / decode(block, E4M3)
    else:
        encode = _over(NVFP4_RANGE, amax, scales, reciprocal=spec.reciprocal and divides)
        encode = np.minimum(encode, f32(ml_dtypes.finfo(scales).max))
        encode[(amax == 0) | (encode == 0)] = 1
        if divides:
            ratio = encode * _narrowed(block_amax / f32(E2M1.max), scales)
        else:
            ratio = block_amax * (encode * (f32(1) / f32(E2M1.max)))
        block = _block_scales(ratio, spec)
        factor = decode(block, E4M3) / encode
        multiplier = np.minimum(1 / (decode(block, E4M3) * (1 / encode)), FLOAT32_MAX)
        per_tensor = amax if spec.convention == "te" else encode
    if divides:
        scaled = x / spread(factor, spec.tile, x.shape)
    else:
        scaled = x * spread(multiplier, spec.tile, x.shape)
    if divides or spec.convention == "torchao":
        scaled = np.where(x == 0, x, scaled)
    per_row = np.repeat(block, spec.tile[0] or 1, axis=0)[: x.shape[0]]
    return scaled, [per_row, per_tensor]


def _block_scales(ratio: Array, spec: NVFP4Scaling) -> Array:
    usual = 2.0**E4M3.emin if spec.convention == "torchao" else 0
    block = cast(np.maximum(ratio, f32(usual if spec.floor is None else spec.floor)), E4M3)
    if spec.filler is not None:
        block[(ratio == 0) | (block == 0)] = cast(np.array(spec.filler), E4M3)
    return block
