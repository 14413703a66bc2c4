"""The orders in which GEMM kernels read scales."""

import numpy as np

from bitproof.oracle.elements import Array


def swizzle(scales: Array) -> Array:
    """MXFP8 and NVFP4 scale bytes, zero-padded to 128x4 tiles and flattened for the GEMM."""
    rows, columns = scales.shape
    tiles_down, tiles_across = -(-rows // 128), -(-columns // 4)
    r, c = np.arange(rows)[:, None], np.arange(columns)
    flat = np.zeros(tiles_down * tiles_across * 512, scales.dtype)
    flat[swizzled_position(r, c, columns)] = scales
    return flat


def swizzled_position(r: Array, c: Array, columns: int) -> Array:
    """Where the scale of each row and block lies, in a matrix with this many blocks to a row."""
    tile = (r // 128) * -(-columns // 4) + c // 4
    return tile * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4


def transpose_scales(scales: Array) -> Array:
    """1x128 scales [M, blocks] as [blocks, M], with M zero-padded to a multiple of 4."""
    return np.pad(scales.T, ((0, 0), (0, -len(scales) % 4)))
