"""A quantized tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.quant.elements import decode, every_byte, pack, unpack
from bitproof.quant.kernels import kernels_for, kernels_for_spec
from bitproof.quant.tiles import as_matrix, grid, spread
from bitproof.quant.xla import ieee
from bitproof.recipes import Spec


def layout(spec: Spec, shape: tuple[int, int]) -> list[tuple[tuple[int, int], torch.dtype]]:
    """The shape and dtype of a matrix's codes, and then of each of its scales."""
    rows, columns = shape
    parts = [((rows, spec.format.packed_bytes(columns)), torch.uint8)]
    for scale in spec.scales:
        dtype = torch.float32 if scale.format is None else torch.uint8
        parts.append((grid(shape, scale.tile), dtype))
    return parts


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes and scales, row-major, neither padded nor swizzled.

    `codes` is uint8 and has `shape`, except that a format such as E2M1 packs several columns into
    a byte. `scales` has one matrix for each of `spec.scales`, under that scale's name, with one
    entry for each tile of the tensor seen as [M, K].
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
        values = self._block_scales()
        return values if self.spec.scales[0].direction == "decode" else values.reciprocal()

    def _block_scales(self) -> Tensor:
        """The float32 value of each tile's scale, whichever way it points."""
        block = self.spec.scales[0]
        stored = self.scales[block.name]
        if block.format is None:
            return stored
        return kernels_for(stored).look_up(decode(every_byte(stored), block.format), stored)

    def tensor_factor(self) -> Tensor:
        """NVFP4's factor for the whole tensor. It is float64, where a tiny one cannot underflow."""
        scale = self.spec.scales[1]
        stored = self.scales[scale.name].double()
        return stored if scale.unit == 1 else stored / scale.unit

    def spread(self, per_tile: Tensor) -> Tensor:
        """One value per stored tile, repeated until it broadcasts against `values()`."""
        return spread(per_tile, self.spec.scales[0].tile, self.matrix_shape)

    def transposed(self) -> "Quantized":
        """The columnwise copy, for a spec whose tiles are square."""
        rows, columns = self.matrix_shape
        fmt = self.spec.format
        elements = unpack(as_matrix(self.codes), fmt, columns)
        codes = pack(kernels_for(elements).contiguous(elements.t()), fmt)
        block = self.spec.scales[0]
        tiles = self.scales[block.name].t()
        if block.tile != self.spec.tile:  # a tile's scale is stored once for each of its rows
            side = self.spec.tile[0]
            tiles = spread(tiles[:, ::side], (side, 1), (columns, rows))
        scales = self.scales | {block.name: tiles.contiguous()}
        return Quantized(codes, scales, self.spec, (columns, rows))

    @ieee
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the codes stand for. A Hadamard transform is not undone."""
        self.check()
        block, *per_tensor = self.spec.scales
        values = kernels_for_spec(self.codes, self.spec).decode(
            as_matrix(self.codes),
            self.matrix_shape[1],
            self.spec.format,
            self._block_scales(),
            block.tile,
            divide=block.direction == "encode",
            tensor_factor=self.tensor_factor() if per_tensor else None,
            dtype=dtype,
        )
        return values.reshape(self.shape)

    def check(self) -> None:
        """Refuse parts that do not fit the shape and the spec: a kernel reads them by address."""
        parts = [("codes", as_matrix(self.codes))]
        parts += [(name, self.scales[name]) for name in self.spec.scale_names]
        for (name, part), want in zip(parts, layout(self.spec, self.matrix_shape), strict=True):
            if (part.shape, part.dtype) != want or part.device != self.device:
                raise BadInput(
                    f"{name} is {part.dtype} {list(part.shape)} on {part.device}, but the shape "
                    f"{list(self.shape)} needs {want[1]} {list(want[0])} on {self.device}"
                )
