"""A matrix on its device, as floats or as codes with their scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitproof import oracle
from bitproof.audit.capture import host
from bitproof.audit.capture.sampling import element_of
from bitproof.audit.events import Rows
from bitproof.formats import E8M0, ELEMENT_FORMATS
from bitproof.oracle.operand import BlockKind
from bitproof.recipes import Scale, Spec

_TILE = 128  # the side of a block with a float32 scale


class Unreadable(Exception):
    """This GEMM has a form that the audit cannot judge. The text says which."""


@dataclass(frozen=True)
class Matrix:
    """[length, depth]. It stands for `values * blocks * scale`."""

    values: Tensor
    element: str
    depth: int
    scale: Tensor | None = None  # one factor, or one for each row
    blocks: Tensor | None = None  # [length / down, depth / width], as floats or as codes
    block: tuple[int, BlockKind] = (0, "fp32")  # its width, and the kind of its scale
    down: int = 1  # how many rows share one row of `blocks`

    def __len__(self) -> int:
        return len(self.values)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def read(self, lines: Tensor) -> Rows:
        """Start to copy these rows to the host."""
        scale, blocks = (None if t is None else host.download(t) for t in self._scales(lines))
        values = host.download(self.values.index_select(0, lines))
        return Rows(values, self.element, len(self), self.depth, scale, blocks, self.block)

    def decoded(self, rows: slice) -> Tensor:
        """These rows as floats, on the device. It only guides the sample, and decides nothing."""
        values, scale = self.values[rows], self.scale
        if self.element in ELEMENT_FORMATS:
            table = _table(self.element, host.lane(self.device))
            if scale is not None and len(scale) == 1 and self.blocks is None:
                return _decode(values, table * scale.float())[:, : self.depth]
            values = _decode(values, table)
        values = values[:, : self.depth].float()
        if self.scale is None and self.blocks is None:
            return values
        scale, blocks = self._scales(torch.arange(*rows.indices(len(self)), device=self.device))
        if blocks is not None:
            width, kind = self.block
            if kind != "fp32":
                blocks = _decode(blocks, _table(kind, host.lane(self.device)))
            values = values * blocks.float().repeat_interleave(width, 1)[:, : self.depth]
        return values if scale is None else values * scale.float()[:, None]

    def _scales(self, lines: Tensor) -> tuple[Tensor | None, Tensor | None]:
        scale, blocks = self.scale, self.blocks
        if scale is not None and len(scale) > 1:
            scale = scale[lines]
        return scale, None if blocks is None else blocks[lines // self.down]


def of_tensor(values: Tensor) -> Matrix:
    element = element_of(values.dtype)
    if fmt := ELEMENT_FORMATS.get(element):
        return Matrix(values.view(torch.uint8), element, values.shape[1] * fmt.codes_per_byte)
    return Matrix(values, element, values.shape[1])


def of_runtime(parts: Sequence[Tensor], spec: Spec, depth: int) -> Matrix:
    """From the codes and scales that bitproof's own runtime passes around."""
    codes, first, *per_tensor = parts
    matrix = Matrix(codes.view(torch.uint8), spec.format.name, depth)
    scale = spec.scales[0]
    down, width = scale.tile
    if width is None:
        return replace(matrix, scale=_factors(first, scale).flatten())
    kinds: dict[str, BlockKind] = {"e8m0": "e8m0", "e4m3": "e4m3"}
    return replace(
        matrix,
        scale=_factors(per_tensor[0], spec.scales[1]).flatten() if per_tensor else None,
        blocks=first.view(torch.uint8) if scale.format else _factors(first, scale),
        block=(width, kinds[scale.format.name] if scale.format else "fp32"),
        down=down or max(len(codes), 1),
    )


def is_blocked(matrix: Matrix, scale: Tensor) -> bool:
    """Whether a scale of torch's changes along K. False is no proof: see `with_scale`."""
    return scale.itemsize == 1 or scale.numel() not in (1, len(matrix))


def with_scale(matrix: Matrix, scale: Tensor, *, blocked: bool, swizzled: bool) -> Matrix:
    """With a scale of torch's `_scaled_mm`. `blocked` is true if it is for either operand.

    At K = 16,384, tiles of 128x128 are as many as the rows, so one operand alone cannot tell.
    """
    length, depth = len(matrix), matrix.depth
    if not blocked:
        return replace(matrix, scale=scale.flatten())
    if scale.itemsize == 1:
        is_nvfp4 = scale.dtype == torch.float8_e4m3fn
        block: tuple[int, BlockKind] = (16, "e4m3") if is_nvfp4 else (32, "e8m0")
        across = -(-depth // block[0])
        codes = scale.view(torch.uint8).flatten()
        if swizzled:
            tiles = codes.view(-1, -(-across // 4), 32, 4, 4).permute(0, 3, 2, 1, 4)
            codes = tiles.flatten(0, 2).flatten(1)
        else:
            codes = codes[: length * across].view(length, across)
        return replace(matrix, blocks=codes[:length, :across], block=block)
    across = -(-depth // _TILE)
    # Strips of 1x128 are stored block by block, and tiles of 128x128 row by row.
    if scale.numel() == length * across:
        strips = scale.as_strided((length, across), (1, length))
        return replace(matrix, blocks=strips, block=(_TILE, "fp32"))
    for tiles in (scale.t(), scale)[scale.stride(0) != 1 :] if scale.ndim == 2 else ():
        if len(tiles) == -(-length // _TILE) and tiles.shape[1] >= across:
            return replace(matrix, blocks=tiles[:, :across], block=(_TILE, "fp32"), down=_TILE)
    raise Unreadable(f"its scales have shape {tuple(scale.shape)}")


def _factors(stored: Tensor, scale: Scale) -> Tensor:
    factors = stored.double() / scale.unit
    return factors if scale.direction == "decode" else factors.reciprocal()


def _decode(codes: Tensor, table: Tensor) -> Tensor:
    if table.shape[1] > 1:
        return table[codes.int()].flatten(1)
    if codes.stride(1) != 1 and codes.stride(0) == 1:  # walking memory in order is much faster
        return _decode(codes.t(), table).t()
    return table[:, 0].index_select(0, codes.flatten().int()).view(codes.shape)


@lru_cache(16)
def _table(name: str, lane: Any) -> Tensor:
    """For each byte, the values of the codes in it."""
    fmt = ELEMENT_FORMATS.get(name, E8M0)
    codes = oracle.unpack(np.arange(256, dtype=np.uint8)[:, None], fmt, fmt.codes_per_byte)
    return host.upload(oracle.decode(codes, fmt), lane[0])
