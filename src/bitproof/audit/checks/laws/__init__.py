"""Judges the events of `capture.laws`. docs/audit.md states each law."""

from collections import defaultdict, deque

import numpy as np

from bitproof.audit.events import Array

# A sound backward pass is about one rounding from its derivative, and up to four where it cancels.
ROUNDINGS = 16
FLOOR = 1e-3  # no limit is lower. Long sums in float32 come near it
BLIND = 0.6  # a wider limit would all but pass zeros
_SURE = 4
_STEPS = 3


def limit_of(unit: float) -> float:
    """The relative error that roundings of this size may explain."""
    return max(ROUNDINGS * unit, FLOOR)


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


class Excesses:
    """Errors as shares of their limits. A few random directions give a rough one, so the last steps
    count together, unless one is far over its limit.
    """

    def __init__(self) -> None:
        self._recent: dict[object, deque[float]] = defaultdict(lambda: deque(maxlen=_STEPS))

    def is_wrong(self, subject: object, excess: float) -> bool:
        (recent := self._recent[subject]).append(excess)
        return excess > _SURE or (len(recent) > 1 and rms(np.array(recent)) > 1)
