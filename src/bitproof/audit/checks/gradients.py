"""`gradient/NAME`: an optimizer gets the sum of what the backward passes of all ranks made."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitproof.audit.checks import changes, factors
from bitproof.audit.checks.copies import Copy, Loss, Totals, Values, joined, ranks_in
from bitproof.audit.checks.factors import Suspicion, near
from bitproof.audit.checks.ledger import Fault, Ledger
from bitproof.audit.checks.sums import UNIT, Reading, Sum
from bitproof.judge.claims import times

_NOT_THE_SUM = "the gradient is not what the backward passes made"
_UNREAD = Reading("other")
_DIVIDES_TWICE = (
    "FSDP2 applies its gradient divide factor of {:g} twice. That is a known fault of torch with "
    "one shard and a plain sum: torch-fsdp2-divides-twice"
)


@dataclass
class Gradient:
    """One weight, on the ranks that hold it as one."""

    name: str
    copies: list[Copy]
    values: Values  # what reached the optimizer
    sum: Sum
    sketch: Sum | None  # the same comparison over all elements, if `sum` is of the sampled ones
    totals: Totals | None
    reading: Reading = _UNREAD

    @property
    def first(self) -> Copy:
        return max(self.copies, key=lambda c: (c.has_loss, c.clip is not None, len(c.losses)))

    @property
    def unclipped(self) -> float:
        """Its factor, without that of torch's own clipping."""
        return self.reading.factor / (self.first.clip.factor if self.first.clip else 1)

    @property
    def usual_factors(self) -> list[float]:
        return factors.usual_factors(self.first.losses, ranks_in(self.copies), self.first.clip)

    @property
    def tolerance(self) -> float:
        """Of a number that was computed in the gradient's own dtype."""
        return 1e-3 if self.first.smallest < 2.0**-140 else 2 * UNIT


