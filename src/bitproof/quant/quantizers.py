"""The quantizers: which passes over a matrix a spec needs, and in what order."""

from collections.abc import Callable

import torch
from torch import Tensor

from bitproof.formats import Format, element_format
from bitproof.quant.cpu import quantizers as cpu
from bitproof.quant.cpu import strips
from bitproof.quant.elements import FLOAT32_MAX, check_input, random_bytes
from bitproof.quant.passes import passes_for
from bitproof.quant.scales import divide, float_scales, mx_scales, nvfp4_scales
from bitproof.quant.tiles import WHOLE, as_matrix
from bitproof.quant.xla import ieee
from bitproof.recipes import (
    DelayedScaling,
    FloatScaling,
    MXScaling,
    NVFP4Scaling,
    Spec,
    Tile,
    is_stochastic,
    rotates,
    skips_nan,
)

__all__ = ["amax_of", "cast", "divide", "hadamard", "quantize_matrix"]
# Given the amax of each tile of a shard, returns that of the same tiles of the whole matrix.
Share = Callable[[Tensor, Tile], Tensor]


def _alone(amax: Tensor, tile: Tile) -> Tensor:
    return amax


@ieee
def quantize_matrix(
    x: Tensor, spec: Spec, columnwise: bool, scale: Tensor | None, share: Share = _alone
) -> list[Tensor]:
    """The codes, then the scales in the order of `spec.scale_names`."""
    passes = passes_for(x, spec.tile)
    matrix = passes.operand(x, columnwise, columnwise and rotates(spec))
    noise = random_bytes(matrix) if is_stochastic(spec) else None
    largest = torch.finfo(x.dtype).max if getattr(spec, "max_scale", "") == "input" else FLOAT32_MAX
    if passes is cpu and share is _alone and strips.fits(matrix, spec):
        return strips.quantize(matrix, spec, noise, largest)
    if isinstance(spec, DelayedScaling):
        multiplier = _one(x) if scale is None else scale.reshape(1, 1)
        scales = [multiplier.reciprocal()]
    else:
        amax = share(passes.tile_amax(matrix, spec.tile, skip_nan=skips_nan(spec)), spec.tile)
        match spec:
            case FloatScaling():
                multiplier, scales = float_scales(amax, spec, largest)
            case MXScaling():
                multiplier, scales = mx_scales(amax, spec)
            case NVFP4Scaling():
                whole = share(passes_for(amax).tile_amax(amax, WHOLE, skip_nan=False), WHOLE)
                multiplier, scales = nvfp4_scales(amax, whole, spec, matrix.shape)
    keep_zeros = isinstance(spec, NVFP4Scaling) and spec.convention == "torchao"
    codes = passes.encode(matrix, multiplier, spec.tile, spec.format, noise, keep_zeros=keep_zeros)
    return [tensor.contiguous() for tensor in (codes, *scales)]


@ieee
def cast(x: Tensor, fmt: Format | str, *, stochastic: bool = False) -> Tensor:
    """One uint8 code per element: the nearest value with ties to even, or a random neighbour.

    Overflow and infinity saturate, and a zero keeps its sign. E2M1 has no NaN, and gives +6.
    Random bits come from torch's default generator for the device.
    """
    check_input(x)
    passes, fmt = passes_for(x), element_format(fmt)
    matrix = passes.operand(as_matrix(x.detach()), False, False)
    noise = random_bytes(matrix) if stochastic else None
    return passes.encode(matrix, _one(x), WHOLE, fmt, noise, packed=False).reshape(x.shape)


@ieee
def hadamard(x: Tensor) -> Tensor:
    """NVFP4's transform of each run of 16 along a row, as bf16."""
    return passes_for(x).operand(x.t(), True, True).bfloat16()


@ieee
def amax_of(x: Tensor) -> Tensor:
    """The float32 amax that delayed scaling records. It skips NaN."""
    passes = passes_for(x)
    matrix = passes.operand(as_matrix(x.detach()), False, False)
    return passes.tile_amax(matrix, WHOLE, skip_nan=True).reshape(())


def _one(like: Tensor) -> Tensor:
    return like.new_ones(1, 1, dtype=torch.float32)
