"""The gradient that reaches an optimizer is the one that the backward passes of all ranks made."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitproof.judge import factors
from bitproof.judge.copies import Copy, Loss, distance, merged, norm
from bitproof.judge.factors import Suspicion, near
from bitproof.judge.ledger import Fault, Ledger, require
from bitproof.judge.sums import Reading, Sum

Parameter = tuple[str, list[Copy]]  # a name, and the ranks that hold it as one


@dataclass(frozen=True)
class Setting:
    """What is known of the step as a whole."""

    world: int
    by_hand: bool  # some parameters are split over the ranks without DTensor
    reworked: bool
    all_to_all: bool


@dataclass(frozen=True)
class _Judged:
    name: str
    copies: list[Copy]
    sum: Sum

    @property
    def first(self) -> Copy:
        return max(self.copies, key=lambda copy: (copy.clip is not None, len(copy.losses)))


class GradientJudge:
    """Some faults are told from an odd step only by coming again, so this keeps the last step."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.descriptions: dict[str, str] = {}  # of each optimizer's first step
        # For each optimizer, the subjects and texts of its last step, and since when they show.
        self._suspected: dict[str, dict[tuple[str, str], int]] = {}
        self._before: dict[tuple[str, str], int] = {}
        self._now: dict[tuple[str, str], int] = {}

    def judge(self, parameters: Sequence[Parameter], setting: Setting) -> None:
        by_optimizer = defaultdict(list)
        for name, copies in parameters:
            if judged := self._gather(name, copies, setting):
                by_optimizer[next(c.optimizer for c in copies if c.optimizer)].append(judged)
        for optimizer, some in by_optimizer.items():
            self._before = self._suspected.get(optimizer, {})
            self._now = self._suspected[optimizer] = {}
            self._judge_optimizer(optimizer, some, setting)

    def _gather(self, name: str, copies: list[Copy], setting: Setting) -> _Judged | None:
        gradient = merged(copy.gradient for copy in copies)
        if gradient is None or not any(copy.terms for copy in copies):
            return None
        found = Sum(gradient, copies, merged(copy.previous for copy in copies))
        with self.ledger.case("gradient", name) as check:
            for copy in copies:
                problem = "the gradient of the step before was not cleared, and is counted again"
                if copy.carried:
                    require(check, "it starts from zero", False, _fault(problem, copy, setting))
                if copy.gradient is None:
                    continue
                gap, limit = distance(copy.gradient, gradient), norm(gradient) * 2.0**-7
                if gap > limit and setting.all_to_all:
                    self.ledger.cannot_see("gradients of what may be experts on ranks", name)
                    return None
                if len(copies) > 1:
                    check.measure("difference between replicas", gap, limit)
                if gap > limit:
                    raise _fault(_unequal(copy, copies), copy, setting)
            return None if found.is_blind else _Judged(name, copies, found)
        return None

    def _judge_optimizer(self, optimizer: str, some: list[_Judged], setting: Setting) -> None:
        ledger = self.ledger
        reached = [judged for judged in some if judged.sum.gradient.any()]
        if not reached:
            text = "no gradient reaches the optimizer: they are cleared before its step"
            self._suspect(optimizer, Suspicion(text, sure=True))
            return
        fits = [judged.sum.error(judged.sum.total) for judged in reached]
        agreed = [factor for factor, error in fits if error <= 1]
        common = [statistics.median_low(agreed)] if len(agreed) >= 3 else []
        readings = []
        for judged in some:
            if not judged.sum.gradient.any():
                ledger.warn("gradients are dropped before the step", judged.name)
                continue
            first = judged.first
            usual = common + factors.usual_factors(first.losses, len(judged.copies), first.clip)
            reading = judged.sum.read(usual, scalars_too=not common)
            self._conclude(judged, reading, setting)
            if reading.kind in ("whole", "late"):
                readings.append((judged, reading))
        if readings:
            self._judge_factors(optimizer, readings, setting)

    def _conclude(self, judged: _Judged, reading: Reading, setting: Setting) -> None:
        name = judged.name
        losses = judged.first.losses
        if reading.kind == "changed" or (reading.kind == "unrelated" and setting.reworked):
            self.ledger.warn("the script changes gradients in a way that is not judged", name)
            return
        with self.ledger.case("gradient", name) as check:
            if reading.kind == "late":
                self._discarded(name, losses[: reading.discarded], losses)
            else:
                check.measure("error, as a share of its limit", judged.sum.error_of_total, 1)
            if reading.kind == "unrelated":
                raise Fault("the gradient is unrelated to the one that the backward passes made")
            if reading.kind == "wrong":
                raise Fault(f"the gradient is not what the backward passes made: {reading.text}")
            twice = any(loss.repeats for loss in losses[reading.discarded + 1 :])
            require(check, "each loss counts once", not twice, "one loss is backpropagated twice")

    def _discarded(self, name: str, discarded: list[Loss], losses: list[Loss]) -> None:
        """A GAN, a skipped batch and an adversarial example all discard passes on purpose."""
        overflowed = any(not loss.finite or loss.scale > losses[-1].scale for loss in discarded)
        if overflowed or all(loss.other_leaves for loss in discarded):
            return
        if all(near(loss.factor * len(losses), loss.scale) for loss in losses):
            text = (
                f"the loss is divided by {len(losses)} for as many backward passes, but only the "
                f"last {len(losses) - len(discarded)} of them reach the optimizer"
            )
            self._suspect(name, Suspicion(text, sure=True))
        else:
            self.ledger.warn("backward passes are discarded before the step", name)

    def _judge_factors(
        self, optimizer: str, readings: list[tuple[_Judged, Reading]], setting: Setting
    ) -> None:
        def unclipped(pair: tuple[_Judged, Reading]) -> float:
            clip = pair[0].first.clip
            return pair[1].factor / (clip.factor if clip else 1)

        typical, reading = sorted(readings, key=unclipped)[(len(readings) - 1) // 2]
        first = typical.first
        losses = first.losses[reading.discarded :]
        ranks = len(typical.copies)
        self.descriptions.setdefault(optimizer, _describe(reading.factor, ranks, losses, first))
        if suspicion := factors.suspect(reading.factor, losses, setting.world, first.clip):
            self._suspect(optimizer, suspicion)
        for pair in readings:
            judged = pair[0]
            ratio = unclipped(pair) / unclipped((typical, reading))
            room = 2 * (judged.sum.limit / judged.sum.size + typical.sum.limit / typical.sum.size)
            alike = len(judged.copies) == ranks and pair[1].discarded == reading.discarded
            if abs(ratio - 1) > room and alike:
                found = factors.suspect_outlier(ratio, losses, ranks, by_hand=setting.by_hand)
                self._suspect(judged.name, found)

    def _suspect(self, subject: str, suspicion: Suspicion) -> None:
        """A factor that clipping gave by chance does not come again, so a fault needs two steps."""
        ledger = self.ledger
        text = suspicion.text
        first = self._now[subject, text] = self._before.get((subject, text), ledger.step)
        if not suspicion.sure or first == ledger.step:
            ledger.warn(text, subject)
            return
        ledger.withdraw(text, subject)
        with ledger.case("gradient", subject) as check:
            require(check, "its factor", False, Fault(text, steps_ago=ledger.step - first))


def _fault(problem: str, copy: Copy, setting: Setting) -> Fault:
    return Fault(problem, rank=copy.rank if setting.world > 1 else None)


def _unequal(copy: Copy, copies: list[Copy]) -> str:
    assert copy.gradient is not None
    other = next(c for c in copies if c.gradient is not None)
    problem = f"its gradient differs from that of its replica on rank {other.rank}"
    if Sum(copy.gradient, [copy], None).error_of_total <= 1:
        return f"{problem}: it is this rank's own, and was not reduced over the replicas"
    if Sum(copy.gradient, copies, None).error_of_total <= 1:
        return f"{problem}: it has another factor, as when each rank clips by a norm of its own"
    return problem


def _describe(factor: float, ranks: int, losses: Sequence[Loss], copy: Copy) -> str:
    over = f"{len(losses)} backward pass" + "es" * (len(losses) > 1)
    over += f" on {ranks} ranks" if ranks > 1 else ""
    text = f"{factor:.4g} times the sum of {over}"
    if (scale := max(loss.scale for loss in losses)) > 1:
        text += f", with the loss multiplied by {scale:g}"
    if copy.clip and not np.isclose(copy.clip.factor, 1):
        text += f", of which {copy.clip.factor:.3g} is clipping"
    return text
