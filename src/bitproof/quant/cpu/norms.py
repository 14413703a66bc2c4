"""The sum of squares behind a gradient norm."""

import torch
from torch import Tensor

from bitproof.quant.cpu import LANES
from bitproof.quant.cpu.jit import GRAIN, Kernel
from bitproof.quant.cpu.lanes import F64, Value, Variable, constant, loop, minimum
from bitproof.quant.cpu.matrix import Matrix, Scalars


def squares(flat: Tensor) -> Tensor:
    """The sum of squares of each GRAIN elements, in float64, which holds any float32's square."""
    sums = flat.new_empty(1, -(-len(flat) // GRAIN), dtype=torch.float64)
    _squares(sums.shape[1], GRAIN, flat.contiguous().view(1, -1), sums)
    return sums[0]


@Kernel
def _squares(run: Value, x: Matrix, sums: Scalars) -> None:
    total = Variable(constant(0.0, F64, LANES))
    for column in loop(run * GRAIN, minimum((run + 1) * GRAIN, x.columns), LANES):
        wide = x.load(0, column).to(F64)
        total.value += wide * wide
    sums[0, run] = total.value.reduce(Value.__add__)
