"""What a GEMM declares about its arithmetic, and the errors that sound kernels of that kind make.

docs/limits.md explains the constants.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import ml_dtypes
import numpy as np

from bitproof.errors import unknown
from bitproof.oracle.bounds import UNIT
from bitproof.oracle.elements import Array
from bitproof.oracle.operand import Operand
from bitproof.oracle.schedules import PROMOTION_INTERVAL, Schedule, multiply
from bitproof.oracle.tensor_cores import GPUS, UNITS, Unit, unit_for

f32 = np.float32
Accumulation = Literal["emulated", "promoted", "fast"]
LONGEST_INTERVAL = 512  # terms; a kernel that promotes less often counts as not promoting
_IN_PLACE_SPLITS = 8


@dataclass(frozen=True)
class Mode:
    # "emulated" is float32 in any order. The other two run on tensor cores, and differ only where
    # the accumulator is narrow: for FP8 on Ada and Hopper. "fast" admits kernels that promote.
    accumulation: Accumulation = "emulated"
    # One of GPUS. None is any of them, or no GPU at all under emulation.
    gpu: str | None = None
    # Split-K may round partial sums to the output type, as torch lets bf16 and fp16 GEMMs do.
    reduced_split: bool = False

    def __post_init__(self) -> None:
        if self.accumulation not in get_args(Accumulation):
            raise unknown("accumulation", self.accumulation, get_args(Accumulation))
        if self.gpu is not None and self.gpu not in GPUS:
            raise unknown("GPU", self.gpu, GPUS)

    def __str__(self) -> str:
        if self.accumulation == "emulated":
            return "float32 accumulation"
        return f"{self.accumulation} accumulation on {self.gpu or 'any GPU'}"


EMULATED = Mode()


def units_of(mode: Mode, left: Operand, right: Operand) -> list[Unit]:
    """The units that may run this GEMM. A GPU may widen operands for its 16-bit unit."""
    if mode.accumulation == "emulated":
        return [UNITS[mode.gpu, "16-bit"]] if mode.gpu else []
    gpus = [mode.gpu] if mode.gpu else GPUS
    own = [unit for gpu in gpus if (unit := unit_for(gpu, left, right))]
    return list(dict.fromkeys(own or [UNITS[gpu, "16-bit"] for gpu in gpus]))


def _longest_chain(mode: Mode, unit: Unit, operand: Operand) -> int | None:
    """The most terms that one accumulator may take. None is all of them."""
    if operand.blocks and operand.blocks.kind == "fp32":
        return -(-operand.blocks.width // unit.chunk) * unit.chunk
    return LONGEST_INTERVAL if unit.is_narrow and mode.accumulation == "promoted" else None


def schedules_of(mode: Mode, left: Operand, right: Operand, dtype: np.dtype) -> list[Schedule]:
    """Schedules that span what the mode allows, from its longest chains to its shortest."""
    schedules = []
    for unit in units_of(mode, left, right):
        longest = _longest_chain(mode, unit, left)
        schedules.append(Schedule(unit, longest))
        if unit.is_narrow and min(longest or left.depth, left.depth) > PROMOTION_INTERVAL:
            schedules.append(Schedule(unit, PROMOTION_INTERVAL))
            if longest is None:
                schedules.append(Schedule(unit, splits=3))
    if schedules and mode.reduced_split and dtype != f32:
        unit, interval = schedules[-1].unit, schedules[-1].interval
        schedules.append(Schedule(unit, interval, 3, "rounded"))
        schedules.append(Schedule(unit, interval, _IN_PLACE_SPLITS, "in_place"))
    return schedules


@np.errstate(all="ignore")
def sound_results(mode: Mode, left: Operand, right: Operand, dtype: np.dtype) -> Array:
    """[kernels, m, n]: what sound kernels give, before their last rounding to `dtype`."""
    results = [
        multiply(left, right, schedule, dtype=f32 if schedule.reduction == "float32" else dtype)
        for schedule in schedules_of(mode, left, right, dtype)
    ]
    if mode.accumulation == "emulated":
        # One running sum is float32's worst order. NumPy adds along the first axis one by one.
        a, b = (np.ascontiguousarray(side.exact().T, f32) for side in (left, right))
        terms = np.einsum("km,kn->kmn", a, b)
        results += [terms.sum(axis=0), terms[::-1].sum(axis=0)]
    return np.array(results, np.float64)


def float32_noise(depth: int) -> float:
    """The typical error of a scaled float32 sum in a bad order, relative to its size."""
    return (depth / 4 + 2) * UNIT


def noise(mode: Mode, left: Operand, right: Operand, dtype: np.dtype) -> float:
    """The typical error of the mode on random data, relative to the size of the sum.

    A schedule can be exact by luck, above all on a few outputs. No limit falls below this.
    """
    cuts = [
        math.sqrt(min(_longest_chain(mode, unit, left) or left.depth, left.depth))
        * 2.0 ** -(unit.result_bits + 3)
        for unit in units_of(mode, left, right)
    ]
    partial_sums = float(ml_dtypes.finfo(dtype).eps) / 4 if mode.reduced_split else 0
    return float32_noise(left.depth) + max(cuts, default=0) + partial_sums
