"""A quantized tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.formats import Format
from bitproof.quant import plain
from bitproof.quant.elements import decode, every_byte, pack, unpack
from bitproof.quant.kernels import kernels_for, kernels_for_spec
from bitproof.quant.memory import has_memory
from bitproof.quant.subnormals import warn_if_flushing
from bitproof.quant.tiles import as_matrix, grid, spread
from bitproof.quant.xla import ieee
from bitproof.recipes import Scale, Spec

Layout = tuple[tuple[int, int], torch.dtype]  # the shape and dtype of a stored matrix
_TORCH_TYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.float4_e2m1fn_x2,
    "e8m0": torch.float8_e8m0fnu,
}


def layout(spec: Spec, shape: tuple[int, int]) -> list[Layout]:
    """The layout of a matrix's codes, and then of each of its scales."""
    return [_codes_layout(spec, shape), *(_scale_layout(scale, shape) for scale in spec.scales)]


def _codes_layout(spec: Spec, shape: tuple[int, int]) -> Layout:
    rows, columns = shape
    return (rows, spec.format.packed_bytes(columns)), torch.uint8


def _scale_layout(scale: Scale, shape: tuple[int, int]) -> Layout:
    return grid(shape, scale.tile), torch.float32 if scale.format is None else torch.uint8


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes and scales, row-major, neither padded nor swizzled.

    `codes` is uint8, or torch's type for the format, and has `shape`, except that a format such as
    E2M1 packs several columns into a byte. `scales` has one matrix for each of `spec.scales`, under
    that scale's name, with one entry for each tile of the tensor seen as [M, K].
    """

    codes: Tensor
    scales: dict[str, Tensor]
    spec: Spec
    shape: tuple[int, ...]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        if len(self.shape) == 2:
            return self.shape[0], self.shape[1]
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def values(self) -> Tensor:
        """The float32 value of each code, unscaled, as [M, K]."""
        fmt = self.spec.format
        return decode(unpack(self._checked_codes(), fmt, self.matrix_shape[1]), fmt)

    def block_factors(self) -> Tensor:
        """The float32 factor that decodes each stored tile."""
        block = self.spec.scales[0]
        values = _scale_values(block, self._checked_scale(block))
        return values if block.direction == "decode" else values.reciprocal()

    def tensor_factor(self) -> Tensor:
        """NVFP4's factor for the whole tensor. It is float64, where a tiny one cannot underflow."""
        scale = self.spec.scales[1]
        stored = self._checked_scale(scale).double()
        if scale.direction == "encode":
            return stored.reciprocal()
        return stored if scale.unit == 1 else stored / scale.unit

    def spread(self, per_tile: Tensor) -> Tensor:
        """One value per stored tile, repeated until it broadcasts against `values()`."""
        return spread(per_tile, self.spec.scales[0].tile, self.matrix_shape)

    def transposed(self) -> "Quantized":
        """The columnwise copy, for a spec whose tiles are square."""
        side, width = self.spec.tile
        if side != width:
            raise BadInput(f"tiles of {self.spec.tile} are not square: quantize with columnwise")
        rows, columns = self.matrix_shape
        fmt = self.spec.format
        elements = unpack(self._checked_codes(), fmt, columns)
        codes = pack(kernels_for(elements).contiguous(elements.t()), fmt)
        block = self.spec.scales[0]
        tiles = self._checked_scale(block).t()
        if block.tile != self.spec.tile:  # a tile's scale is stored once for each of its rows
            tiles = spread(tiles[:, ::side], (side, 1), (columns, rows))
        scales = self.scales | {block.name: tiles.contiguous()}
        return Quantized(codes, scales, self.spec, (columns, rows))

    @ieee
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the codes stand for. A Hadamard transform is not undone."""
        codes = self._checked_codes()
        warn_if_flushing(codes)
        block, *per_tensor = self.named_scales()
        factors = _scale_values(block, self._checked_scale(block))
        tensor_factor = self.tensor_factor() if per_tensor else None
        readable = has_memory(factors) and (tensor_factor is None or has_memory(tensor_factor))
        kernels = kernels_for_spec(codes, self.spec) if readable else plain
        values = kernels.decode(
            codes,
            self.matrix_shape[1],
            self.spec.format,
            factors,
            block.tile,
            divide=block.direction == "encode",
            tensor_factor=tensor_factor,
            dtype=dtype,
        )
        return values if len(self.shape) == 2 else values.reshape(self.shape)

    def check(self) -> None:
        """Refuse parts that do not fit the shape and the spec: a kernel reads them by address."""
        self._checked_codes()
        for scale in self.named_scales():
            self._checked_scale(scale)

    def named_scales(self) -> tuple[Scale, ...]:
        """`spec.scales`, once it is clear that `scales` has each of those names and no other."""
        wanted = self.spec.scales
        if len(self.scales) != len(wanted) or not all(s.name in self.scales for s in wanted):
            names = [scale.name for scale in wanted]
            raise BadInput(f"the scales are named {list(self.scales)}, but the spec has {names}")
        return wanted

    def _checked_codes(self) -> Tensor:
        """The codes as a matrix."""
        want = _codes_layout(self.spec, self.matrix_shape)
        return self._checked("codes", as_matrix(_as_bytes(self.codes, self.spec.format)), want)

    def _checked_scale(self, scale: Scale) -> Tensor:
        want = _scale_layout(scale, self.matrix_shape)
        stored = self.scales.get(scale.name)
        if isinstance(stored, Tensor):
            stored = _as_bytes(stored, scale.format)
            if stored.ndim == 0 and want[0] == (1, 1):
                stored = stored.reshape(1, 1)
        return self._checked(scale.name, stored, want)

    def _checked(self, name: str, part: object, want: Layout) -> Tensor:
        if not isinstance(part, Tensor):
            raise BadInput(f"{name} must be a torch.Tensor, not {type(part).__name__}")
        if (part.shape, part.dtype) != want or part.device != self.codes.device:
            raise BadInput(
                f"{name} is {part.dtype} {list(part.shape)} on {part.device}, but the shape "
                f"{list(self.shape)} needs {want[1]} {list(want[0])} on {self.device}"
            )
        return part


def _as_bytes(part: Tensor, fmt: Format | None) -> Tensor:
    return part.view(torch.uint8) if fmt and part.dtype == _TORCH_TYPES.get(fmt.name) else part


def _scale_values(scale: Scale, stored: Tensor) -> Tensor:
    """The float32 value of each entry of a scale, whichever way it points."""
    if scale.format is None:
        return stored
    return kernels_for(stored).look_up(decode(every_byte(stored), scale.format), stored)
