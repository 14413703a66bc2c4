"""A whole GEMM on tensor cores: how a kernel cuts K, and when it applies scales and bias."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from bitproof.errors import BadInput
from bitproof.oracle.elements import Array
from bitproof.oracle.gemm import fma
from bitproof.oracle.operand import Operand, check_pair
from bitproof.oracle.tensor_cores import Unit, chains, unit_for

f32 = np.float32
PROMOTION_INTERVAL = 128  # terms; that of cuBLASLt, CUTLASS and DeepGEMM on Hopper


@dataclass(frozen=True)
class Schedule:
    unit: Unit
    # Promotion: after this many terms, the accumulator is added to a float32 total and cleared.
    # None is one accumulator for all of K, as in fast accumulation. Float32 block scales promote
    # at the end of each block, whatever this says.
    interval: int | None = None
    splits: int = 1  # split-K: at most this many slices of K, which are merged in ascending order
    # The slices are merged in float32; or each is first "rounded" to the output type; or the
    # running total is kept "in_place" in the output, and so is rounded after each slice.
    reduction: Literal["float32", "rounded", "in_place"] = "float32"
    # The sum is multiplied by the float32 product of the two scales, or by one and then the other.
    scaling: Literal["product", "right_first", "left_first"] = "product"
    fused_bias: bool = False  # the last multiplication and the bias are rounded once, together

    def __post_init__(self) -> None:
        if self.splits < 1:
            raise BadInput(f"K cannot be split into {self.splits} slices")
        if self.interval is not None and (self.interval < 1 or self.interval % self.unit.chunk):
            raise BadInput(f"the interval {self.interval} is no multiple of {self.unit.chunk}")


def usual_schedule(gpu: str, left: Operand, right: Operand, *, fast: bool = False) -> Schedule:
    """What torch's GEMM is thought to do on this GPU, when it does not split K."""
    unit = unit_for(gpu, left, right)
    if unit is None:
        scales = f" with {left.blocks.kind} block scales" if left.blocks else ""
        raise BadInput(f"{gpu} has no tensor core for {left.element} x {right.element}{scales}")
    rowwise = any(np.unique(side.scale).size > 1 for side in (left, right))
    interval = PROMOTION_INTERVAL if unit.is_narrow and not fast else None
    return Schedule(unit, interval, scaling="right_first" if rowwise else "product")


@np.errstate(all="ignore")
def multiply(
    left: Operand,
    right: Operand,
    schedule: Schedule,
    bias: Array | None = None,
    dtype: DTypeLike = f32,
) -> Array:
    """left @ right^T + bias, with the bits that this schedule gives."""
    check_pair(left, right)
    slices = [
        _slice_sum(left.part(start, stop), right.part(start, stop), schedule)
        for start, stop in _slices(left, schedule.splits)
    ]
    if schedule.reduction == "float32":
        return _finish(sum(slices[1:], slices[0]), left, right, schedule, bias).astype(dtype)
    total = np.zeros((left.rows, right.rows), f32)
    for part in slices:
        part = _finish(part, left, right, schedule, None)
        if schedule.reduction == "rounded":
            total = total + part.astype(dtype).astype(f32)
        else:
            total = (total + part).astype(dtype).astype(f32)
    return (total if bias is None else total + bias.astype(f32)).astype(dtype)


def _slices(operand: Operand, splits: int) -> list[tuple[int, int]]:
    """A slice is a whole number of a kernel's tiles along K, and of blocks."""
    tile = 64 if operand.element in ("bf16", "fp16") else 128
    tile = int(np.lcm(tile, operand.blocks.width if operand.blocks else 1))
    depth = max(operand.depth, 1)
    length = -(-depth // (splits * tile)) * tile
    return [(start, start + length) for start in range(0, depth, length)]


def _slice_sum(left: Operand, right: Operand, schedule: Schedule) -> Array:
    total = np.zeros((left.rows, right.rows), f32)
    if left.depth == 0:
        return total
    if left.blocks and right.blocks and left.blocks.kind == "fp32":
        a, b = left.blocks.factors.astype(f32), right.blocks.factors.astype(f32)
        for block, part in enumerate(chains(schedule.unit, left, right, left.blocks.width)):
            total = fma(part, a[:, block, None] * b[None, :, block], total)
        return total
    for part in chains(schedule.unit, left, right, schedule.interval or left.depth):
        total += part
    return total


def _finish(
    total: Array, left: Operand, right: Operand, schedule: Schedule, bias: Array | None
) -> Array:
    a, b = np.asarray(left.scale, f32), np.asarray(right.scale, f32).T
    if schedule.scaling == "product":
        last = a * b
    else:
        first, last = (b, a) if schedule.scaling == "right_first" else (a, b)
        total = total * first
    if bias is None:
        return total * last
    if schedule.fused_bias:
        return fma(total, last, bias.astype(f32))
    return total * last + bias.astype(f32)
