"""A matrix as an exporter stored it. Its scales are taken as given, whatever rule made them."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from bitproof.formats import Format
from bitproof.oracle import BF16, Array, decode, unpack

Kind = Literal["float", "mx", "nvfp4"]
ALL = slice(None)


@dataclass(frozen=True)
class Names:
    """The stored tensors that a failure can name."""

    codes: str
    scales: str
    factor: str | None = None


@dataclass(frozen=True)
class Coded:
    codes: Array  # uint8, packed as the format says
    format: Format
    kind: Kind
    scales: Array  # the float32 factor that decodes each tile
    tile: tuple[int, int]
    names: Names
    factor: float = 1.0  # of the whole matrix

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.format.codes_per_byte

    def values(self, rows: slice | Array = ALL) -> Array:
        """The value of each code, unscaled."""
        return _table(self.format).take(self.codes[rows]).view(np.float32)

    def row_factors(self, rows: slice | Array = ALL) -> Array:
        """For each of these rows, the factor of each of its tiles."""
        at = np.arange(*rows.indices(len(self.codes))) if isinstance(rows, slice) else rows
        return self.scales[at // self.tile[0]] * np.float32(self.factor)

    def spread(self, per_tile: Array) -> Array:
        """From [rows, tiles] to a shape that broadcasts against the elements."""
        if per_tile.shape[1] == 1:
            return per_tile
        return np.repeat(per_tile, self.tile[1], axis=1)[:, : self.shape[1]]

    @np.errstate(all="ignore")
    def decoded(self, rows: slice | Array = ALL) -> Array:
        values = self.values(rows)
        values *= self.spread(self.row_factors(rows))
        return values

    def across(self, reduce: np.ufunc, x: Array) -> Array:
        """From the elements to [rows, tiles]."""
        width = self.tile[1]
        if width not in (16, 32) or x.shape[1] % width:
            return reduce.reduceat(x, np.arange(0, x.shape[1], width), axis=1)
        flat = x.ravel()
        for _ in range(width.bit_length() - 1):  # NumPy is slow at many short reductions
            flat = reduce(flat[::2], flat[1::2])
        return flat.reshape(len(x), -1)

    def down(self, reduce: np.ufunc, x: Array) -> Array:
        """From [rows, tiles] to the shape of the scales."""
        height = self.tile[0]
        return x if height == 1 else reduce.reduceat(x, np.arange(0, len(x), height), axis=0)


@cache
def _table(fmt: Format) -> Array:
    """The values that each byte holds, as one item."""
    values = decode(unpack(np.arange(256, dtype=np.uint8)[:, None], fmt, fmt.codes_per_byte), fmt)
    return np.ascontiguousarray(values).view(f"u{4 * fmt.codes_per_byte}").ravel()


def widened(x: Array) -> Array:
    """A float32 copy."""
    if x.dtype == BF16:
        return np.left_shift(x.view(np.uint16), 16, dtype=np.uint32, order="C").view(np.float32)
    return x.astype(np.float32, order="C")
