"""One side of a GEMM, as the hardware sees it: elements, and the scales that decode them."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from bitproof.errors import BadInput, unknown
from bitproof.formats import ELEMENT_FORMATS
from bitproof.oracle.elements import Array
from bitproof.oracle.tensor import QuantizedArray

# For each type of element, the exponent of its smallest normal value.
EMIN = {name: fmt.emin for name, fmt in ELEMENT_FORMATS.items()}
EMIN |= {"bf16": -126, "fp16": -14, "fp32": -126}
BlockKind = Literal["fp32", "e8m0", "e4m3"]


@dataclass(frozen=True)
class Blocks:
    """Scales that change along K. Tensor cores apply E8M0 and E4M3 ones, and software the rest."""

    factors: Array  # [rows, ceil(K / width)]; multiplying by one decodes its block
    width: int
    kind: BlockKind = "fp32"


@dataclass(frozen=True)
class Operand:
    """A matrix [rows, K]. It stands for `values * blocks * scale`."""

    values: Array  # the unscaled elements, in any float dtype that holds them
    element: str  # a key of EMIN
    blocks: Blocks | None = None
    scale: Array | float = 1.0  # one factor, or one for each row. It is kept as [rows, 1]

    def __post_init__(self) -> None:
        if self.element not in EMIN:
            raise unknown("element type", self.element, EMIN)
        if self.values.ndim != 2:
            raise BadInput(f"an operand is a matrix, not of shape {self.values.shape}")
        rows, depth = self.values.shape
        scale = np.asarray(self.scale, np.float64).reshape(-1, 1)
        if len(scale) not in (1, rows):
            raise BadInput(f"an operand of {rows} rows cannot have {len(scale)} row scales")
        if self.blocks:
            shape = rows, -(-depth // self.blocks.width)
            if self.blocks.factors.shape != shape:
                raise BadInput(f"block scales have shape {self.blocks.factors.shape}, not {shape}")
        object.__setattr__(self, "values", self.values.astype(np.float32, copy=False))
        object.__setattr__(self, "scale", scale if len(scale) == rows else scale.repeat(rows, 0))

    @classmethod
    def of(cls, q: QuantizedArray) -> Self:
        first = q.spec.scales[0]
        factors = q.tile_factors()
        width = first.tile[1]
        if width is None:
            return cls(q.values(), q.spec.format.name, scale=factors)
        kinds: dict[str, BlockKind] = {"e8m0": "e8m0", "e4m3": "e4m3"}
        blocks = Blocks(factors, width, kinds[first.format.name] if first.format else "fp32")
        return cls(q.values(), q.spec.format.name, blocks, q.tensor_factor())

    @property
    def rows(self) -> int:
        return self.values.shape[0]

    @property
    def depth(self) -> int:
        return self.values.shape[1]

    def take(self, rows: Array | slice) -> Self:
        """Only these rows."""
        blocks = self.blocks and replace(self.blocks, factors=self.blocks.factors[rows])
        scale = np.asarray(self.scale)[rows]
        return replace(self, values=self.values[rows], blocks=blocks, scale=scale)

    def part(self, start: int, stop: int) -> Self:
        """Only these terms of the sum. `start` is the start of a block."""
        blocks = self.blocks
        if blocks:
            kept = slice(start // blocks.width, -(-stop // blocks.width))
            blocks = replace(blocks, factors=blocks.factors[:, kept])
        return replace(self, values=self.values[:, start:stop], blocks=blocks)

    def spread(self, per_block: Array) -> Array:
        """One entry for each block, repeated for each of its elements."""
        assert self.blocks
        return np.repeat(per_block, self.blocks.width, axis=1)[:, : self.depth]

    @np.errstate(all="ignore")
    def exact(self) -> Array:
        """The values that the operand stands for, in float64."""
        if self.blocks:
            return self.values * self.spread(self.blocks.factors * self.scale)
        return self.values * np.asarray(self.scale)


def check_pair(left: Operand, right: Operand) -> None:
    """Refuse operands that cannot be the two sides of left @ right^T."""
    if left.depth != right.depth:
        raise BadInput(f"cannot multiply rows of {left.depth} by rows of {right.depth}")
    a, b = (side.blocks and (side.blocks.width, side.blocks.kind) for side in (left, right))
    if a != b:
        raise BadInput(f"the operands' blocks do not line up: {a} and {b}")
