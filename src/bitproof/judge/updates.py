"""Holds an optimizer's step on one parameter to its rule, on a sample of the elements."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from bitproof.judge.check import Check, Mismatch
from bitproof.judge.ledger import require
from bitproof.oracle import Array
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.optimizers import SGD, WEIGHT, Adam, State


@dataclass(frozen=True)
class Update:
    """Float64 copies from before and after the step. The weight is one entry of each."""

    before: State
    after: State
    gradient: Array
    dtypes: dict[str, np.dtype]  # of each entry of `after`

    @property
    def change(self) -> Array:
        return self.after[WEIGHT] - self.before[WEIGHT]


def check_rule(check: Check, update: Update, rule: SGD | Adam) -> Array:
    """Replay the step, and return the exact change of the weight."""
    coarsest = max((ml_dtypes.finfo(d) for d in update.dtypes.values()), key=lambda i: i.eps)
    unit = max(float(coarsest.eps) / 2, 2.0**-24)
    stepped = rule.step(update.before[WEIGHT], update.gradient, update.before, update.after, unit)
    # A fused kernel goes on with the float32 value of a moment that underflows when it is stored.
    normal = float(coarsest.smallest_normal)
    underflowed = np.zeros(update.gradient.shape, bool)
    for name, want in stepped.results.items():
        if name not in update.after:
            raise Mismatch(f"the optimizer keeps no {name}")
        dtype = update.dtypes[name]
        slack = want.slack + normal
        if name == WEIGHT:  # the decay and the update are each rounded
            slack = np.where(underflowed, np.inf, slack + 2.0**-23 * np.abs(want.value))
            slack = Estimate(update.before[WEIGHT], slack).rounded(dtype).slack
        elif isinstance(rule, Adam):
            underflowed |= (want.value != 0) & (np.abs(want.value) < normal)
        in_range = np.abs(want.value) < float(ml_dtypes.finfo(dtype).max) * (1 - 2.0**-6)
        kept = in_range & np.isfinite(slack)
        estimate = Estimate(want.value[kept], slack[kept]).rounded(dtype)
        check.within(name, update.after[name][kept], estimate)
    return stepped.update


def mistake_in(update: Update, rule: SGD | Adam) -> str | None:
    """For an update that fails `rule`, the known mistake that explains it, if there is one."""
    if not update.change.any():
        return "the weight did not change"
    if forgets(update):
        return "its moments are zero after the step"
    for description, other in rule.mistakes():
        try:
            check_rule(Check(), update, other)
        except Mismatch:
            continue
        return description
    return None


def forgets(update: Update) -> bool:
    """Whether a first moment was not stored. No variant of Adam means that."""
    moment = update.after.get("exp_avg")
    return bool(moment is not None and not moment.any() and np.abs(update.gradient).max() > 1e-6)


def check_any_rule(check: Check, update: Update, *, first: bool, maximize: bool) -> None:
    """What holds under every optimizer. On its `first` step, none has momentum to go uphill on."""
    if not (np.isfinite(update.gradient).all() and np.isfinite(update.before[WEIGHT]).all()):
        return
    finite = bool(np.isfinite(update.after[WEIGHT]).all())
    problem = "the weight is no longer finite, though its gradient is"
    require(check, "the weight stays finite", finite, problem)
    change, gradient = update.change, update.gradient
    if first and change.any() and gradient.any():
        # With few elements, weight decay alone could point the way that the gradient does.
        cosine = change @ gradient / np.linalg.norm(change) / np.linalg.norm(gradient)
        decays = change @ update.before[WEIGHT] < -0.9 * np.linalg.norm(change) * np.linalg.norm(
            update.before[WEIGHT]
        )
        uphill = (-cosine if maximize else cosine) > 0.5 and len(change) >= 16 and not decays
        require(check, "the first step goes downhill", not uphill, "the update goes uphill")