class GradientJudge:
    """Some faults are told from an odd step only by coming again, so this keeps the last step."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # For each optimizer, the subjects and texts of its last step, and since when they show.
        self._suspected: dict[str, dict[tuple[str, str], int]] = {}
        self._before: dict[tuple[str, str], int] = {}
        self._now: dict[tuple[str, str], int] = {}
        self._norms: dict[str, list[float]] = {}  # that each optimizer's last step showed
        self._shares_losses = False
        self._factor: float | None = None
        # By a pass's number and how many weights it reached, those that did not get its gradient.
        self._discarding: dict[tuple[int, int], set[str]] = defaultdict(set)
        self._wasted_in: int | None = None  # the last step with a pass that none got

    def judge(
        self, weights: Sequence[tuple[str, list[Copy]]], replicas: int, world: int
    ) -> float | None:
        """`replicas` is how many of the `world` ranks have a loss of their own.

        Returns the factor on the sum of all passes, if most gradients are that.
        """
        self._factor = None
        self._discarding.clear()
        self._shares_losses = replicas < world
        by_optimizer = defaultdict(list)
        for name, copies in weights:
            if found := self._gather(name, copies):
                by_optimizer[next(c.optimizer for c in copies if c.optimizer)].append(found)
        for optimizer, some in by_optimizer.items():
            self._before = self._suspected.get(optimizer, {})
            self._now = self._suspected[optimizer] = {}
            self._judge_optimizer(optimizer, some, replicas)
        self._check_wasted()
        return self._factor

    def _check_wasted(self) -> None:
        """A GAN's pass is discarded for one model, and counts for the other."""
        is_wasted = any(len(names) >= reached for (_, reached), names in self._discarding.items())
        step, before = self.ledger.step, self._wasted_in
        self._wasted_in = step if is_wasted else None
        if is_wasted and before == step - 1:
            problem = (
                "in each step, the gradient of a backward pass is cleared before any optimizer "
                "gets it. Is zero_grad called between the passes?"
            )
            self.ledger.fail("gradient", "passes", Fault(problem, step=before))

    def _gather(self, name: str, copies: list[Copy]) -> Gradient | None:
        if (values := whole_gradient(copies)) is None:
            return None
        for copy in (copy for copy in copies if copy.carried):
            problem = "the gradient of the step before was not cleared, and is counted again"
            rank = None if self.ledger.rank is None else copy.rank
            self.ledger.fail("gradient", name, Fault(problem, rank=rank))
            return None
        copies = _without_overflows(copies)
        terms = [term.values for copy in copies for term in copy.terms]
        if not terms:
            if values.any():
                self.ledger.skip("gradient", name, "it comes from no backward pass that was seen")
            return None
        if not (values.any() or any(term.any() for term in terms)):
            if all(found.sketch is not None for found in (values, *terms)):
                self._right(name, 0)
            return None
        previous = joined((copy.shard, copy.previous) for copy in copies)
        sums = [Sum(values, copies, previous)]
        if all(found.sketch is not None for found in (values, *terms)):
            sums.append(Sum(values, copies, previous, sketch=True))
        telling = [found for found in sums if not found.is_blind]
        telling = telling or [found for found in sums if found.cancels]
        if not telling:
            self.ledger.skip("gradient", name, "its rounding errors could explain anything")
            return None
        self._check_divisor(name, copies)
        return Gradient(name, copies, values, telling[0], (*telling, None)[1], _totals(copies))

    def _check_divisor(self, name: str, copies: list[Copy]) -> None:
        divisor = copies[0].layout.divisor
        if divisor and divisor != 1 and (left := joined((c.shard, c.reduced) for c in copies)):
            found = Sum(left, copies)
            factor, error = found.error(found.total)
            if error <= 1 and math.isclose(factor, divisor**-2, rel_tol=4 * UNIT):
                problem = f"the gradient is {times(1 / divisor)}: {_DIVIDES_TWICE.format(divisor)}"
                self.ledger.fail("gradient", name, Fault(problem))

    def _judge_optimizer(self, optimizer: str, some: list[Gradient], replicas: int) -> None:
        telling = [found for found in some if not found.sum.is_blind]
        reached = [found for found in telling if found.values.any()]
        if telling and not reached:
            text = "no gradient reaches the optimizer: they are cleared before its step"
            self._suspect(optimizer, some, Suspicion(text, sure=True))
            return
        fits = [found.sum.error(found.sum.total) for found in reached]
        agreed = [factor for factor, error in fits if error <= 1]
        common = [statistics.median_low(agreed)] if len(agreed) >= 3 else []
        amaxes = [found.totals.amax for found in reached if found.totals]
        sound = [found for found in reached if self._read(found, common, amaxes)]
        measured = [found for found in sound if math.isfinite(found.reading.factor)]
        suspects = self._judge_factors(optimizer, measured, replicas) if measured else set()
        for found in sound:
            if found.name not in suspects:
                fits_whole = found.reading.kind == "whole" and not found.reading.text
                self._right(found.name, found.sum.error_of_total if fits_whole else 0)
        for found in some:
            if found.reading.kind == "other":
                self._judge_rest(found, _median(measured).reading if measured else None)

    def _judge_rest(self, found: Gradient, typical: Reading | None) -> None:
        """For a gradient that showed no factor of its own. `typical` is what the others showed.

        If the terms that count cancel, the right gradient is near zero, and a lost term would show.
        """
        sums = [own for own in (found.sum, found.sketch) if own]
        may_cancel = typical and (found.sum.is_blind or typical.discarded)
        if typical and may_cancel and (error := max(s.error_of(typical) for s in sums)) <= 1:
            self._right(found.name, error)
        elif typical and found.sum.is_blind and (text := found.sum.mistake_at(typical.factor)):
            self.ledger.fail("gradient", found.name, Fault(f"{_NOT_THE_SUM}: {text}"))
        elif found.sum.is_blind:
            reason = "its terms cancel, so the factor on their sum is not known"
            self.ledger.skip("gradient", found.name, reason)
        elif found.values.any():
            self._unexplained(found, sums)
        else:
            self.ledger.warn("dropped-gradient", found.name)
            self._describe_change("it is set to zero", found.name)
            self._right(found.name, 0)

    def _read(self, found: Gradient, common: list[float], amaxes: list[float]) -> bool:
        """Whether it is a sum of the passes, or a change of one that can be accounted for."""
        first, name = found.first, found.name
        usual = common + found.usual_factors
        reading = found.sum.read(usual, scalars_too=not common)
        if reading.kind == "other" or (reading.kind == "wrong" and not _is_sure(found, reading)):
            weight = joined((copy.shard, copy.weight) for copy in found.copies)
            assert weight
            if change := changes.account_for(found.sum, weight, found.totals, first.side):
                found.reading = Reading("whole", change.factor, change.text)
                self._describe_change(change.text, name)
                return True
        if (
            reading.kind in ("whole", "late")
            and found.sketch
            and found.sketch.error_of(reading) > 1
        ):
            others = list(amaxes)
            if found.totals:
                others.remove(found.totals.amax)
            if changes.is_clamped_elsewhere(found.totals, others, found.tolerance):
                self._describe_change(changes.CLAMPED, name)
            else:
                reading = found.sketch.read([reading.factor], scalars_too=False)
                reading = reading if reading.kind == "wrong" else Reading("other")
        found.reading = reading
        if reading.kind == "other":
            return False
        if reading.kind == "wrong":
            problem = f"{_NOT_THE_SUM}: {reading.text}"
            if first.returned:  # the script combines these by itself, and may weigh them
                self.ledger.doubt("gradient", name, problem)
            else:
                self.ledger.fail("gradient", name, Fault(problem))
        elif any(loss.repeats for loss in first.losses[reading.discarded + 1 :]):
            self.ledger.fail("gradient", name, Fault("one loss is backpropagated twice"))
        else:
            return reading.kind == "whole" or self._may_discard(found)
        return False

    def _unexplained(self, found: Gradient, sums: list[Sum]) -> None:
        size, usual = found.first.layout.size, max(found.usual_factors)
        if found.first.returned or not any(map(changes.is_unrelated, sums)):
            reason = "the script changes it in a way that the audit cannot account for"
        elif changes.may_be_noise(found.sum, found.totals, size, usual):
            reason = "it looks like noise, and is far larger than what the backward passes made"
        else:
            problem = "the gradient is unrelated to the one that the backward passes made"
            return self.ledger.fail("gradient", found.name, Fault(problem))
        return self.ledger.doubt("gradient", found.name, reason)

    def _may_discard(self, found: Gradient) -> bool:
        """A GAN, a skipped batch and an adversarial example all discard passes on purpose."""
        losses = found.first.losses
        discarded = losses[: found.reading.discarded]
        every = (loss for copy in found.copies for loss in copy.losses[: len(discarded)])
        overflowed = any(not loss.finite or loss.scale > losses[-1].scale for loss in every)
        if overflowed or all(loss.other_leaves or loss.trial for loss in discarded):
            return True
        if all(near(loss.factor * len(losses), loss.scale) for loss in losses):
            text = (
                f"the loss is divided by {len(losses)} for as many backward passes, but only the "
                f"last {len(losses) - len(discarded)} of them reach the optimizer"
            )
            self._suspect(found.name, [found], Suspicion(text, sure=True))
            return False
        self.ledger.warn("discarded-passes", found.name)
        for loss in discarded:
            # Sharpness-aware minimization moves the weights along that gradient.
            if loss.weights == losses[-1].weights or loss.reached != losses[-1].reached:
                self._discarding[loss.number, loss.reached].add(found.name.partition("@")[0])
        return True

    def _judge_factors(self, optimizer: str, some: list[Gradient], replicas: int) -> set[str]:
        """Returns the weights whose factors are suspect."""
        groups = self._unnormalized(optimizer, some)
        usual = groups[0] if groups else some
        # In a pipeline, only the last stage shows how the loss was scaled.
        typical = _median([found for found in usual if found.first.has_loss] or usual)
        first, reading = typical.first, typical.reading
        losses = first.losses[reading.discarded :]
        ranks = ranks_in(typical.copies)
        described = _describe(reading.factor, ranks, losses, first)
        self.ledger.tally.gradients.setdefault(optimizer, described)
        self._factor = None if reading.discarded else typical.unclipped
        suspicion = factors.suspect(reading.factor, losses, replicas, first.clip)
        if suspicion and suspicion.is_weighting:
            self.ledger.warn("divided-twice", suspicion.text)
        elif suspicion:
            self._suspect(optimizer, some, suspicion)
            return {found.name for found in some}
        suspects = set()
        for found in (found for group in groups[1:] for found in group):
            if found.reading.discarded == reading.discarded:
                ratio = found.unclipped / typical.unclipped
                # If each rank has a loss of its own, every term counts once wherever it is made.
                alike = ranks_in(found.copies) == ranks or not self._shares_losses
                outlier = factors.suspect_outlier(ratio, losses, max(ranks, replicas), alike=alike)
                self._suspect(found.name, [found], outlier)
                suspects.add(found.name)
        return suspects

    def _unnormalized(self, optimizer: str, some: list[Gradient]) -> list[list[Gradient]]:
        """Groups with one factor each, the largest first, less those that were scaled to a norm.

        Such a norm is a round number, and shows more than once. That of all weights must differ
        from it: after a clipping of all, a group that holds most of the norm comes near it too.
        """
        seen = self._norms.get(optimizer, [])
        norms = self._norms[optimizer] = []
        groups = [[found] for found in some]
        whole = _norm([found for found in some if found.totals])
        for _ in range(2):  # each weight alone, and then those that share a factor
            sizes = [_norm(group) for group in groups]
            norms += [
                n for n, g in zip(sizes, groups, strict=True) if changes.is_round(n, g[0].tolerance)
            ]
            rest = []
            for size, group in zip(sizes, groups, strict=True):
                close = [
                    n
                    for n in (*seen, *norms)
                    if math.isclose(n, size, rel_tol=2 * group[0].tolerance)
                ]
                is_own = not math.isclose(size, whole, rel_tol=group[0].tolerance)
                if size in norms and len(close) > 1 and is_own:
                    for found in group:
                        self._describe_change(f"it is scaled to a norm of {size:.2g}", found.name)
                else:
                    rest += group
            groups = _by_factor(rest)
        return groups

    def _suspect(self, subject: str, weights: list[Gradient], suspicion: Suspicion) -> None:
        """Clipping can give any factor once, by chance. So a verdict needs two steps."""
        ledger, text = self.ledger, suspicion.text
        first = self._now[subject, text] = self._before.get((subject, text), ledger.step)
        if first < ledger.step and suspicion.sure:
            ledger.fail("gradient", subject, Fault(text, step=first))
        for found in weights:
            if first < ledger.step and not (suspicion.sure and found.name == subject):
                ledger.doubt("gradient", found.name, text)
            else:
                ledger.skip("gradient", found.name, f"{text}. One step alone cannot confirm that")

    def _right(self, name: str, error: float) -> None:
        with self.ledger.case("gradient", name) as check:
            check.measure("error, as a share of its limit", error, 1)
            check.covers.add("values")

    def _describe_change(self, text: str, name: str) -> None:
        names = self.ledger.tally.changes.setdefault(text, [])
        names += [name] * (name not in names)
        if text == changes.MASKED:
            self.ledger.warn("masked-gradient", name)


