"""A quantized matrix, and the tiles that its scales cover."""

import math
from dataclasses import dataclass

import numpy as np

from bitproof.oracle.elements import Array, decode, unpack
from bitproof.recipes import Scale, Spec, Tile


def as_matrix(x: Array, columnwise: bool = False) -> Array:
    """x as [M, K], with its leading dimensions flattened. If `columnwise`, the transpose."""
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


@dataclass(frozen=True)
class QuantizedArray:
    """The oracle's counterpart of `bitproof.Quantized`. It is always a matrix."""

    codes: Array  # uint8, packed as the format says
    scales: dict[str, Array]  # by `spec.scale_names`, each two-dimensional
    spec: Spec
    shape: tuple[int, int]

    def elements(self) -> Array:
        """One code per element."""
        return unpack(self.codes, self.spec.format, self.shape[1])

    def values(self) -> Array:
        """The value of each code, unscaled."""
        return decode(self.elements(), self.spec.format)

    def block_factors(self) -> Array:
        """For each element, the float64 factor of its block that decodes it."""
        block = self.spec.scales[0]
        return spread(self._factors(block), block.tile, self.shape)

    def tile_factors(self) -> Array:
        """The same for each row and each block along it: [rows, blocks]."""
        block = self.spec.scales[0]
        factors = self._factors(block)
        return spread(factors, (block.tile[0], 1), (self.shape[0], factors.shape[1]))

    def tensor_factor(self) -> float:
        """The factor of the whole tensor that decodes it, as in NVFP4, or 1 if there is none."""
        per_tensor = self.spec.scales[1:]
        return math.prod((self._factors(scale).item() for scale in per_tensor), start=1.0)

    @np.errstate(all="ignore")
    def _factors(self, scale: Scale) -> Array:
        """For each entry of a stored scale, the float64 factor that decodes its tile."""
        stored = self.scales[scale.name]
        values = decode(stored, scale.format) if scale.format else stored
        factors = values.astype(np.float64) / scale.unit
        return factors if scale.direction == "decode" else 1 / factors

    @np.errstate(all="ignore")
    def exact(self) -> Array:
        """The values that the codes and scales stand for, in float64."""
        return self.values() * self.block_factors() * self.tensor_factor()

    @np.errstate(all="ignore")
    def dequantize(self) -> Array:
        return self.exact().astype(np.float32)
