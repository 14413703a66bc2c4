"""A quantized tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.formats import E2M1, E4M3, E8M0
from bitproof.quant.elements import decode, every_byte, pack, unpack
from bitproof.quant.passes import passes_for
from bitproof.quant.tiles import as_matrix, grid, spread
from bitproof.quant.xla import ieee
from bitproof.recipes import NVFP4Scaling, Spec, Tile

NVFP4_RANGE = E4M3.max * E2M1.max


def stored_tile(spec: Spec) -> Tile:
    """What one stored scale covers: NVFP4 repeats a 16x16 tile's scale on each of its rows."""
    return (1, 16) if isinstance(spec, NVFP4Scaling) else spec.tile


def layout(spec: Spec, shape: tuple[int, int]) -> list[tuple[tuple[int, int], torch.dtype]]:
    """The shape and dtype of a matrix's codes, and then of each of its scales."""
    block, *per_tensor = spec.scale_names
    block_dtype = torch.uint8 if block in ("scale_e8m0", "scale_e4m3") else torch.float32
    return [
        ((shape[0], (shape[1] * spec.format.bits + 7) // 8), torch.uint8),
        (grid(shape, stored_tile(spec)), block_dtype),
        *(((1, 1), torch.float32) for _ in per_tensor),
    ]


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
            table = decode(every_byte(stored), E8M0 if name == "scale_e8m0" else E4M3)
            return passes_for(stored).look_up(table, stored)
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
        elements = unpack(as_matrix(self.codes), fmt, columns)
        codes = pack(passes_for(elements).contiguous(elements.t()), fmt)
        tiles = self.scales[name].t()
        if isinstance(self.spec, NVFP4Scaling):
            tiles = spread(tiles[:, ::16], (16, 1), (columns, rows))
        return Quantized(
            codes, self.scales | {name: tiles.contiguous()}, self.spec, (columns, rows)
        )

    @ieee
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the codes stand for. A Hadamard transform is not undone."""
        self.check()
        divide, tile = "scale" in self.scales, stored_tile(self.spec)
        values = passes_for(self.codes, tile).decode(
            *(as_matrix(self.codes), self.matrix_shape[1], self.spec.format),
            *(self.scales["scale"] if divide else self.block_factors(), tile),
            divide=divide,
            second=self.tensor_factor() if isinstance(self.spec, NVFP4Scaling) else None,
            dtype=dtype,
        )
        return values.reshape(self.shape)

    def check(self) -> None:
        """That the parts fit the shape and the spec, before a kernel reads them by address."""
        parts = [as_matrix(self.codes), *(self.scales[name] for name in self.spec.scale_names)]
        names = "codes", *self.spec.scale_names
        for name, part, want in zip(
            names, parts, layout(self.spec, self.matrix_shape), strict=True
        ):
            if (part.shape, part.dtype) != want or part.device != self.device:
                raise BadInput(
                    f"{name} is {part.dtype} {list(part.shape)} on {part.device}, but the shape "
                    f"{list(self.shape)} needs {want[1]} {list(want[0])} on {self.device}"
                )
