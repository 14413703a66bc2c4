"""The check of a tensor that is not quantized."""

import numpy as np

from bitproof.judge.check import Check
from bitproof.judge.weights.causes import Blame
from bitproof.judge.weights.coded import widened
from bitproof.judge.weights.verdict import failure, not_finite
from bitproof.oracle import Array

CHANGED = "it is not quantized, and has changed"
_ROWS = 4096  # that are compared at a time


@np.errstate(all="ignore")
def check_copy(check: Check, key: str, stored: Array, original: Array, where: str = "") -> None:
    """It equals the original, apart from a cast to another dtype."""
    got, want = np.atleast_1d(stored, original)
    change = None
    for start in range(0, len(got), _ROWS):
        part, before = got[start : start + _ROWS], want[start : start + _ROWS]
        cast, bits = before.astype(part.dtype, copy=False), f"u{part.itemsize}"
        differing = part.view(bits) != cast.view(bits)
        if differing.any() and "norm" in key and part.ndim == 1:
            # llm-compressor adds 1 to the norms of Gemma and its kin, and takes it off again.
            differing &= part != cast + part.dtype.type(1) - part.dtype.type(1)
        if differing.any() and not np.isfinite(widened(part[differing])).all():
            raise not_finite(key, where)
        if differing.any() and not change:
            at = np.unravel_index(differing.argmax(), differing.shape)
            place = [int(at[0] + start), *map(int, at[1:])]
            change = f"at {place}, {float(before[at]):.6g} became {float(part[at]):.6g}"
    if change:
        raise failure(Blame(key, CHANGED, change), where)
    check.at_most("changed elements", 0, 0)
