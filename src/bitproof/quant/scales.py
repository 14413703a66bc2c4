"""Computes the scales from the amax. Every operation is in float32, unless the code widens it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitproof.formats import E2M1, E4M3
from bitproof.quant.elements import FLOAT32_MAX, decode, e8m0_reciprocal, every_byte
from bitproof.quant.kernels import kernels_for
from bitproof.quant.tiles import WHOLE, spread
from bitproof.quant.xla import ieee
from bitproof.recipes import NVFP4_RANGE, FloatScaling, MXScaling, NVFP4Scaling

_FRACTION = 0x7FFFFF  # the mantissa field of a float32
_INFINITY = 0x7F800000  # as float32 bits
Scaled = tuple[Tensor, list[Tensor]]  # the multiplier of each tile, and the scales that are stored


@ieee
def divide(a: Tensor | float, b: Tensor | float, *, like: Tensor) -> Tensor:
    """A true division. With a Python number on one side, torch may multiply by a reciprocal."""
    a, b = (v if isinstance(v, Tensor) else torch.full_like(like, v) for v in (a, b))
    return a / b


def float_scales(amax: Tensor, spec: FloatScaling, max_scale: float) -> Scaled:
    """`max_scale` replaces a scale that overflows."""
    if spec.convention == "te":
        amax = amax.clamp(min=spec.epsilon)
        scale = divide(spec.format.max, amax, like=amax).nan_to_num(posinf=max_scale)
        scale = scale.masked_fill((amax == 0) | amax.isinf(), 1.0)
    else:
        wide = amax.double().clamp(min=spec.epsilon)
        scale = divide(spec.format.max, wide, like=wide).float()
    if spec.pow2:
        floored = (scale.view(torch.int32) & ~_FRACTION).view(torch.float32)
        scale = torch.where(scale.isnan(), scale, floored)
    stored = scale.reciprocal() if spec.scales[0].direction == "decode" else scale
    return scale, [stored]


def mx_scales(amax: Tensor, spec: MXScaling) -> Scaled:
    """Works on the bits, as integers: there are many blocks, and torch's boolean masks are slow."""
    fmt = spec.format
    bits = amax.view(torch.int32) & 0x7FFFFFFF
    if spec.rule == "rceil":
        exponent = (amax * (1 / fmt.max)).view(torch.int32).clamp_(0, _INFINITY)
        # Up to the subnormal 2^-127, whose bits are 1 << 22, the smallest scale is enough.
        above = (exponent - (1 << 22)).clamp_(0, 1)
        exponent = (exponent.add_(_FRACTION) >> 23).mul_(above)
        infinite = _INFINITY
    else:
        # Adding this to the bits carries into the exponent exactly when the rule rounds up.
        carry = {"floor": 0, "ceil": _FRACTION, "even": 1 << (22 - fmt.mantissa_bits)}[spec.rule]
        exponent = (bits.clamp(max=_INFINITY).add_(carry) >> 23).sub_(fmt.emax)
        infinite = _INFINITY - carry if spec.rule == "even" else _INFINITY
    last_finite = infinite - 1 if spec.on_inf == "nan" else _INFINITY
    nan = bits.sub_(last_finite).clamp_(0, 1).mul_(255)  # E8M0's NaN code, or else 0
    stored = exponent.clamp_(0, 254).bitwise_or_(nan).to(torch.uint8)
    return kernels_for(stored).look_up(e8m0_reciprocal(every_byte(stored)), stored), [stored]


def nvfp4_scales(
    block_amax: Tensor, amax: Tensor, spec: NVFP4Scaling, shape: Sequence[int]
) -> Scaled:
    """`amax` and `shape` are those of the whole matrix."""
    kernels = kernels_for(block_amax)
    # A multiplier depends only on its block's E4M3 code, so all 256 are computed and looked up.
    decoded = decode(every_byte(block_amax), E4M3)
    if spec.convention == "te":
        encode = divide(NVFP4_RANGE, amax, like=amax).clamp(max=FLOAT32_MAX)
        encode = encode.masked_fill((amax == 0) | (encode == 0), 1.0)
        block = kernels.encode(block_amax, encode * (1 / E2M1.max), WHOLE, E4M3)
        multipliers = (decoded * encode.reciprocal()).reciprocal().clamp(max=FLOAT32_MAX)
        per_tensor = amax
    else:
        per_tensor, sixth = (
            value * (1 / constant) if spec.reciprocal else divide(value, constant, like=value)
            for value, constant in ((amax, NVFP4_RANGE), (block_amax, E2M1.max))
        )
        # For a tensor of zeros the ratio is 0 / 0, which must not become a NaN scale.
        ratio = (sixth / per_tensor).masked_fill((sixth == 0) & (per_tensor == 0), 0)
        block = kernels.encode(ratio.clamp(min=2.0**E4M3.emin), torch.ones_like(amax), WHOLE, E4M3)
        multipliers = per_tensor.reciprocal() / decoded
    stored = spread(block, (spec.tile[0], 1), shape)
    return kernels.look_up(multipliers.flatten(), block), [stored, per_tensor]
