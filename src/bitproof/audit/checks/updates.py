"""`update/NAME`: an optimizer's step follows its rule, and the next step starts where it ended."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from bitproof.audit.checks import rules
from bitproof.audit.checks.laws.optimizers import Roundings
from bitproof.audit.checks.ledger import Ledger, case_id
from bitproof.audit.checks.rules import Step
from bitproof.audit.events import Array, Idle, State, Update, Updates, same
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.claims import require
from bitproof.oracle import BF16
from bitproof.oracle.optimizers import SGD, VARIANTS, WEIGHT, Adam

_LOST = 0.5  # a 16-bit parameter that loses more than this share of its updates gets a warning
_SPOILED = "the weight is no longer finite after this step"
_FUSED_SGD = (
    "on a CPU, torch's fused SGD leaves most elements of a 16-bit weight as they were. "
    "Use fused=False. That is the known fault torch-fused-sgd-16-bits"
)


@dataclass(frozen=True)
class _Last:
    """The steady half of a tensor's last step."""

    before: Array
    after: dict[str, Array]
    gradient: Array | None
    count: float | None


@dataclass
class _Optimizer:
    last: dict[str, _Last] = field(default_factory=dict)
    moved: bool = False
    # The steps of each tensor, for an optimizer that keeps its count outside its state.
    counted: dict[str, int] = field(default_factory=dict)


class UpdateChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._optimizers: dict[str, _Optimizer] = defaultdict(_Optimizer)
        self._roundings: dict[str, Roundings] = defaultdict(Roundings)
        self._fed: set[str] = set()  # the parameters that have had a gradient
        self._undone: set[str] = set()  # by a load, which a script may do once after a trial step

    def forget(self) -> None:
        for optimizer in self._optimizers.values():
            optimizer.last.clear()
            optimizer.counted.clear()

    def idle(self, event: Idle) -> None:
        self.ledger.warn("idle-optimizer", event.optimizer)
        for weight in event.weights:
            self.ledger.tally.trained[weight.name] = weight.size
            self.ledger.skip("update", weight.name, "its optimizer took none of the watched steps")

    def updates(self, event: Updates) -> None:
        own = self._optimizers[event.optimizer]
        if event.loaded:
            own.last.clear()
            own.counted.clear()
        self._check_first_step(event)
        pushed = False
        for update in (idle for idle in event.updates if not idle.present):
            own.counted.pop(update.name, None)  # a count that all tensors share goes on without it
        for update in event.updates:
            self._note_gradient(update)
            before, after = update.before, update.after
            if update.present or update.reached:
                self.ledger.concerns("update", [update.weight], case_id("update", update.name))
            if before is None or after is None:
                if update.present:
                    self.ledger.skip("update", update.name, "its weight cannot be read")
            elif after.samples[WEIGHT].values.size:
                step = _step(event, update, before, after)
                self._check(event, update, step, own.last.get(update.name))
                own.last[update.name] = _Last(
                    _steady(before)[WEIGHT],
                    _steady(after),
                    update.gradient.steady() if update.gradient else None,
                    _count(after),
                )
                own.moved |= bool(step.change.any())
                pushed |= bool(step.gradient.any())
        self._roundings[event.optimizer].judge(self.ledger, event.optimizer)
        if own.moved:
            self.ledger.withdraw("weights-never-move", event.optimizer)
        elif pushed or any(update.present for update in event.updates):
            self.ledger.warn("weights-never-move", event.optimizer)

    def _note_gradient(self, update: Update) -> None:
        if update.present:
            self._fed.add(update.name)
            self.ledger.withdraw("no-gradient", update.name)
        elif update.trainable and not update.reached and update.name not in self._fed:
            self.ledger.warn("no-gradient", update.name)

    def _check_first_step(self, event: Updates) -> None:
        """Adam's moments are zero before its first step, and only then."""
        adam = [
            (u, u.before) for u in event.updates if u.before and "exp_avg_sq" in u.before.samples
        ]
        # A sample may miss the few rows of an embedding that have moments.
        if not (event.first and any(u.gradient and u.gradient.values.any() for u, _ in adam)):
            return
        empty = not any(state.samples["exp_avg_sq"].values.any() for _, state in adam)
        count = max(_count(state) or 0 for _, state in adam)
        problem = (
            f"its step count is {count:g} before its first real step, while its moments are zero, "
            "so its bias correction is wrong. Was a dummy step counted, or only the count loaded?"
        )
        with self.ledger.case("update", event.classes[0]) as check:
            if empty and count == 1 and event.finding:
                check.findings.add(event.finding)
            else:
                require(check, "the first step counts as the first", not (empty and count), problem)

    def _check(self, event: Updates, update: Update, step: Step, last: _Last | None) -> None:
        assert update.before
        assert update.after
        is_frozen = not (update.reached or update.trainable)
        if not (update.present or update.reached or (is_frozen and step.change.any())):
            return
        with self.ledger.case("update", update.name) as check:
            if last:
                self._check_since_last_step(event, update.name, update.before, last)
            gradient = update.gradient.steady() if update.gradient else None
            repeated = bool(last and same(gradient, last.gradient))
            if is_frozen and (repeated or not step.gradient.any()):
                problem = "it is frozen, and the optimizer changed it"
                require(check, "a frozen weight stays", not step.change.any(), problem)
            elif not update.reached and repeated and step.gradient.any():
                raise Mismatch("the gradient of the step before is applied again")
            if not update.present:  # its gradient was dropped, or it is another rank's to step
                require(check, "it stays finite", bool(np.isfinite(step.change).all()), _SPOILED)
                return
            if not (np.isfinite(step.gradient).all() and np.isfinite(step.before[WEIGHT]).all()):
                self.ledger.skip("update", update.name, "its gradient is not finite")
                return
            if update.extremes is not None and not np.isfinite(update.extremes).all():
                raise Mismatch(_SPOILED)
            maximize = bool(update.settings.get("maximize"))
            if not update.before.exists and rules.goes_uphill(step, maximize=maximize):
                raise Mismatch("the update goes uphill")
            would_show = step.dtypes[WEIGHT].itemsize >= 4 and (update.settings.get("lr") or 0) > 0
            untouched = not (step.change.any() or update.after.exists) and update.group_has_state
            if would_show and untouched and step.gradient.any():
                raise Mismatch("it has a gradient, and the optimizer passes it over")
            exact = self._replay(check, event, update, step)
            if exact is not None and not (event.stock or update.after.has_more):
                self._roundings[event.optimizer].add(update.name, step, exact, update.after)
            if exact is not None or step.dtypes[WEIGHT].itemsize < 4:  # or it may mask some
                self._count_lost(update, step, step.gradient if exact is None else exact)

    def _check_since_last_step(self, event: Updates, name: str, state: State, last: _Last) -> None:
        before = _steady(state)
        now, left = before[WEIGHT], last.after[WEIGHT]
        if now.shape == left.shape and np.isfinite(left).any() and not same(now, left):
            if any(same(now, left.astype(dtype).astype(float)) for dtype in (BF16, np.float16)):
                self.ledger.warn("weights-cut", name)
            elif same(now, last.before) and (name in self._undone or not event.weights_loaded):
                raise Mismatch("the last update was undone: the weight is back to what it was")
            else:
                self._undone |= {name} if same(now, last.before) else set()
                self.ledger.warn("weights-changed", name)
        moments = [
            key for key, was in last.after.items() if key != WEIGHT and np.nan_to_num(was).any()
        ]
        count = _count(state)
        if not all(same(before.get(key), last.after[key]) for key in moments):
            self.ledger.warn("state-changed", name)
        elif moments and count is not None and last.count is not None and count != last.count:
            raise Mismatch(f"its step count went from {last.count:g} to {count:g} between steps")

    def _replay(self, check: Check, event: Updates, update: Update, step: Step) -> Array | None:
        """The exact change of the weight, if the optimizer follows a rule that the oracle has."""
        assert update.before
        assert update.after
        old, new = _count(update.before), _count(update.after)
        scalars = {name: float(own.item()) for name, own in update.before.scalars.items()}
        rule = rules.rule_of(event, update.settings, step, old or 0, scalars)
        if rule is None or not update.gradient:
            steps = new - old if old is not None and new is not None else 1
            require(check, "the step counts once", steps <= 1, f"it counts {steps:g} steps for one")
            reason = "its steps are not replayed, and are only checked for what holds for any rule"
            if not event.wraps:
                rules.check_momentum(check, step, update.settings)
                self.ledger.skip("update", event.classes[0], reason, "rule")
            return None
        stock = event.stock and not event.hooked
        if isinstance(rule, Adam) and new is None and np.isfinite(rule.count):
            rule = self._with_count(event, update, step, rule)
        if isinstance(rule, Adam) and not event.base:  # its name need not say how it decays
            other = replace(rule, decoupled=not rule.decoupled)
            rule = other if rules.follows(step, other) else rule
        try:
            exact = rules.check_rule(check if stock else Check(), step, rule)
        except Mismatch as mismatch:
            is_fused = isinstance(rule, SGD) and bool(update.settings.get("fused"))
            is_known = is_fused and update.on_cpu and step.dtypes[WEIGHT].itemsize == 2
            mistake = _FUSED_SGD if is_known else rules.mistake_in(step, rule)
            named = f"the update is not {event.base or type(rule).__name__}'s" + (
                f": {mistake}" if mistake else ""
            )
            is_sure = mistake and (event.base or mistake not in (*VARIANTS, rules.UNMOVED))
            if stock or (is_sure and not event.hooked) or rules.forgets(step):
                raise Mismatch(f"{named}. {mismatch}") from None
            self.ledger.doubt("update", update.name, named)
            return None
        if not stock:
            rules.check_rule(check, step, rule)
        check.covers.add("values")
        if isinstance(rule, Adam) and new is not None and new != (old or 0) + 1:
            raise Mismatch(f"its step count went from {old or 0:g} to {new:g}")
        return exact

    def _with_count(self, event: Updates, update: Update, step: Step, rule: Adam) -> Adam:
        """Its count is known if the audit has seen all of its steps. Otherwise it is fitted."""
        assert update.before
        counted = self._optimizers[event.optimizer].counted
        if event.first and not (event.loaded or update.before.exists):
            counted[update.name] = 0
        if update.name in counted:
            counted[update.name] += 1
            return replace(rule, count=counted[update.name])
        has_moments = bool(np.any(step.before.get("exp_avg_sq", 0)))
        return replace(rule, count=rules.fitted_count(step, rule, 1 + has_moments))

    def _count_lost(self, update: Update, step: Step, intended: Array) -> None:
        meant = (intended != 0) & (step.gradient != 0)
        if not (meant.any() and update.settings.get("lr", 1)):
            return
        share = float(np.mean(step.change[meant] == 0))
        self.ledger.tally.updates += update.size
        self.ledger.tally.lost_updates += share * update.size
        if step.dtypes[WEIGHT].itemsize < 4 and share > _LOST:
            self.ledger.warn("rounded-updates", update.name)


def _count(state: State) -> float | None:
    return None if state.count is None else float(state.count.item())


def _scale(state: State, name: str) -> float:
    return float(state.scales[name].item()) if name in state.scales else 1.0


def _steady(state: State) -> dict[str, Array]:
    return {name: sample.steady() * _scale(state, name) for name, sample in state.samples.items()}


def _step(event: Updates, update: Update, before: State, after: State) -> Step:
    def values(state: State) -> dict[str, Array]:
        stored = {name: s.values[s.held].astype(np.float64) for name, s in state.samples.items()}
        return {name: own * _scale(state, name) for name, own in stored.items()}

    old, new = values(before), values(after)
    gradient = np.zeros_like(new[WEIGHT])
    if update.gradient:
        scale = 1.0 if event.loss_scale is None else event.loss_scale.item()
        gradient = update.gradient.values[update.gradient.held].astype(np.float64) / scale
    dtypes = {name: sample.values.dtype for name, sample in after.samples.items()}
    return Step(old, new, gradient, dtypes, {name: _scale(after, name) for name in after.scales})
