"""Judges the factor between a gradient and the sum of what the backward passes made.

A script may average or sum, over ranks, passes and tokens, and it may scale its loss and clip. So
most factors are only described. One fails if it matches a known mistake, and nothing else in the
step can explain it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bitproof.audit.checks.copies import Clip, Loss
from bitproof.judge.claims import times

_LEAST_DIVISOR = 16  # a smaller one is not taken for a loss scale
_LEAST_SCALE = 1024  # a loss that is multiplied by less may simply be weighted


@dataclass(frozen=True)
class Suspicion:
    text: str
    sure: bool  # if the next step shows the same, it is a fault. Otherwise it may then be meant
    is_weighting: bool = (
        False  # the gradient is right for a loss with this weight, so it only warns
    )


def near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=2.0**-8)


def usual_factors(losses: Sequence[Loss], ranks: int, clip: Clip | None) -> list[float]:
    """The factors that summing or averaging gives, with the loss scale taken out or left in."""
    scale = max((loss.scale for loss in losses), default=1.0)
    divisors = {r * p * s for r in (1, ranks) for p in (1, len(losses) or 1) for s in (1, scale)}
    return [(clip.factor if clip else 1) / divisor for divisor in divisors]


def suspect(
    factor: float, losses: Sequence[Loss], world: int, clip: Clip | None
) -> Suspicion | None:
    """`losses` are those of the passes that the gradient is the sum of."""
    if factor <= 0:
        return Suspicion("the gradient has the opposite sign of what backward made", sure=True)
    scaled = max(losses, key=lambda loss: loss.scale)
    is_loss_scale = scaled.scaler or (scaled.scale >= _LEAST_SCALE and _power(scaled.scale, 2))
    if is_loss_scale and any(loss.shape and loss.scale <= 1 for loss in losses):
        text = "one backward pass lacks the loss scale that another has, and so counts for less"
        return Suspicion(text, sure=scaled.scaler)
    divisor = (clip.factor if clip else 1) / (factor * world)  # beyond a mean over the ranks
    return _too_small(divisor, losses, world) or _scale_left(divisor, losses, clip)


def _too_small(divisor: float, losses: Sequence[Loss], world: int) -> Suspicion | None:
    passes = len(losses)
    scale = max(loss.scale for loss in losses)
    terms = max(loss.terms for loss in losses)
    known = all(loss.known for loss in losses)
    averaged = passes > 1 and all(near(loss.factor * passes, loss.scale) for loss in losses)
    largest = max(scale, terms * max(loss.factor for loss in losses))
    excess = divisor / (max(largest, scale * terms * averaged) * (1 if averaged else passes))
    how = f"the gradient is {times(1 / max(round(excess), 1))}"
    if world > 1 and near(excess, world):
        return Suspicion(f"{how}: the number of ranks. It is averaged over them twice", known)
    if averaged and near(excess, passes):  # with two passes, the half may be a weight of the loss
        text = f"{how}: the number of backward passes. It is averaged over them twice"
        return Suspicion(text, known and passes > 2)
    for found in (divisor / scale, divisor / scale / passes):
        if found > _LEAST_DIVISOR - 1 and (power := _power(found, 2) or _power(found, 10)):
            text = (
                f"the gradient is {times(1 / power)}: it is divided by a loss scale that backward "
                "never applied"
            )
            return Suspicion(text, known and excess > 1.5) if excess > 0.99 else None
    total = losses[-1].factor * terms * passes  # what all that one rank adds up weighs
    if world > 1 and near(divisor, 1) and near(total * world, scale) and not near(total, 1):
        return Suspicion(f"{world} times, the number of ranks", sure=False, is_weighting=True)
    return None


def _scale_left(divisor: float, losses: Sequence[Loss], clip: Clip | None) -> Suspicion | None:
    loss = max(losses, key=lambda loss: loss.scale)
    scale = loss.scale
    if not ((loss.scaler and scale > 1) or (scale >= _LEAST_SCALE and _power(scale, 2))):
        return None
    if clip and clip.factor < 1 and clip.later * scale < 2 and clip.max_norm < scale / 100:
        text = (
            f"the gradient is clipped to {clip.max_norm:g} while it still has the loss scale of "
            f"{scale:g}, and is divided by that afterwards. Unscale it before clipping"
        )
        return Suspicion(text, sure=True)
    if divisor < len(losses) * 1.01 and divisor < scale / 2:
        shape = loss.shape
        counts = {math.prod(shape[i:j]) for i in range(len(shape)) for j in range(len(shape) + 1)}
        text = f"the gradient is {times(scale)}: the loss scale is never taken out"
        return Suspicion(text, loss.scaler or scale not in counts)  # a mean may be made a sum
    return None


def _power(number: float, base: int) -> float | None:
    """The power of `base` that the number is near, if there is one."""
    power = float(base ** round(math.log(number, base)))
    return power if near(number, power) else None


def suspect_outlier(ratio: float, losses: Sequence[Loss], ranks: int, *, alike: bool) -> Suspicion:
    """For a parameter whose factor is `ratio` times that of most others.

    Unless it is `alike` in what its terms count, the script may have to scale it differently.
    """
    if ratio < 0:
        return Suspicion("beside the other parameters', its gradient has the wrong sign", sure=True)
    counts = {
        "the number of ranks": ranks,
        "the number of backward passes": len(losses),
        "the loss scale": max(loss.scale for loss in losses),
    }
    for name, count in counts.items():
        for exact in (count, 1 / count):
            if count > 1 and near(ratio, exact):
                text = f"beside the other parameters', its gradient is {times(exact)}: {name}"
                return Suspicion(text, sure=alike)
    if near(ratio, 2):
        return Suspicion("beside the other parameters', its gradient is counted twice", alike)
    return Suspicion("its gradient is scaled by another factor than most", sure=False)
