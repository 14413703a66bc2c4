"""A quantized tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitproof.formats import E2M1, E4M3, E8M0
from bitproof.quant.elements import decode, pack, unpack
from bitproof.quant.tiles import as_matrix, spread
from bitproof.quant.xla import ieee
from bitproof.recipes import NVFP4Scaling, Spec, Tile

NVFP4_RANGE = E4M3.max * E2M1.max


def stored_tile(spec: Spec) -> Tile:
    """What one stored scale covers: NVFP4 repeats a 16x16 tile's scale on each of its rows."""
    return (1, 16) if isinstance(spec, NVFP4Scaling) else spec.tile


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes and scales, row-major, neither padded nor swizzled.

    `codes` is uint8 and has `shape`, except that E2M1 packs two columns into a byte. `scales` has
    the keys in `spec.scale_names`; each is a matrix of tiles over the tensor seen as [M, K].
    """

    codes: Tensor
    scales: dict[str, Tensor]
    spec: Spec
    shape: tuple[int, ...]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def values(self) -> Tensor:
        """The float32 value of each code, unscaled, as [M, K]."""
        fmt = self.spec.format
        return decode(unpack(as_matrix(self.codes), fmt, self.matrix_shape[1]), fmt)

    def block_factors(self) -> Tensor:
        """The float32 factor that decodes each stored tile."""
        name = self.spec.scale_names[0]
        stored = self.scales[name]
        if stored.dtype == torch.uint8:
            return decode(stored, E8M0 if name == "scale_e8m0" else E4M3)
        return stored.reciprocal() if name == "scale" else stored

    def tensor_factor(self) -> Tensor:
        """NVFP4's second level, in float64, where a tiny amax / 2688 does not underflow."""
        if "amax" in self.scales:
            return self.scales["amax"].double() / NVFP4_RANGE
        return self.scales["tensor_scale"].double()

    def spread(self, per_tile: Tensor) -> Tensor:
        return spread(per_tile, stored_tile(self.spec), self.matrix_shape)

    def transposed(self) -> "Quantized":
        """The columnwise copy, for a spec whose tiles are square."""
        (rows, columns), fmt, name = self.matrix_shape, self.spec.format, self.spec.scale_names[0]
        codes = pack(unpack(as_matrix(self.codes), fmt, columns).t(), fmt).contiguous()
        tiles = self.scales[name].t()
        if isinstance(self.spec, NVFP4Scaling):
            tiles = spread(tiles[:, ::16], (16, 1), (columns, rows))
        return Quantized(
            codes, self.scales | {name: tiles.contiguous()}, self.spec, (columns, rows)
        )

    @ieee
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the codes stand for. A Hadamard transform is not undone."""
        if "scale" in self.scales:
            values = self.values() / self.spread(self.scales["scale"])
        else:
            values = self.values() * self.spread(self.block_factors())
        if isinstance(self.spec, NVFP4Scaling):
            values = (values * self.tensor_factor()).float()
        return values.reshape(self.shape).to(dtype)
