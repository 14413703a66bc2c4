"""The checks of one matrix. docs/exports.md gives the reason for each limit."""

import numpy as np

from bitproof.formats import E2M1, E4M3, E8M0
from bitproof.judge.check import Check, Mismatch, first
from bitproof.judge.claims import times
from bitproof.judge.weights.causes import NOT_NEAREST, Blame, blame
from bitproof.judge.weights.coded import Coded, widened
from bitproof.judge.weights.fit import Fit, expected_error, fit
from bitproof.oracle import Array
from bitproof.recipes import NVFP4_RANGE

OFF, MISFITS = "codes that are not the nearest", "scales that do not fit their tile"
# Limits on a tile's amax, as a share of the largest value that its scale can express.
_CLIPPED = 1.4
_WASTED = {4: 1 / 4, 8: 2.0**-12}  # by the bits of an element
_USUALLY_WASTED = 0.45  # for the median tile in 4 bits
_FLUSHED = {4: 0.6, 8: 0.25}  # of the elements that are not zero
_ROWS = 64  # in which those are counted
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
    check: Check, x: Array, coded: Coded, where: str = "", *, explain: bool = True
) -> None:
    """`where` names the expert. The figures are those of the matrix with the largest error.

    Finding a failure's cause takes several more passes, so it is done only to `explain`.
    """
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
    check.measure(OFF, found.off, 0)
    culprit: Blame | None
    if found.off:
        culprit = blame(x, coded, found) if explain else Blame(names.codes, NOT_NEAREST)
    else:
        culprit = _misfit(check, coded, found) or _flushed(check, x, coded)
    if culprit:
        check.locate(names.codes, found.off_tiles)
        mismatch = failure(culprit, where)
        sizes = f"Its error is {100 * found.error:.4g}%, where the format gives {expected:.3%}"
        mismatch.args = (f"{mismatch}\n{sizes}",)
        raise mismatch
    if found.amax.any():
        check.covers |= {"values", "weights"}


def _flushed(check: Check, x: Array, coded: Coded) -> Blame | None:
    """Even if each zero is the nearest code and the scale fits an outlier, the weight is lost."""
    rows = np.unique(np.linspace(0, len(x) - 1, _ROWS).astype(int))
    original = widened(x[rows])
    lost = (coded.decoded(rows) == 0) & (original != 0)
    share = np.count_nonzero(lost) / (np.count_nonzero(original) or 1)
    # Pruning and weight decay leave elements that are as good as zero, and they may be many.
    if np.linalg.norm(original[lost]) <= 2.0**-8 * np.linalg.norm(original):
        return None
    check.measure("share that is flushed to zero", share, limit := _FLUSHED[coded.format.bits])
    detail = f"{share:.0%} of its elements"
    return (
        Blame(coded.names.scales, "scales flush the weights to zero", detail)
        if share > limit
        else None
    )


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
    check.measure(MISFITS, int(np.sum(clipped | wasted)), 0)
    for wrong, cause in ((clipped, "scales clip the weights"), (wasted, "scales waste the range")):
        if wrong.any():
            at = first(wrong)
            at_most = coded.kind == "nvfp4" and coded.scales[at] == E4M3.max
            name = names.factor if names.factor and at_most else names.scales
            detail = f"{wrong.sum()} of {wrong.size}. That at {list(at)} is {times(1 / used[at])}"
            return Blame(name, cause, detail)
    return None
