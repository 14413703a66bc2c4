"""Accounts for what a script does to a gradient between its backward passes and its step.

Each change is accepted only if, applied to the sum of the passes, it gives the gradient.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bitproof.audit.checks.copies import Totals, Values
from bitproof.audit.checks.sums import FEW, UNIT, Sum
from bitproof.oracle import Array

MASKED = "some elements are set to zero"
CLAMPED = "it is clipped by value"
_ENOUGH = 16  # elements, for a factor to be compared with other weights'
_GAUSSIAN = 6.5  # no element of noise is this many times its root mean square


@dataclass(frozen=True)
class Change:
    text: str
    factor: float = math.nan  # of the sum, if enough elements still show it


def account_for(found: Sum, weight: Values, totals: Totals | None, side: int) -> Change | None:
    """`side` is the number of columns in each grid of the sample."""
    return (
        _masked(found)
        or _clamped(found)
        or _decayed(found, weight)
        or _centred(found, totals, side)
    )


def is_round(number: float, tolerance: float) -> bool:
    """Whether it has one significant digit, as a limit that a person chose mostly has."""
    return number > 0 and math.isclose(number, float(f"{number:.0e}"), rel_tol=tolerance)


def is_clamped_elsewhere(
    totals: Totals | None, amaxes: Collection[float], tolerance: float
) -> bool:
    """Whether its largest elements were cut off. `amaxes` are those of the other gradients."""
    if totals is None:
        return False
    return is_round(totals.amax, tolerance) and (totals.at_amax > 1 or totals.amax in amaxes)


def is_unrelated(found: Sum) -> bool:
    kept = found.gradient != 0
    agree = np.sum(np.sign(found.gradient[kept]) == np.sign(found.total[kept]))
    cosine = found.gradient @ found.total / np.linalg.norm(found.gradient) / found.size
    return bool(kept.sum() >= 32 and agree < 0.65 * kept.sum() and cosine < 0.3)


def may_be_noise(found: Sum, totals: Totals | None, size: int, factor: float) -> bool:
    """Whether it is far larger than the sum times the largest usual `factor`, and Gaussian."""
    if totals is None or np.linalg.norm(found.gradient) < 2 * factor * found.size:
        return False
    rms = math.sqrt(totals.power / size)
    tails = np.mean(found.gradient**4) / np.mean(found.gradient**2) ** 2
    return bool(totals.amax < _GAUSSIAN * rms and 2 < tails < 5)


def _fits(found: Sum, want: Array, factor: float) -> bool:
    room = factor * found.limit + found.underflow
    return bool(factor > 0 and np.linalg.norm(found.gradient - want) <= room)


def _masked(found: Sum) -> Change | None:
    kept = found.gradient != 0
    if kept.all() or np.linalg.norm(found.total[kept]) <= 2 * found.limit:
        return None
    factor, _ = found.error(found.total, kept)
    if kept.sum() >= FEW and _fits(found, factor * found.total * kept, factor):
        return Change(MASKED, factor)
    return None


def _clamped(found: Sum) -> Change | None:
    gradient, total = found.gradient, found.total
    top = np.abs(gradient).max()
    cut = np.abs(gradient) == top
    free = ~cut & (gradient != 0)
    if np.linalg.norm(total[free]) <= found.limit:  # only signs are left
        wrong = np.sign(gradient) != np.sign(total)
        if cut.sum() >= FEW and np.linalg.norm(total[wrong]) <= found.limit:
            return Change("only its signs are kept" if cut.mean() > 0.9 else CLAMPED)
        return None
    factor, _ = found.error(total, free)
    if _fits(found, np.clip(factor * total, -top, top), factor):
        return Change(CLAMPED, factor if free.sum() >= _ENOUGH else math.nan)
    return None


def _decayed(found: Sum, weight: Values) -> Change | None:
    values = found.of(weight)
    for name, penalty in (("weight decay", values), ("an L1 penalty", np.sign(values))):
        if len(values) < 2 * FEW or not penalty.any():
            break
        basis = np.stack([found.total, penalty], axis=1)
        (factor, decay), *_ = np.linalg.lstsq(basis, found.gradient, rcond=None)
        rest = np.linalg.norm(found.gradient - basis @ (factor, decay))
        limit = factor * found.limit + UNIT * np.linalg.norm(found.gradient)
        # The sum must still show, or a gradient that is only the decay would pass.
        noise = max(rest, 2.0**-24 * np.linalg.norm(found.gradient))
        if decay > 0 and rest <= limit and 4 * noise < factor * found.size:
            return Change(f"{name} of {decay:.2g} is added", factor)
    return None


def _centred(found: Sum, totals: Totals | None, side: int) -> Change | None:
    """Each row of the whole gradient sums to zero, and is the sum's row less one number."""
    if totals is None or side < FEW or totals.row_power > (4 * UNIT) ** 2 * totals.power:
        return None
    rows = np.flatnonzero(found.held) // side
    counts = np.bincount(rows)[rows]
    gradient, total = (
        v - np.bincount(rows, v)[rows] / counts for v in (found.gradient, found.total)
    )
    factor = float(gradient @ total / (total @ total))
    if factor > 0 and np.linalg.norm(gradient - factor * total) <= factor * found.limit:
        return Change("each row is centred", factor)
    return None
