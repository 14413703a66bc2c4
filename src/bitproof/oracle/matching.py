"""Names the schedule that gives a GEMM's very bits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from bitproof.oracle.elements import Array
from bitproof.oracle.operand import Operand
from bitproof.oracle.schedules import PROMOTION_INTERVAL, Schedule, multiply
from bitproof.oracle.tensor_cores import GPUS, UNITS, Unit, unit_for

_INTERVALS = (PROMOTION_INTERVAL, None, 64, 256, 32, 512)
_SPLITS = (1, 2, 4, 8, 3, 5, 6, 16)
_CORNER = slice(4)  # a schedule is tried on these rows and columns first


def matching_schedule(
    left: Operand, right: Operand, got: Array, gpu: str | None = None
) -> tuple[str, Schedule] | None:
    """The first schedule that gives the bits of `got`, and its name. Those of `gpu` go first."""
    corner = left.take(_CORNER), right.take(_CORNER)
    for name, schedule in _candidates(left, right, gpu):
        near = multiply(*corner, schedule)
        # The order of the scales moves a last bit or two, so one sum rules out all three orders.
        seen = got[_CORNER, _CORNER]
        low, high = ((near * np.float32(1 + s * 2.0**-21)).astype(got.dtype) for s in (-1, 1))
        if np.any((seen < np.minimum(low, high)) | (seen > np.maximum(low, high))):
            continue
        for scaling in ("product", "right_first", "left_first"):
            scaled = replace(schedule, scaling=scaling)
            if np.array_equal(multiply(left, right, scaled, dtype=got.dtype), got):
                return _in_words(name, scaled, left), scaled
    return None


def _candidates(left: Operand, right: Operand, gpu: str | None) -> Iterator[tuple[str, Schedule]]:
    units: dict[Unit, str] = {}
    for each in sorted(GPUS, key=lambda other: other != gpu):
        if unit := unit_for(each, left, right):
            units.setdefault(unit, f"the tensor cores of {each}")
            if unit is UNITS.get((each, "fp8")) and (each, "fp8 as fp16") in UNITS:
                units.setdefault(UNITS[each, "fp8 as fp16"], f"the fp16 tensor cores of {each}")
    by_block = left.blocks and left.blocks.kind == "fp32"
    for splits, (unit, name) in product(_SPLITS, units.items()):
        for interval in _INTERVALS if unit.is_narrow and not by_block else (None,):
            yield name, Schedule(unit, interval, splits)


def _in_words(unit: str, schedule: Schedule, left: Operand) -> str:
    words = [unit]
    if left.blocks and left.blocks.kind == "fp32":
        words.append(f"promoted after each block of {left.blocks.width}")
    elif schedule.interval:
        words.append(f"promoted every {schedule.interval} terms")
    else:
        words.append("not promoted")
    if schedule.splits > 1:
        words.append(f"K split in {schedule.splits}")
    if schedule.scaling != "product":
        words.append(f"the {schedule.scaling.removesuffix('_first')} scale first")
    return ", ".join(words)
