"""`update/…` for what a sample of elements cannot show: whole matrices, twins, and bias."""

import math
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from bitproof.audit.checks.laws import rms
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.checks.rules import Step
from bitproof.audit.events import Array, State
from bitproof.audit.events.laws import Twins, WholeUpdate
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.claims import require
from bitproof.oracle import matrix_rules
from bitproof.oracle.optimizers import WEIGHT

_TWINS = 0.05  # of the update: how far two ways of taking one step may differ
_ITERATION = 0.15  # Newton-Schulz runs in bf16, and amplifies its roundings
_DEVIATIONS = 6
_BIAS = 0.1  # of a step of the format. Truncation has 0.5
_LEAST = 256  # elements that show a bias


def check_whole(ledger: Ledger, event: WholeUpdate) -> None:
    before, after = (
        {n: v.astype(np.float64) for n, v in own.items()} for own in (event.before, event.after)
    )
    gradient, change = event.gradient.astype(np.float64), after[WEIGHT] - before[WEIGHT]
    settings: dict[str, Any] = dict(event.settings)
    if not (np.isfinite(change).all() and np.isfinite(gradient).all() and gradient.any()):
        return
    # What the weight's own format loses of a change.
    lost = float(ml_dtypes.finfo(event.after[WEIGHT].dtype).eps) * rms(before[WEIGHT])
    if event.rule == "orthogonalizing":
        moments = [values for name, values in after.items() if name != WEIGHT]
        _check_flat(ledger, event, change, [gradient, *moments], before[WEIGHT])
        return
    with ledger.case("update", event.optimizer, "rule") as check:
        unit = max(float(ml_dtypes.finfo(event.gradient.dtype).eps), 1e-4)
        if event.rule == "Adafactor":
            smallest = float(ml_dtypes.finfo(event.after[WEIGHT].dtype).eps)
            state, wanted = matrix_rules.adafactor(before, gradient, settings, smallest)
            found, limit = change, 8 * unit
        else:
            state, found, wanted = matrix_rules.muon(before, gradient, change, settings)
            limit = _ITERATION
        for name, values in state.items():
            _compare(check, event, name, after[name], values, 4 * unit)
        if lost < rms(change) / 4:
            _compare(check, event, "update", found, wanted, limit + lost / rms(change))


def _compare(
    check: Check, event: WholeUpdate, name: str, got: Array, want: Array, limit: float
) -> None:
    if np.any(want):
        error = rms(got - want) / rms(want)
        problem = f"For {event.name}, that is not {event.rule}'s {name}"
        check.at_most(f"relative error of the {name}", error, limit, problem)


def _check_flat(
    ledger: Ledger, event: WholeUpdate, change: Array, sources: list[Array], weight: Array
) -> None:
    """Any variant of Muon changes the spectrum, so its update is no mix of its own inputs."""
    if not change.any():
        return
    mixed = np.stack(
        [own.ravel() for own in (*sources, weight) if own.shape == change.shape], axis=1
    )
    mixed = mixed / (np.linalg.norm(mixed, axis=0) + 1e-300)
    parts = mixed * np.linalg.lstsq(mixed, change.ravel(), rcond=1e-6)[0]
    update = change - parts[:, -1].reshape(change.shape)  # less the weight decay
    is_mix = rms(change.ravel() - parts.sum(axis=1)) < 0.02 * rms(update)
    values = np.linalg.svd(update, compute_uv=False)
    values = values[values > 0.02 * values[0]]
    problem = (
        f"it is Muon by its name or settings, and its update of {event.name} is not "
        "orthogonalized: that is a multiple of the gradient or the momentum, with singular values "
        f"{values[0] / values[-1]:.0f} times apart"
    )
    with ledger.case("update", event.optimizer, "orthogonal") as check:
        require(
            check,
            "its update is orthogonalized",
            not (is_mix and values[0] > 3 * values[-1]),
            problem,
        )


def check_twins(ledger: Ledger, event: Twins) -> None:
    changes = event.changes
    same = changes.get("same")
    if same is None or not 0 < rms(same) < math.inf:
        return
    apart = {name: rms(own - same) / rms(same) for name, own in changes.items()}
    if apart.get("redrawn", 1) > _TWINS / 4:  # its steps are random
        return
    if apart.get("doubled") == 0:
        ledger.warn("rate-ignored", event.optimizer)
    if apart.get("reloaded", 0) > _TWINS:
        ledger.warn("unsaved-state", event.optimizer)
    if "reversed" in apart:
        problem = "Does it share moments between weights, or count a step for each of them?"
        with ledger.case("update", event.optimizer, "twins") as check:
            name = "change of its step when its weights are in reverse order"
            check.at_most(name, apart["reversed"], _TWINS, problem)


@dataclass
class Roundings:
    """The errors with which one optimizer stores 16-bit weights, in steps of their format."""

    outward: list[float] = field(default_factory=lambda: [0.0, 0.0])  # their sum, and their count
    forward: float = 0.0  # their sum along the update
    far: int = 0  # how many did not go to the nearest value
    # Of each error with that of the step before: their products, and the squares of those.
    paired: Array = field(default_factory=lambda: np.zeros(2))
    power: float = 0.0  # of the errors that have such a pair
    last: dict[str, Array] = field(default_factory=dict)

    def add(self, name: str, step: Step, exact: Array, after: State) -> None:
        if step.dtypes[WEIGHT].itemsize != 2:
            return
        wanted = step.before[WEIGHT] + exact
        spacing = 2.0 ** np.floor(np.log2(np.abs(wanted))) * float(
            ml_dtypes.finfo(step.dtypes[WEIGHT]).eps
        )
        errors = (step.after[WEIGHT] - wanted) / spacing
        # An update of many steps has errors of its own that are larger than one.
        kept = (
            np.isfinite(errors)
            & (np.abs(exact) < 4 * spacing)
            & (exact != 0)
            & (np.abs(errors) < 1.5)
        )
        errors = np.where(kept, errors, 0)
        self.outward = [self.outward[0] + errors @ np.sign(wanted), self.outward[1] + kept.sum()]
        self.forward += errors @ np.sign(exact)
        self.far += int((np.abs(errors) > 0.6).sum())
        steady = errors[: after.samples[WEIGHT].held[0].sum()]
        if (last := self.last.get(name)) is not None and last.shape == steady.shape:
            self.paired += last @ steady, np.square(last * steady).sum()
            self.power += (last @ last + steady @ steady) / 2
        self.last[name] = steady

    def judge(self, ledger: Ledger, optimizer: str) -> None:
        total, count = self.outward
        if count < _LEAST:
            return
        # Rounding to nearest loses small updates, step after step. `rounded-updates` warns of that.
        is_random = self.far > count / 50
        limit = _BIAS + _DEVIATIONS * 0.5 / math.sqrt(count)
        with ledger.case("update", optimizer, "rounding") as check:
            for size, where in (
                (total, "from zero"),
                (self.forward * is_random, "along the update"),
            ):
                if abs(size) / count > limit:
                    raise Mismatch(
                        "its rounding of the weights is biased: on average they end "
                        f"{size / count:+.2f} steps of their format {where}. Does it truncate, or "
                        "draw its noise from too narrow a range?"
                    )
            check.measure("bias, in steps of the format", abs(total) / count, limit)
            if is_random and self.power:
                meaning = "Does its stochastic rounding draw the same random numbers in each step?"
                bound = _BIAS + _DEVIATIONS * math.sqrt(self.paired[1]) / self.power
                name = "correlation of the errors of two steps"
                check.at_most(name, abs(self.paired[0]) / self.power, bound, meaning)
            check.covers.add("values")
