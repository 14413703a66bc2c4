"""Computes a tile's multiplier and its stored scale from its amax, inside a kernel.

Each function does the operations of its namesake in `quant.scales`.
"""

import math

from bitproof.formats import E2M1, E4M3
from bitproof.quant.cpu.codes import decoded, rounded
from bitproof.quant.cpu.lanes import F32, F64, I32, Value, constant, maximum, minimum, where
from bitproof.quant.cpu.matrix import FRACTION, INFINITY, MAGNITUDE
from bitproof.quant.elements import FLOAT32_MAX
from bitproof.recipes import NVFP4_RANGE, FloatScaling, MXScaling

Scaled = tuple[Value, Value]  # the multiplier of a tile, and the scale that is stored
_NAN = 0x7FC00000  # as float32 bits


def float_scales(amax: Value, spec: FloatScaling, max_scale: float) -> Scaled:
    amax = amax if spec.convention == "te" else amax.to(F64)
    amax = where(amax < spec.epsilon, spec.epsilon, amax)
    scale = (spec.format.max / amax).to(F32)
    if spec.convention == "te":
        scale = where(scale.equals(math.inf), max_scale, scale)
        scale = where(amax.equals(0.0) | amax.equals(math.inf), 1.0, scale)
    if spec.pow2:
        bits = scale.view(I32)
        scale = where((bits & MAGNITUDE) > INFINITY, bits, bits & ~FRACTION).view(F32)
    return scale, 1.0 / scale if spec.scales[0].direction == "decode" else scale


def mx_scales(amax: Value, spec: MXScaling) -> Scaled:
    fmt = spec.format
    bits = amax.view(I32)
    infinite = INFINITY  # the bits of the smallest amax that counts as infinite
    if spec.rule == "rceil":
        ratio = minimum((amax * (1 / fmt.max)).view(I32), INFINITY)
        exponent = where(ratio > 1 << 22, (ratio + FRACTION) >> 23, 0)
    else:
        carry = {"floor": 0, "ceil": FRACTION, "even": 1 << (22 - fmt.mantissa_bits)}[spec.rule]
        exponent = maximum(((minimum(bits, INFINITY) + carry) >> 23) - fmt.emax, 0)
        infinite -= carry if spec.rule == "even" else 0
    code = minimum(exponent, 254)
    reciprocal = maximum((constant(254, I32) - code) << 23, 1 << 22)
    nan = bits > (infinite - 1 if spec.on_inf == "nan" else INFINITY)
    return where(nan, _NAN, reciprocal).view(F32), where(nan, 255, code)


def nvfp4_scales(block_amax: Value, amax: Value) -> Scaled:
    """Only Transformer Engine's convention is done here. `amax` is that of the whole tensor."""
    encode = minimum(NVFP4_RANGE / amax, FLOAT32_MAX)
    encode = where(amax.equals(0.0) | encode.equals(0.0), 1.0, encode)
    block = rounded(block_amax * (encode * (1 / E2M1.max)), E4M3, None)
    return minimum(1.0 / (decoded(block, E4M3) * (1.0 / encode)), FLOAT32_MAX), block
