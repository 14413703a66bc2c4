"""The checks of one matrix. docs/exports.md gives the reason for each limit."""

import numpy as np

from bitproof.formats import E2M1, E4M3, E8M0
from bitproof.judge.check import Check, Mismatch, first
from bitproof.judge.claims import times
from bitproof.judge.weights import calibration
from bitproof.judge.weights.calibration import Calibration
from bitproof.judge.weights.causes import NOT_NEAREST, Blame, blame
from bitproof.judge.weights.coded import Coded, widened
from bitproof.judge.weights.fit import Fit, expected_error, fit
from bitproof.oracle import Array
from bitproof.recipes import NVFP4_RANGE

# Limits on a tile's amax, as a share of the largest value that its scale can express.
_CLIPPED = 1.4
_WASTED = {4: 1 / 4, 8: 2.0**-12}  # by the bits of an element
_USUALLY_WASTED = 0.45  # for the median tile in 4 bits
_LEAST_AMAX = 1e-4  # exporters raise a smaller one to as much as this


def failure(culprit: Blame, where: str = "") -> Mismatch:
    detail = f": {culprit.detail}" if culprit.detail else ""
    return Mismatch(f"{culprit.tensor}{where}: {culprit.cause}{detail}").graded(
        "wrong-value", culprit.cause
    )


def not_finite(name: str, where: str = "") -> Mismatch:
    cause = "it holds NaN or infinity"
    return failure(Blame(name, cause), where).graded("not-finite", cause)


@np.errstate(all="ignore")
def check_weight(
    check: Check, x: Array, coded: Coded, moved: Calibration | None = None, where: str = ""
) -> None:
    """`where` names the expert. The figures are those of the matrix with the largest error."""
    names = coded.names
    for name, stored in ((names.factor, coded.factor), (names.scales, coded.scales)):
        if name and not np.isfinite(stored).all():
            raise not_finite(name, where)
    found = fit(x, coded)
    if not np.isfinite(found.amax).all():
        raise not_finite(f"the original of {names.codes}", where)
    expected = expected_error(x, coded, found.amax)
    if not found.error <= check.figures.get("error", -1):
        check.figures = {"expected": expected}
        check.figures |= {"error": found.error} if np.isfinite(found.error) else {}
    if found.off and not np.isfinite(coded.values()).all():
        raise not_finite(names.codes, where)
    if found.off and moved:
        culprit = _check_moved(check, x, coded, found, moved, expected)
    else:
        check.measure("codes that are not the nearest", found.off, 0)
        culprit = blame(x, coded, found) if found.off else _misfit(check, coded, found)
    if culprit:
        check.locate(names.codes, found.off_tiles)
        mismatch = failure(culprit, where)
        sizes = f"Its error is {100 * found.error:.4g}%, where the format gives {expected:.3%}"
        mismatch.args = (f"{mismatch}\n{sizes}",)
        raise mismatch
    if found.amax.any():
        check.covers |= {"values", "weights"}


def _check_moved(
    check: Check, x: Array, coded: Coded, found: Fit, moved: Calibration, expected: float
) -> Blame | None:
    """Whom to blame, if it is farther from its original than that calibration explains."""
    original, decoded = widened(x), coded.decoded()
    if moved == "rescaled":
        error, factor = calibration.residual(original, decoded)
        gain, most = max(factor, 1 / factor) if factor > 0 else np.inf, calibration.FACTORS
        check.figures["error"] = error if np.isfinite(error) else 1.0
    else:
        error = float(np.linalg.norm(decoded - original) / np.linalg.norm(original))
        gain, most = calibration.worst_gain(original, decoded, coded), calibration.GAIN
    check.measure(f"error of a {moved} weight", error, calibration.ERROR * expected)
    check.measure(f"gain of a {moved} weight", gain, most)
    names = coded.names
    if coded.kind == "float" and (coded.down(np.maximum, found.amax)[coded.scales == 0] > 0).any():
        return Blame(names.scales, "a scale is zero")
    if error <= calibration.ERROR * expected and gain <= most:
        return None
    if (culprit := blame(x, coded, found)).cause != NOT_NEAREST:
        return culprit
    if gain > most:
        detail = f"the weight, or a tile of it, is off by a factor of {gain:.3g}"
        return Blame(names.scales, "scales do not belong to their codes", detail)
    return Blame(names.codes, "it is farther from its original than calibration explains")


def _misfit(check: Check, coded: Coded, found: Fit) -> Blame | None:
    """The codes may be the nearest ones under a scale that clips, or that wastes the range."""
    names, fmt = coded.names, coded.format
    amax = coded.down(np.maximum, found.amax)
    used = amax / (coded.scales * np.float32(coded.factor * fmt.max))
    # Below this, no scale of the format fits a tile.
    small = {
        "float": max(_LEAST_AMAX, amax.max() * 2.0**-10),
        "mx": fmt.max * 2.0 ** (E8M0.emin + 2),
        "nvfp4": E2M1.max * 2.0**E4M3.emin * coded.factor,
    }[coded.kind]
    judged = amax > small
    if names.factor and 0 < amax.max() < NVFP4_RANGE * coded.factor * 2.0**-10:
        return Blame(names.factor, "the scale wastes the range of the block scales")
    clipped, wasted = judged & ~(used <= _CLIPPED), judged & (used < _WASTED[fmt.bits])
    if fmt.bits == 4 and judged.sum() >= 64 and np.median(used[judged][::7]) < _USUALLY_WASTED:
        wasted = judged & (used < _USUALLY_WASTED)
    check.measure("scales that do not fit their tile", int(np.sum(clipped | wasted)), 0)
    for wrong, cause in ((clipped, "scales clip the weights"), (wasted, "scales waste the range")):
        if wrong.any():
            at = first(wrong)
            at_most = coded.kind == "nvfp4" and coded.scales[at] == E4M3.max
            name = names.factor if names.factor and at_most else names.scales
            detail = f"{wrong.sum()} of {wrong.size}. That at {list(at)} is {times(1 / used[at])}"
            return Blame(name, cause, detail)
    return None
