"""Gathers experts' weights as codes. FSDP2 gives each rank whole experts, so no amax is shared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitproof.quant.ops import flatten, unflatten
from bitproof.quant.quantizers import quantize_matrix
from bitproof.quant.tensor import layout
from bitproof.recipes import Spec


@dataclass(frozen=True)
class ExpertPayload:
    """Each expert is one row of bytes: the codes and scales of each copy that is sent."""

    spec: Spec
    shape: Sequence[int]  # of the whole weight
    copies: Sequence[bool]  # `columnwise`, for each
    world: int

    def _parts(self) -> list[tuple[tuple[int, int], torch.dtype, int]]:
        """The shape, the dtype and the bytes of each."""
        _, rows, columns = self.shape
        return [
            (shape, dtype, math.prod(shape) * dtype.itemsize)
            for columnwise in self.copies
            for shape, dtype in layout(
                self.spec, (columns, rows) if columnwise else (rows, columns)
            )
        ]

    def pack(self, own: Tensor) -> Tensor:
        """This rank's experts, padded to the number that the first rank has."""
        width = sum(size for *_, size in self._parts())
        payload = own.new_zeros(-(-self.shape[0] // self.world), width, dtype=torch.uint8)
        for row, matrix in zip(payload, own, strict=False):
            parts = (quantize_matrix(matrix, self.spec, copy, None) for copy in self.copies)
            torch.cat([t.flatten().view(torch.uint8) for some in parts for t in some], out=row)
        return payload.flatten()

    def unpack(self, gathered: Tensor) -> list[Tensor]:
        """The parts of the rowwise and then of the columnwise copy, each stacked over experts."""
        experts, _, columns = self.shape
        sizes = [size for *_, size in self._parts()]
        pieces = gathered.view(-1, sum(sizes))[:experts].split(sizes, dim=1)
        parts = [
            piece.flatten().clone().view(dtype).view(experts, *shape)
            for piece, (shape, dtype, _) in zip(pieces, self._parts(), strict=True)
        ]
        if len(self.copies) == 1:
            rowwise = (unflatten(list(one), self.spec, columns) for one in zip(*parts, strict=True))
            turned = [flatten(q.transposed()) for q in rowwise]
            parts += map(torch.stack, zip(*turned, strict=True))
        return parts
