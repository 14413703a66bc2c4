"""Compares one step on one tensor with the rule of its optimizer, on a sample of the elements."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from bitproof.audit.events import Updates
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.claims import require
from bitproof.oracle import Array, elementwise
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.elementwise import Elementwise
from bitproof.oracle.optimizers import SGD, WEIGHT, Adam, Lion, State

Rule = SGD | Adam | Lion | Elementwise
_LONGEST = 10_000  # steps, after which the usual betas leave no bias
_NEAREST = 4  # counts that are tried. The correction falls and then rises, so two fit alike
# The decay of a momentum is fitted to one step. These say when that fit can name a mistake.
_SLOW_DECAY = 0.6  # under this, a rate is too near to its own complement
_ELEMENTS = 32  # for three unknowns
_CONDITION = 10  # over this, the gradient is too like the moment to tell them apart
_ROOM = 0.01, 0.03  # for the fitted rate: the least, and the most with the fit's own noise
UNMOVED = "the weight did not change"


@dataclass(frozen=True)
class Step:
    """Float64 copies from before and after the step. The weight is one entry of each."""

    before: State
    after: State
    gradient: Array
    dtypes: dict[str, np.dtype]  # of each entry of `after`
    scales: Mapping[str, float] = field(default_factory=dict)  # by which some were stored smaller

    @property
    def change(self) -> Array:
        return self.after[WEIGHT] - self.before[WEIGHT]


def rule_of(
    event: Updates, group: Mapping[str, Any], step: Step, count: float, scalars: Mapping[str, float]
) -> Rule | None:
    """Another class gets a rule if its name, its settings and its state all suggest one."""
    lr, decay = (float(group.get(name) or 0) for name in ("lr", "weight_decay"))
    maximize = bool(group.get("maximize"))
    if event.base == "SGD":
        momentum, dampening = (float(group.get(name) or 0) for name in ("momentum", "dampening"))
        return SGD(lr, momentum, dampening, decay, bool(group.get("nesterov")), maximize)
    if event.base in elementwise.RULES and None not in (group.get("lr"), group.get("eps", 0)):
        numbers = {
            k: own.item() if isinstance(own, np.ndarray) else own for k, own in group.items()
        }
        return Elementwise(str(event.base), numbers, count + 1, scalars)
    names = "".join(event.classes)
    betas, eps = group.get("betas"), group.get("eps")
    if not isinstance(betas, tuple) or len(betas) != 2 or "exp_avg" not in step.after:
        return None
    if names.endswith("Lion"):
        return Lion(lr, (float(betas[0]), float(betas[1])), decay, maximize=maximize)
    is_adam = event.base == "Adam" or names.endswith(("Adam", "AdamW"))
    is_adam &= not names.endswith(("NAdam", "RAdam", "SparseAdam"))
    if not is_adam or "exp_avg_sq" not in step.after or eps is None:
        return None
    return Adam(
        lr,
        (float(betas[0]), float(betas[1])),
        float(eps),
        count + 1 if group.get("bias_correction", True) else np.inf,
        weight_decay=decay,
        decoupled=bool(group.get("decoupled_weight_decay", "AdamW" in names)),
        amsgrad=bool(group.get("amsgrad")),
        maximize=maximize,
    )


def check_rule(check: Check, step: Step, rule: Rule) -> Array:
    """Replay the step, and return the exact change of the weight."""
    coarsest = max((ml_dtypes.finfo(d) for d in step.dtypes.values()), key=lambda i: i.eps)
    unit = max(float(coarsest.eps) / 2, 2.0**-24)
    stepped = rule.step(step.before[WEIGHT], step.gradient, step.before, step.after, unit)
    # A fused kernel goes on with the float32 value of a moment that underflows when it is stored.
    least = float(coarsest.smallest_normal)
    underflowed = np.zeros(step.gradient.shape, bool)
    for name, want in stepped.results.items():
        if name not in step.after:
            raise Mismatch(f"the optimizer keeps no {name}")
        dtype, scale = step.dtypes[name], step.scales.get(name) or 1
        # Where moments are scaled into their range, each result has a smallest value of its own.
        normal = scale * float(ml_dtypes.finfo(dtype).smallest_normal) if step.scales else least
        slack = want.slack + normal
        if name == WEIGHT:  # the decay and the update are each rounded
            slack = np.where(underflowed, np.inf, slack + 2.0**-23 * np.abs(want.value))
            # With the last rounding below, that is one whole step: as stochastic rounding needs.
            larger = np.maximum(np.abs(step.before[WEIGHT]), np.abs(want.value))
            slack = Estimate(larger, slack).rounded(dtype).slack
        elif isinstance(rule, Adam):
            underflowed |= (want.value != 0) & (np.abs(want.value) < normal)
        in_range = np.abs(want.value) < scale * float(ml_dtypes.finfo(dtype).max) * (1 - 2.0**-6)
        kept = in_range & np.isfinite(slack)
        estimate = Estimate(want.value[kept] / scale, slack[kept] / scale).rounded(dtype)
        check.within(name, step.after[name][kept] / scale, estimate)
    return stepped.update


def follows(step: Step, rule: Rule) -> bool:
    try:
        check_rule(Check(), step, rule)
    except Mismatch:
        return False
    return True


def fitted_count(step: Step, rule: Adam, least: int) -> int:
    """The count from `least` up whose bias correction is nearest to the one that the step shows."""
    weight = step.before[WEIGHT]
    plain = replace(rule, count=np.inf, weight_decay=0).step(weight, weight, {}, step.after, 0)
    parts = np.nan_to_num(np.stack([plain.update, weight], axis=1))  # the second is for the decay
    shown = np.linalg.lstsq(parts, np.nan_to_num(step.change), rcond=None)[0][0]
    counts = np.arange(least, _LONGEST)
    corrections = np.sqrt(1 - rule.betas[1] ** counts) / (1 - rule.betas[0] ** counts)
    nearest = [int(count) for count in counts[np.abs(corrections - shown).argsort()[:_NEAREST]]]
    return next((n for n in nearest if follows(step, replace(rule, count=n))), nearest[0])


def mistake_in(step: Step, rule: Rule) -> str | None:
    """For an update that fails `rule`, the known mistake that explains it, if there is one."""
    if not step.change.any():
        return UNMOVED
    if forgets(step):
        return "its moments are zero after the step"
    return next((text for text, other in rule.mistakes() if follows(step, other)), None)


def forgets(step: Step) -> bool:
    """Whether a first moment was not stored. No variant of Adam means that."""
    moment = step.after.get("exp_avg")
    return bool(moment is not None and not moment.any() and np.abs(step.gradient).max() > 1e-6)


def check_momentum(check: Check, step: Step, group: Mapping[str, Any]) -> None:
    """For any rule whose first moment is a mix of its old value, the gradient and the weight."""
    name = next((own for own in ("momentum_buffer", "exp_avg") if own in step.before), None)
    betas = group.get("betas")
    given = [group.get("momentum"), group.get("beta"), *(betas if isinstance(betas, tuple) else ())]
    rates = [float(own) for own in given if own is not None]
    if not (name and name in step.after and rates and _SLOW_DECAY < rates[0] < 1):
        return
    new, parts = step.after[name], (step.before[name], step.gradient, step.before[WEIGHT])
    sizes = np.linalg.norm(parts, axis=1)
    if np.count_nonzero(parts[0]) < _ELEMENTS or not (np.isfinite(new).all() and sizes.all()):
        return
    mixed = np.transpose(parts) / sizes
    if np.linalg.cond(mixed) > _CONDITION:
        return
    weights = np.linalg.lstsq(mixed, new, rcond=None)[0]
    kept, noise = weights[0] / sizes[0], np.linalg.norm(new - mixed @ weights) / sizes[0]
    room = _ROOM[0] + 4 * noise
    if room > _ROOM[1] or any(abs(kept - rate) <= room for rate in rates):
        return
    mistakes = {1.0: "never decays", 0.0: "is not carried from step to step"}
    mistakes |= {1 - rates[0]: "and the gradient have each other's weights"}
    mistake = next((text for share, text in mistakes.items() if abs(kept - share) <= room), None)
    problem = f"its {name} {mistake}: a step keeps {kept:.2f} of it, and not {rates[0]:g}"
    require(check, "its momentum decays as it is set to", not mistake, problem)


def goes_uphill(step: Step, *, maximize: bool) -> bool:
    """For a first step, on which no optimizer has momentum to go uphill with."""
    change, gradient, weight = step.change, step.gradient, step.before[WEIGHT]
    if len(change) < 16 or not (change.any() and gradient.any()):
        return False
    size = np.linalg.norm(change)
    cosine = change @ gradient / size / np.linalg.norm(gradient)
    # Weight decay alone could point the way that the gradient does.
    decays = change @ weight < -0.9 * size * np.linalg.norm(weight)
    return bool((-cosine if maximize else cosine) > 0.5 and not decays)
