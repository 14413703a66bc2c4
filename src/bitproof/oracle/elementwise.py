"""One step of torch.optim's other elementwise optimizers in float64, as torch documents them.

No limit is derived for each. A result may be as far off as moving each input by a few roundings
takes it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitproof.oracle.bounds import Estimate
from bitproof.oracle.elements import Array
from bitproof.oracle.optimizers import WEIGHT, State, Stepped

_ROUNDINGS = 8
_SETTINGS = 2.0**-12  # a kernel may compute 1 - beta^t in float32
Results = dict[str, Any]  # the new state, and the change of the weight under WEIGHT


@dataclass(frozen=True)
class Elementwise:
    name: str
    settings: Mapping[str, Any]
    count: float  # of steps, with this one
    scalars: Mapping[str, float]  # of its state, before the step

    def __getitem__(self, setting: str) -> Any:
        return self.settings.get(setting) or 0

    @np.errstate(all="ignore")
    def step(self, w: Array, g: Array, state: State, new: State, unit: float) -> Stepped:
        given = {**state, WEIGHT: w, "gradient": g}
        exact = self._results(given)
        slack = {name: _ROUNDINGS * unit * np.abs(own) for name, own in exact.items()}
        for name, values in given.items():
            moved = self._results(given | {name: values * (1 + _ROUNDINGS * unit)})
            slack = {key: own + np.abs(moved[key] - exact[key]) for key, own in slack.items()}
        update = exact[WEIGHT]
        slack[WEIGHT] += _SETTINGS * np.abs(update)
        results = {n: Estimate(own, slack[n]) for n, own in (exact | {WEIGHT: w + update}).items()}
        return Stepped(results, update)

    def _results(self, given: Mapping[str, Array]) -> Results:
        w, g = given[WEIGHT], -given["gradient"] if self["maximize"] else given["gradient"]
        decay = self["weight_decay"]
        coupled = 0 if self["decoupled_weight_decay"] else decay
        found = RULES[self.name](
            self, w, g + coupled * w, lambda n, or_else=0: given.get(n, or_else)
        )
        found[WEIGHT] = found[WEIGHT] - self["lr"] * (decay - coupled) * w
        return found

    def mistakes(self) -> Iterator[tuple[str, "Elementwise"]]:
        """Rules that an implementation may follow by mistake, each with a description."""
        changes = {
            "it goes uphill": {"maximize": not self["maximize"]},
            "it is applied twice": {"lr": 2 * self["lr"]},
            "the weight decay is left out": {"weight_decay": 0},
        }
        for text, change in changes.items():
            yield text, replace(self, settings={**self.settings, **change})
        yield "its step count is one ahead", replace(self, count=self.count + 1)


def _average(old: Array, new: Array, kept: float) -> Array:
    return kept * old + (1 - kept) * new


def _adadelta(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    square = _average(old("square_avg"), g**2, own["rho"])
    delta = g * np.sqrt((old("acc_delta") + own["eps"]) / (square + own["eps"]))
    deltas = _average(old("acc_delta"), delta**2, own["rho"])
    return {"square_avg": square, "acc_delta": deltas, WEIGHT: -own["lr"] * delta}


def _adagrad(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    total = old("sum", own["initial_accumulator_value"]) + g**2
    rate = own["lr"] / (1 + (own.count - 1) * own["lr_decay"])
    return {"sum": total, WEIGHT: -rate * g / (np.sqrt(total) + own["eps"])}


def _adamax(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    first, second = own["betas"]
    mean = _average(old("exp_avg"), g, first)
    most = np.maximum(second * old("exp_inf"), np.abs(g) + own["eps"])
    return {
        "exp_avg": mean,
        "exp_inf": most,
        WEIGHT: -own["lr"] / (1 - first**own.count) * mean / most,
    }


def _asgd(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    rate, share = own.scalars.get("eta", own["lr"]), own.scalars.get("mu", 1)
    update = -rate * (own["lambd"] * w + g)
    return {"ax": _average(old("ax"), w + update, 1 - share), WEIGHT: update}


def _moments(own: Elementwise, g: Array, old: Any) -> tuple[Array, Array]:
    first, second = own["betas"]
    return _average(old("exp_avg"), g, first), _average(old("exp_avg_sq"), g**2, second)


def _nadam(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    (first, second), (mean, square) = own["betas"], _moments(own, g, old)
    now, following = (
        first * (1 - 0.96 ** ((own.count + i) * own["momentum_decay"]) / 2) for i in (0, 1)
    )
    product = own.scalars.get("mu_product", 1) * now
    ahead = (1 - now) * g / (1 - product) + following * mean / (1 - product * following)
    update = -own["lr"] * ahead / (np.sqrt(square / (1 - second**own.count)) + own["eps"])
    return {"exp_avg": mean, "exp_avg_sq": square, WEIGHT: update}


def _radam(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    (first, second), (mean, square), count = own["betas"], _moments(own, g, old), own.count
    most = 2 / (1 - second) - 1
    length = most - 2 * count * second**count / (1 - second**count)
    update = -own["lr"] * mean / (1 - first**count)
    if length > 5:
        rectified = (length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)
        update = update * np.sqrt(rectified * (1 - second**count)) / (np.sqrt(square) + own["eps"])
    return {"exp_avg": mean, "exp_avg_sq": square, WEIGHT: update}


def _rmsprop(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    found = {"square_avg": _average(old("square_avg"), g**2, own["alpha"])}
    if own["centered"]:
        found["grad_avg"] = _average(old("grad_avg"), g, own["alpha"])
    step = g / (np.sqrt(found["square_avg"] - found.get("grad_avg", 0) ** 2) + own["eps"])
    if own["momentum"]:
        step = found["momentum_buffer"] = own["momentum"] * old("momentum_buffer") + step
    return found | {WEIGHT: -own["lr"] * step}


def _rprop(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    turn, (shrink, grow) = np.sign(g * old("prev")), own["etas"]
    size = old("step_size", own["lr"]) * np.select([turn > 0, turn < 0], [grow, shrink], 1)
    size, g = np.clip(size, *own["step_sizes"]), np.where(turn < 0, 0, g)
    return {"step_size": size, "prev": g, WEIGHT: -np.sign(g) * size}


def _sparse_adam(own: Elementwise, w: Array, g: Array, old: Any) -> Results:
    """An element with no gradient keeps its moments."""
    (first, second), (mean, square) = own["betas"], _moments(own, g, old)
    rate = own["lr"] * np.sqrt(1 - second**own.count) / (1 - first**own.count)
    found = {
        "exp_avg": mean,
        "exp_avg_sq": square,
        WEIGHT: -rate * mean / (np.sqrt(square) + own["eps"]),
    }
    return {
        name: np.where(g != 0, new, 0 if name == WEIGHT else old(name))
        for name, new in found.items()
    }


RULES: dict[str | None, Callable[[Elementwise, Array, Array, Any], Results]] = {
    "Adadelta": _adadelta,
    "Adagrad": _adagrad,
    "Adamax": _adamax,
    "ASGD": _asgd,
    "NAdam": _nadam,
    "RAdam": _radam,
    "RMSprop": _rmsprop,
    "Rprop": _rprop,
    "SparseAdam": _sparse_adam,
}
