"""Plain rounding to nearest, in torch and on any device. It is the baseline for an export."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.formats import E2M1, E4M3, E5M2, Format
from bitproof.recipes import NVFP4_RANGE, Tile
from bitproof.stored.checkpoint.config import Scheme

_EXPONENT = 0x7F800000
_TINY = 2.0**-126
# The largest value that a static scale of 1 can express, by the bits of an activation.
RANGE = {8: E4M3.max, 4: NVFP4_RANGE}


def nearest(x: Tensor, fmt: Format) -> Tensor:
    """The nearest value of the format, with ties to even. It saturates."""
    x = x.clamp(-fmt.max, fmt.max)
    step = (x.view(torch.int32) & _EXPONENT).view(torch.float32)
    step.clamp_(min=2.0**fmt.emin).mul_(2.0**-fmt.mantissa_bits)
    return x.div_(step).round_().mul_(step)


def tiles_of(x: Tensor, tile: Tile) -> Tensor:
    """[down, height, across, width], padded with zeros."""
    height, width = (min(side or size, size) for side, size in zip(tile, x.shape, strict=True))
    if len(x) % height or x.shape[1] % width:
        x = F.pad(x, (0, -x.shape[1] % width, 0, -len(x) % height))
    return x.reshape(len(x) // height, height, -1, width)


def weight(x: Tensor, scheme: Scheme, factor: Tensor | None = None) -> Tensor:
    """Under the least scales that clip nothing. `factor` is NVFP4's scale of the whole matrix."""
    fmt = E2M1 if scheme.bits == 4 else E5M2 if scheme.element == "e5m2" else E4M3
    tiles = tiles_of(x, scheme.tile)
    scales = tiles.abs().amax((1, 3), keepdim=True) / fmt.max
    if scheme.kind == "nvfp4":
        factor = (scales.max() / E4M3.max).clamp(min=_TINY) if factor is None else factor
        scales = nearest(scales / factor, E4M3) * factor
    elif scheme.kind == "mx" or scheme.pow2:
        scales = scales.log2().ceil().exp2()
    rounded = nearest(tiles / scales.clamp(min=_TINY), fmt).mul_(scales)
    return rounded.flatten(2).flatten(0, 1)[: len(x), : x.shape[1]]


def activation(x: Tensor, bits: int, scale: Tensor) -> Tensor:
    """Under a static scale that decodes. In 4 bits, each block also finds a scale of its own."""
    if bits == 8:
        return nearest(x / scale, E4M3).mul_(scale)
    return weight(x.reshape(-1, x.shape[-1]), Scheme("nvfp4", 4, (1, 16)), scale).reshape(x.shape)


def errors(got: Tensor, want: Tensor, size: Tensor | None = None) -> tuple[float, float]:
    """The relative error in two norms: over all tokens, and as the RMS of each token's own.

    A few tokens of a trained model are far larger than the rest, and decide the first.
    """
    error = (got - want).flatten(0, -2).norm(dim=1)
    sizes = (want if size is None else size).flatten(0, -2).norm(dim=1)
    each = (error / sizes)[sizes > 0] if sizes.any() else error
    pair = error.norm() / sizes.norm().clamp(min=_TINY), each.square().mean().sqrt()
    whole, by_token = (float(value.nan_to_num(torch.inf, torch.inf)) for value in pair)
    return whole, by_token


def lesser_ratio(found: tuple[float, float], baseline: tuple[float, float]) -> tuple[float, float]:
    """The error and its baseline in the norm where they are closer. Nothing is finer than bf16."""
    pairs = ((own, max(plain, 2.0**-8)) for own, plain in zip(found, baseline, strict=True))
    return min(pairs, key=lambda pair: pair[0] / pair[1])
