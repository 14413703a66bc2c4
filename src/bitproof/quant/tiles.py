"""Matrices, and the tiles that share a scale."""

import math
from collections.abc import Sequence

from torch import Tensor

from bitproof.recipes import Tile

WHOLE: Tile = (None, None)  # one tile for the whole matrix


def as_matrix(x: Tensor) -> Tensor:
    """x as [M, K], with its leading dimensions flattened."""
    if x.ndim == 2:
        return x
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)


def grid(shape: Sequence[int], tile: Tile) -> tuple[int, int]:
    """How many tiles cover a matrix, down and across."""
    rows, columns = shape
    height, width = tile
    down = 1 if height is None else (rows + height - 1) // height
    across = 1 if width is None else (columns + width - 1) // width
    return down, across


def spread(per_tile: Tensor, tile: Tile, shape: Sequence[int]) -> Tensor:
    """One value per tile, repeated until it broadcasts against a matrix of this shape."""
    for dim, size in enumerate(tile):
        if size is not None and size > 1:
            per_tile = per_tile.repeat_interleave(min(size, shape[dim]), dim)
            per_tile = per_tile.narrow(dim, 0, shape[dim])
    return per_tile
