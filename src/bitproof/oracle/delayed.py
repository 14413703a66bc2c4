"""The state of one tensor under delayed scaling."""

import numpy as np

from bitproof.oracle.elements import FLOAT32_MAX, Array
from bitproof.oracle.tensor import as_matrix, tile_amax
from bitproof.recipes import DelayedScaling


class DelayedState:
    def __init__(self, spec: DelayedScaling) -> None:
        self.spec = spec
        self.scale = np.float32(1)
        # Slot 0 collects the current step; the rest run from oldest to newest.
        self.history = np.zeros(spec.history_len, np.float32)

    def record(self, x: Array) -> None:
        amax = tile_amax(as_matrix(x.astype(np.float32)), (None, None), skip_nan=True)
        self.history[0] = max(self.history[0], amax.item())

    @np.errstate(all="ignore")
    def update(self) -> None:
        """End the step. A step that saw only zeros leaves the state as it was."""
        if self.history[0] == 0:
            return
        amax = self.history.max() if self.spec.algo == "max" else self.history[0]
        self.history = np.roll(self.history, -1)
        self.history[0] = 0
        if np.isfinite(amax):
            target = np.float32(self.spec.format.max * 2.0**-self.spec.margin)
            self.scale = min(target / amax, FLOAT32_MAX)
