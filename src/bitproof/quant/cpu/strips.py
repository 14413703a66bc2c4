"""Quantizes in one pass when each tile is a strip, that is, a part of a single row.

The kernel finds a strip's amax, computes its scale, and encodes it while it is still in the cache.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from bitproof.quant.cpu import LANES
from bitproof.quant.cpu.codes import magnitude, rounded, store_codes
from bitproof.quant.cpu.jit import Kernel
from bitproof.quant.cpu.lanes import (
    F32,
    I32,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    reduce_each,
)
from bitproof.quant.cpu.matrix import Matrix, Scalars
from bitproof.quant.cpu.memory import empty
from bitproof.quant.cpu.quantizers import tile_amax
from bitproof.quant.cpu.scales import float_scales, mx_scales, nvfp4_scales
from bitproof.quant.tiles import WHOLE
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Spec, skips_nan

_GROUP_UP_TO = 32  # elements; LANES such narrow strips go together, so their scales fill a vector
_UNROLL_UP_TO = 128  # elements; a wider strip gets a loop, which keeps the compiled code short


def fits(x: Tensor, spec: Spec) -> bool:
    """Whether each row divides into whole strips, and each strip into whole vectors."""
    if isinstance(spec, NVFP4Scaling) and spec.convention != "te":
        return False
    width = spec.tile[1] or x.shape[1]
    return spec.tile[0] == 1 and width % LANES == 0 and x.shape[1] % width == 0


def quantize(x: Tensor, spec: Spec, noise: Tensor | None, max_scale: float) -> list[Tensor]:
    """The codes and scales. NVFP4 takes one more pass first, for the tensor's amax."""
    amax = tile_amax(x, WHOLE, skip_nan=True) if isinstance(spec, NVFP4Scaling) else None
    width = spec.tile[1] or x.shape[1]
    count = x.numel() // width
    group = LANES if width <= _GROUP_UP_TO else 1
    groups = -(-count // group)
    codes = empty(count, spec.format.packed_bytes(width), torch.uint8)
    stored = empty(groups, group, torch.uint8 if spec.scales[0].format else torch.float32)
    strips = x.view(count, width)
    noise = None if noise is None else noise.view(count, width)
    options = {
        "spec": spec,
        "max_scale": max_scale,
        "width": width if width <= _UNROLL_UP_TO else 0,
    }
    _quantize(groups, group * width, strips, noise, amax, codes, stored, **options)
    parts = [codes.view(len(x), -1), stored.view(-1)[:count].view(len(x), -1)]
    return parts if amax is None else [*parts, amax]


@Kernel
def _quantize(
    item: Value,
    x: Matrix,
    noise: Matrix | None,
    tensor_amax: Scalars | None,
    codes: Scalars,
    stored: Scalars,
    *,
    spec: Spec,
    max_scale: float,
    width: int,
) -> None:
    """Each row of x is one strip. A `width` of 0 means that the width is read at run time."""

    def columns() -> Iterable[Value]:
        return map(constant, range(0, width, LANES)) if width else loop(0, x.columns, LANES)

    group = LANES if 0 < width <= _GROUP_UP_TO else 1
    first = item * group
    tops = [Variable(constant(0, I32, LANES)) for _ in range(group)]
    for i, top in enumerate(tops):
        row = minimum(first + i, x.rows - 1)
        for column in columns():
            top.value = maximum(top.value, magnitude(x.load(row, column), skips_nan(spec)))
    amax = reduce_each([top.value for top in tops], maximum).view(F32)
    match spec:
        case FloatScaling():
            multiplier, stored[item, 0] = float_scales(amax, spec, max_scale)
        case MXScaling():
            multiplier, stored[item, 0] = mx_scales(amax, spec)
        case NVFP4Scaling() if tensor_amax:
            multiplier, stored[item, 0] = nvfp4_scales(amax, tensor_amax[0, 0])
    multipliers = Variable(multiplier)
    for row in loop(first, minimum(first + group, x.rows)):
        factor = multipliers.lane(row - first)
        for column in columns():
            x.prefetch(row + group, column)
            bits = noise.load(row, column) if noise else None
            rounding = rounded(x.load(row, column) * factor, spec.format, bits)
            store_codes(codes, row, column, rounding, spec.format.codes_per_byte)
