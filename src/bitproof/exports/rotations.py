"""Matrices that an exporter multiplies activations by, and how one is recovered from weights."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rotation:
    """It multiplies each run of `len(matrix)` channels from the right."""

    matrix: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "Rotation":
        """For any invertible matrix."""
        inverse = torch.linalg.inv_ex(matrix.double()).inverse
        return cls(matrix.float(), inverse.float())

    def fits(self, channels: int) -> bool:
        return channels % len(self.matrix) == 0

    def __call__(self, x: Tensor) -> Tensor:
        return _by_runs(x, self.matrix)

    def undo(self, x: Tensor) -> Tensor:
        return _by_runs(x, self.inverse)

    def reversed(self) -> "Rotation":
        return Rotation(self.inverse, self.matrix)

    def reader(self, weight: Tensor) -> Tensor:
        """The weight that gives the same output as this one, from a rotated input."""
        return _by_runs(weight, self.inverse.T)

    def writer(self, weight: Tensor) -> Tensor:
        """The weight that gives this one's output, rotated."""
        return self(weight.T).T


def between(before: Tensor, after: Tensor, size: int) -> tuple[Rotation, Rotation]:
    """The orthogonal matrix that takes `before` nearest to `after`, by Procrustes' method.

    If the rows of `before` sum to zero, one direction is left open. So the second result is the
    first with the least determined direction mirrored.
    """
    cross = before.reshape(-1, size).T @ after.reshape(-1, size)
    left, _, right = torch.linalg.svd(cross.nan_to_num(0, 0, 0).double())
    best = left @ right
    mirrored = best - 2 * torch.outer(left[:, -1], right[-1])
    first, second = (Rotation(own.float(), own.T.float()) for own in (best, mirrored))
    return first, second


def _by_runs(x: Tensor, matrix: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)
