"""The quantizers: which passes over a matrix a spec needs, and in what order."""

from collections.abc import Callable

import torch
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.formats import Format, element_format
from bitproof.quant import plain
from bitproof.quant.elements import FLOAT32_MAX, check_input, random_bytes
from bitproof.quant.kernels import kernels_for, kernels_for_format, kernels_for_spec
from bitproof.quant.scales import float_scales, mx_scales, nvfp4_scales
from bitproof.quant.subnormals import warn_if_flushing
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

__all__ = ["amax_of", "cast", "hadamard", "quantize_matrix"]
# Takes the amax of each tile of a shard, and returns the amax of those tiles in the whole matrix.
ShareAmax = Callable[[Tensor, Tile], Tensor]


def _unshared(amax: Tensor, tile: Tile) -> Tensor:
    return amax


def why_not_computed(spec: Spec) -> str | None:
    """Some specs only describe another library to the oracle."""
    if spec.details:
        return f"bitproof's runtime has one arithmetic, and takes no {' or '.join(spec.details)}"
    if isinstance(spec, NVFP4Scaling) and spec.convention == "compressed_tensors":
        return "bitproof's runtime does not quantize under compressed-tensors' convention"
    return None


@ieee
def quantize_matrix(
    x: Tensor, spec: Spec, columnwise: bool, scale: Tensor | None, share: ShareAmax = _unshared
) -> list[Tensor]:
    """The codes, then the scales in the order of `spec.scale_names`."""
    if reason := why_not_computed(spec):
        raise BadInput(reason)
    warn_if_flushing(x)
    kernels = kernels_for_spec(x, spec)
    matrix = kernels.operand(x, columnwise, columnwise and rotates(spec))
    noise = random_bytes(matrix) if is_stochastic(spec) else None
    limited_by_input = isinstance(spec, FloatScaling) and spec.max_scale == "input"
    max_scale = torch.finfo(x.dtype).max if limited_by_input else FLOAT32_MAX
    if x.is_cpu and kernels is not plain and share is _unshared:
        from bitproof.quant.cpu import strips

        if strips.fits(matrix, spec):
            return strips.quantize(matrix, spec, noise, max_scale)
    if isinstance(spec, DelayedScaling):
        multiplier = _one(x) if scale is None else scale.reshape(1, 1)
        scales = [multiplier.reciprocal()]
    else:
        amax = share(kernels.tile_amax(matrix, spec.tile, skip_nan=skips_nan(spec)), spec.tile)
        match spec:
            case FloatScaling():
                multiplier, scales = float_scales(amax, spec, max_scale)
            case MXScaling():
                multiplier, scales = mx_scales(amax, spec)
            case NVFP4Scaling():
                whole = share(kernels_for(amax).tile_amax(amax, WHOLE, skip_nan=False), WHOLE)
                multiplier, scales = nvfp4_scales(amax, whole, spec, matrix.shape)
    keep_zeros = isinstance(spec, NVFP4Scaling) and spec.convention == "torchao"
    codes = kernels.encode(matrix, multiplier, spec.tile, spec.format, noise, keep_zeros=keep_zeros)
    return [tensor.contiguous() for tensor in (codes, *scales)]


@ieee
def cast(x: Tensor, fmt: Format | str, *, stochastic: bool = False) -> Tensor:
    """One uint8 code per element: the nearest value with ties to even, or a random neighbour.

    Overflow and infinity saturate, and a zero keeps its sign. In a format that has no NaN, such as
    E2M1, a NaN becomes the largest positive value. Random bits come from torch's default generator
    for the device.
    """
    check_input(x)
    fmt = element_format(fmt)
    matrix = as_matrix(x.detach())
    kernels = kernels_for_format(matrix, fmt)
    matrix = kernels.operand(matrix, False, False)
    noise = random_bytes(matrix) if stochastic else None
    return kernels.encode(matrix, _one(x), WHOLE, fmt, noise, packed=False).reshape(x.shape)


@ieee
def hadamard(x: Tensor) -> Tensor:
    """NVFP4's Hadamard transform of each group of 16 elements along a row, as bf16."""
    check_input(x)
    warn_if_flushing(x)
    return kernels_for(x).operand(x.t(), True, True).bfloat16()


@ieee
def amax_of(x: Tensor) -> Tensor:
    """The float32 amax that delayed scaling records. It skips NaN."""
    check_input(x)
    x = as_matrix(x.detach())
    kernels = kernels_for(x)
    matrix = kernels.operand(x, False, False)
    return kernels.tile_amax(matrix, WHOLE, skip_nan=True).reshape(())


def _one(like: Tensor) -> Tensor:
    return like.new_ones(1, 1, dtype=torch.float32)