def whole_gradient(copies: Sequence[Copy]) -> Values | None:
    if not any(copy.partial for copy in copies):
        return joined((copy.shard, copy.gradient) for copy in copies)
    parts = [copy.gradient for copy in copies if copy.gradient]
    return sum(parts[1:], parts[0])


def _is_sure(found: Gradient, wrong: Reading) -> bool:
    """A lost pass can look like a mask, as in an embedding. The sums over all elements decide."""
    if found.sketch and math.isfinite(wrong.factor):
        return found.sketch.read([wrong.factor], scalars_too=False).text == wrong.text
    return any(math.isclose(wrong.factor, f, rel_tol=4 * UNIT) for f in found.usual_factors)


def _without_overflows(copies: list[Copy]) -> list[Copy]:
    """The gradient is finite, so it lacks any pass that was not, on any rank, and all before."""
    passes = (i for copy in copies for i, loss in enumerate(copy.losses) if not loss.finite)
    if (last := max(passes, default=-1)) < 0:
        return copies
    return [
        replace(
            copy,
            terms=[
                replace(t, backward=t.backward - last - 1) for t in copy.terms if t.backward > last
            ],
            losses=copy.losses[last + 1 :],
        )
        for copy in copies
    ]


def _totals(copies: list[Copy]) -> Totals | None:
    shards = {copy.shard: copy.totals for copy in copies if copy.gradient}
    if not all(shards.values()):
        return None
    parts = [totals for totals in shards.values() if totals]
    amax = max(part.amax for part in parts)
    return Totals(
        amax,
        sum(part.at_amax for part in parts if part.amax == amax),
        sum(part.power for part in parts),
        sum(part.row_power for part in parts),
    )


