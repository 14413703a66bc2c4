"""Judges what still holds once calibration has moved a weight. The limits are choices."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from bitproof.judge.weights.causes import window, wrong_scales
from bitproof.judge.weights.coded import Coded, widened
from bitproof.judge.weights.fit import expected_error, fit, half_step, slack_of
from bitproof.oracle import Array

# GPTQ moves elements to make up for others' errors. AWQ and SmoothQuant scale rows and columns.
Calibration = Literal["compensated", "rescaled", "rotated"]
ERROR = 3.0  # times the format's own
GAIN = 1.2  # by which a compensated weight, or a large tile of it, may be too large or too small
FACTORS = 1000.0  # likewise for a rescaled one
_SPREAD = 0.15  # of the logarithms of the columns' factors, that noise can explain
_LARGE_TILE = 128  # elements


@np.errstate(all="ignore")
def _factors(x: Array, decoded: Array) -> tuple[Array, Array]:
    """Those for each row and each column that bring x nearest to `decoded`."""
    rows, columns = np.ones(len(x), np.float32), np.ones(x.shape[1], np.float32)
    products, powers = x * decoded, x * x
    for _ in range(8):
        columns = np.nan_to_num((rows @ products) / (rows**2 @ powers))
        rows = np.nan_to_num((products @ columns) / (powers @ columns**2))
    return rows, columns


@np.errstate(all="ignore")
def is_folded(x: Array, coded: Coded, norms: Iterable[tuple[Array, Array]]) -> bool:
    """Whether one of these norms, given before and after, makes up for the columns' factors."""
    rows = window(coded)
    logarithms = np.log(_factors(widened(x[rows]), coded.decoded(rows))[1])
    spread = _spread(logarithms)
    changes = (
        np.log((widened(after) + offset) / (widened(before) + offset))
        for before, after in norms
        for offset in (0, 1)  # Gemma's norms store their gain less 1
    )
    limit = max(_SPREAD, spread / 2)
    return spread <= _SPREAD or any(_spread(logarithms + change) < limit for change in changes)


def _spread(logarithms: Array) -> float:
    """Between the quartiles, since a small column may mostly underflow."""
    low, high = np.percentile(np.nan_to_num(logarithms, nan=-1e3, neginf=-1e3), (25, 75))
    return float(high - low) if low > -1e3 else np.inf


@np.errstate(all="ignore")
def residual(x: Array, decoded: Array) -> tuple[float, float]:
    """The error that the best factor for each row and column leaves, and the median factor."""
    rows, columns = _factors(x, decoded)
    left = np.linalg.norm(decoded - rows[:, None] * x * columns) / np.linalg.norm(decoded)
    return float(left), float(np.median(rows) * np.median(columns))


@np.errstate(all="ignore")
def worst_gain(x: Array, decoded: Array, coded: Coded) -> float:
    gains = np.array([np.vdot(x, decoded) / np.vdot(x, x)])
    if coded.tile[0] * coded.tile[1] >= _LARGE_TILE:
        products, powers = (coded.down(np.add, coded.across(np.add, x * y)) for y in (decoded, x))
        gains = np.append(gains, (products / powers)[powers > 1e-3 * powers.mean()])
    return float(np.where(gains > 0, np.maximum(gains, 1 / gains), np.inf).max())


@np.errstate(all="ignore")
def signs_of(x: Array, coded: Coded) -> Calibration | None:
    """The calibration that would explain this weight, for an export that does not say."""
    rows = window(coded)
    found = fit(x, coded)
    if found.off < x.size / 200 or wrong_scales(x, coded, found, rows):
        return None
    original, decoded = widened(x[rows]), coded.decoded(rows)
    expected = expected_error(x, coded, found.amax)
    left, factor = residual(original, decoded)
    if left < ERROR * expected and left < found.error / 1.2 and 1 / FACTORS < factor < FACTORS:
        # Rounding toward zero shrinks every row and column alike.
        gain = np.vdot(original, decoded) / np.vdot(original, original)
        uniform = np.linalg.norm(decoded - gain * original) / np.linalg.norm(decoded)
        return "rescaled" if left < uniform / 1.2 else None
    # GPTQ leaves the first column that it takes as it was, and moves later ones both ways.
    scaled = original / coded.spread(coded.row_factors(rows))
    scaled, values = scaled.clip(-coded.format.max, coded.format.max), coded.values(rows)
    off = abs(scaled - values) > half_step(abs(scaled), coded) + slack_of(coded) * abs(scaled)
    has_first = (~off.any(axis=0) & values.any(axis=0)).any()
    both_ways = 0.3 < np.mean(abs(values) < abs(scaled), where=off) < 0.7
    return "compensated" if found.error < ERROR * expected and has_first and both_ways else None
