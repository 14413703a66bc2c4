"""Compares a norm and clipped gradients with float64, and names the known ways to miss them."""

import math

import ml_dtypes
import numpy as np

from bitproof.judge.check import holds
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.clipping import NORM_ERROR, clipped

_ROUNDINGS = 8  # of a norm or a factor that is computed in 16 bits, over tensors and over ranks


def coarsest(dtypes):
    """The 16-bit type among these that has the fewest digits, if there is one."""
    narrow = [ml_dtypes.finfo(dtype) for dtype in dtypes if np.dtype(dtype).itemsize == 2]
    return max(narrow, key=lambda info: info.eps, default=None)


def check_norm(check, got, want, narrow=None, predictions=None):
    """Returns the norm that the gradients must be clipped by. If it is excused, that is `got`.

    `narrow` is from `coarsest`. `predictions` have, for a cause, the lowest and the highest norm.
    """
    predictions = dict(predictions or {})
    if narrow:
        room = _ROUNDINGS * float(narrow.eps) / 2 * want
        predictions[f"That is within the rounding of {narrow.dtype}"] = want - room, want + room
        if want + room > float(narrow.max):
            predictions[f"The norm is beyond the range of {narrow.dtype}"] = math.inf, math.inf
    if not 2.0**-75 < want < 2.0**64:
        lost = math.inf if want > 1 else 0
        predictions["The squares are beyond the range of float32"] = lost, lost

    def cause():
        fits = (text for text, (low, high) in predictions.items() if low <= got <= high)
        return next(fits, None)

    error = abs(got - want) / want
    check.output("norm", np.float64(got), np.float64(want))
    with check.explaining(cause):
        check.at_most("relative error of the norm", error, NORM_ERROR, f"{got:.9g} for {want:.9g}")
    return want if error <= NORM_ERROR else got


def near(norm):
    return norm * (1 - NORM_ERROR), norm * (1 + NORM_ERROR)


def check_clipped(check, name, got, want, narrow=None, predictions=None):
    """`want(room)` gives the estimate, if the clipping factor may be off by that share."""
    predictions = dict(predictions or {})
    if narrow:
        rounded = want(_ROUNDINGS * float(narrow.eps) / 2)
        predictions[f"The clipping factor is within the rounding of {narrow.dtype}"] = rounded

    def cause():
        fits = (
            t
            for t, own in predictions.items()
            if holds(lambda c, own=own: c.within(name, got, own))
        )
        return next(fits, None)

    with check.explaining(cause):
        check.within(name, got, want(0))


def clipped_within(grad, norm, max_norm, dtype, room):
    exact = clipped(grad, norm, max_norm, dtype)
    return Estimate(exact.value, exact.slack + room * np.abs(exact.value))
