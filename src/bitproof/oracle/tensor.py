"""A quantized matrix, and the tiles that its scales cover."""

import math
from dataclasses import dataclass

import numpy as np

from bitproof.formats import E2M1, E4M3, E8M0
from bitproof.oracle.elements import Array, decode, unpack
from bitproof.recipes import NVFP4Scaling, Spec, Tile

NVFP4_RANGE = E4M3.max * E2M1.max


def as_matrix(x: Array, columnwise: bool = False) -> Array:
    """[M, K] with the leading dimensions flattened, or its transpose."""
    x = np.atleast_1d(x)
    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return np.ascontiguousarray(matrix.T) if columnwise else matrix


def tile_amax(x: Array, tile: Tile, *, skip_nan: bool) -> Array:
    """The largest magnitude in each tile. Edge tiles are smaller, and an empty one gives 0."""
    amax = np.abs(x)
    if skip_nan:
        amax[np.isnan(amax)] = 0
    for axis, size in reversed(list(enumerate(tile))):
        if size is None:
            amax = amax.max(axis=axis, keepdims=True, initial=0)
        elif size > 1 and amax.shape[axis]:
            amax = np.maximum.reduceat(amax, np.arange(0, amax.shape[axis], size), axis=axis)
    return amax


def spread(per_tile: Array, tile: Tile, shape: tuple[int, ...]) -> Array:
    """One value per tile, repeated over the elements of a matrix of this shape."""
    for axis, size in enumerate(tile):
        if size is not None and size > 1:
            per_tile = np.repeat(per_tile, size, axis=axis)
    return np.broadcast_to(per_tile[: shape[0], : shape[1]], shape)


def stored_tile(spec: Spec) -> Tile:
    """What one stored scale covers: NVFP4 repeats a 16x16 tile's scale on each of its rows."""
    return (1, 16) if isinstance(spec, NVFP4Scaling) else spec.tile


@dataclass(frozen=True)
class QuantizedArray:
    codes: Array  # uint8; E2M1 is packed
    scales: dict[str, Array]  # by `spec.scale_names`, each two-dimensional
    spec: Spec
    shape: tuple[int, int]

    def elements(self) -> Array:
        """One code per element."""
        return unpack(self.codes, self.spec.format, self.shape[1])

    def values(self) -> Array:
        """The value of each code, unscaled."""
        return decode(self.elements(), self.spec.format)

    @np.errstate(all="ignore")
    def block_factors(self) -> Array:
        """For each element, the float64 factor of its block that decodes it."""
        name = self.spec.scale_names[0]
        stored = self.scales[name]
        if stored.dtype == np.uint8:
            stored = decode(stored, E8M0 if name == "scale_e8m0" else E4M3)
        factors = 1 / stored.astype(np.float64) if name == "scale" else stored.astype(np.float64)
        return spread(factors, stored_tile(self.spec), self.shape)

    def tensor_factor(self) -> float:
        """NVFP4's second level; 1 for the others."""
        if "amax" in self.scales:
            return float(self.scales["amax"].item()) / NVFP4_RANGE
        return float(self.scales["tensor_scale"].item()) if "tensor_scale" in self.scales else 1.0

    @np.errstate(all="ignore")
    def exact(self) -> Array:
        """The values that the codes and scales stand for, in float64."""
        return self.values() * self.block_factors() * self.tensor_factor()

    @np.errstate(all="ignore")
    def dequantize(self) -> Array:
        return self.exact().astype(np.float32)