def _norm(group: list[Gradient]) -> float:
    return math.sqrt(sum(found.totals.power if found.totals else math.nan for found in group))


def _median(some: list[Gradient]) -> Gradient:
    return sorted(some, key=lambda found: found.unclipped)[(len(some) - 1) // 2]


def _by_factor(some: list[Gradient]) -> list[list[Gradient]]:
    groups = []
    while some:
        middle = _median(some)
        rooms = (2 * (f.sum.limit / f.sum.size + middle.sum.limit / middle.sum.size) for f in some)
        alike = [
            found is middle
            or abs(found.unclipped - middle.unclipped) <= room * abs(middle.unclipped)
            for found, room in zip(some, rooms, strict=True)
        ]
        groups.append([found for found, same in zip(some, alike, strict=True) if same])
        some = [found for found, same in zip(some, alike, strict=True) if not same]
    return sorted(groups, key=len, reverse=True)


def _describe(factor: float, ranks: int, losses: Sequence[Loss], copy: Copy) -> str:
    over = f"{len(losses)} backward pass" + "es" * (len(losses) > 1)
    over += f" on {ranks} ranks" if ranks > 1 else ""
    text = f"{factor:.4g} times the sum of {over}"
    if (scale := max(loss.scale for loss in losses)) > 1:
        text += f", whose loss was multiplied by {scale:g}"
    if copy.clip and not math.isclose(copy.clip.factor, 1, rel_tol=1e-5):
        text += f". Clipping makes up a factor of {copy.clip.factor:.3g}"
    return text
