"""Matrices, and the tiles that share a scale."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from bitproof.quant.xla import ieee
from bitproof.recipes import Tile


def as_matrix(x: Tensor) -> Tensor:
    """[M, K], with the leading dimensions flattened."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)


def grid(shape: Sequence[int], tile: Tile) -> tuple[int, int]:
    """How many tiles cover a matrix, down and across."""
    down, across = (1 if t is None else (n + t - 1) // t for n, t in zip(shape, tile, strict=True))
    return down, across


@ieee
def tile_amax(x: Tensor, tile: Tile, *, skip_nan: bool) -> Tensor:
    """The largest magnitude in each tile. Edge tiles are smaller, and an empty one gives 0."""
    down, across = grid(x.shape, tile)
    if x.numel() == 0:
        return x.new_zeros(down, across)
    size = x.abs()
    if skip_nan:
        size.masked_fill_(size.isnan(), 0)
    height, width = (min(t or n, n) for n, t in zip(x.shape, tile, strict=True))
    padding = (0, across * width - x.shape[1], 0, down * height - x.shape[0])
    if any(padding):
        size = F.pad(size, padding)
    return size.reshape(down, height, across, width).amax(dim=3).amax(dim=1)


def spread(per_tile: Tensor, tile: Tile, shape: Sequence[int]) -> Tensor:
    """One value per tile, repeated until it broadcasts against a matrix of this shape."""
    for dim, size in enumerate(tile):
        if size is not None and size > 1:
            per_tile = per_tile.repeat_interleave(min(size, shape[dim]), dim)
            per_tile = per_tile.narrow(dim, 0, shape[dim])
    return per_tile
