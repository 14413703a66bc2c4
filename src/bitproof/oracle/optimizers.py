"""One step of SGD, Adam or Lion in float64, on any sample of elements. State has torch's names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from bitproof.oracle.bounds import Estimate
from bitproof.oracle.elements import Array

State = Mapping[str, Array]  # by torch's names. What is absent has not been allocated yet
R = TypeVar("R", "SGD", "Adam", "Lion")
WEIGHT = "weight"
# These are mistakes in an optimizer of torch's. Another may mean them, as BERT's Adam does.
DOUBLED = "it is applied twice"
UNDECAYED = "the weight decay is left out"
UNCORRECTED = "the bias correction is left out"
COUPLED = "the weight decay goes into the moments"
UNSCALED = "the weight decay is not multiplied by the learning rate"
VARIANTS = DOUBLED, UNDECAYED, UNCORRECTED, COUPLED, UNSCALED
# A kernel rounds this often on the way to one result, at most.
_ROUNDINGS = 8
# A kernel may compute 1 - beta2^t in float32, where the subtraction loses ten bits.
_BIAS_CORRECTION = 2.0**-12
# CUDA's fused kernels round a beta to float32 before they subtract it from 1, which moves both
# weights of the average by up to this much.
_BETA = 2.0**-24


@dataclass(frozen=True)
class Stepped:
    """The new state and the new weight. The slack leaves out the last rounding of each."""

    results: dict[str, Estimate]
    update: Array  # the exact change of the weight


@dataclass(frozen=True)
class SGD:
    lr: float
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    maximize: bool = False

    def step(self, w: Array, g: Array, state: State, new: State, unit: float) -> Stepped:
        """`unit` is the relative error of one rounding in the optimizer's arithmetic."""
        size = np.abs(g) + np.abs(self.weight_decay * w)
        g = (-g if self.maximize else g) + self.weight_decay * w
        results = {}
        if self.momentum:
            buffer = g
            if "momentum_buffer" in state:
                buffer = self.momentum * state["momentum_buffer"] + (1 - self.dampening) * g
                size = size + np.abs(state["momentum_buffer"])
            results["momentum_buffer"] = Estimate(buffer, _ROUNDINGS * unit * size)
            g = g + self.momentum * buffer if self.nesterov else buffer
        update = -self.lr * g
        results[WEIGHT] = Estimate(w + update, _ROUNDINGS * unit * self.lr * size)
        return Stepped(results, update)

    def mistakes(self) -> Iterator[tuple[str, "SGD"]]:
        """Rules that an implementation may follow by mistake, each with a description."""
        yield from _mistakes_of_any(self)


@dataclass(frozen=True)
class Adam:
    lr: float
    betas: tuple[float, float]
    eps: float
    count: float  # of steps, with this one
    weight_decay: float = 0
    decoupled: bool = False  # as in AdamW
    amsgrad: bool = False
    maximize: bool = False

    @np.errstate(all="ignore")
    def step(self, w: Array, g: Array, state: State, new: State, unit: float) -> Stepped:
        """The weight is computed from the moments in `new`, so their rounding does not blur it."""
        beta1, beta2 = self.betas
        coupled = 0 if self.decoupled else self.weight_decay
        size = np.abs(g) + np.abs(coupled * w)
        g = (-g if self.maximize else g) + coupled * w
        m, v = (state.get(name, np.zeros_like(w)) for name in ("exp_avg", "exp_avg_sq"))
        error = _ROUNDINGS * unit
        first = Estimate(
            beta1 * m + (1 - beta1) * g,
            error * (np.abs(m) + (1 - beta1) * size) + _BETA * (np.abs(m) + size),
        )
        second = Estimate(
            beta2 * v + (1 - beta2) * g**2,
            error * (v + (1 - beta2) * size**2) + _BETA * (v + size**2),
        )
        results = {"exp_avg": first, "exp_avg_sq": second}
        divisor = "exp_avg_sq"
        if self.amsgrad:
            divisor = "max_exp_avg_sq"
            results[divisor] = Estimate(
                np.maximum(state.get(divisor, 0), second.value), second.slack
            )
        m, v = (new.get(name, results[name].value) for name in ("exp_avg", divisor))
        rate = self.lr / (1 - beta1**self.count) / (np.sqrt(v / (1 - beta2**self.count)) + self.eps)
        update = -rate * m - self.lr * (self.weight_decay - coupled) * w
        slack = (error + _BIAS_CORRECTION) * np.abs(rate * m)
        results[WEIGHT] = Estimate(w + update, slack)
        return Stepped(results, update)

    def mistakes(self) -> Iterator[tuple[str, "Adam"]]:
        """Rules that an implementation may follow by mistake, each with a description."""
        yield from _mistakes_of_any(self)
        yield UNCORRECTED, replace(self, count=np.inf)
        yield "the bias correction is one step ahead", replace(self, count=self.count + 1)
        if self.count > 1:
            yield "the bias correction is one step behind", replace(self, count=self.count - 1)
            yield "the bias correction is that of the first step", replace(self, count=1)
        yield "the two betas are swapped", replace(self, betas=self.betas[::-1])
        if self.decoupled:
            yield COUPLED, replace(self, decoupled=False)
        if self.lr:
            unscaled = replace(self, decoupled=True, weight_decay=self.weight_decay / self.lr)
            yield UNSCALED, unscaled


@dataclass(frozen=True)
class Lion:
    """As in Chen et al., Symbolic Discovery of Optimization Algorithms, 2023."""

    lr: float
    betas: tuple[float, float]
    weight_decay: float = 0
    decoupled: bool = True
    maximize: bool = False

    def step(self, w: Array, g: Array, state: State, new: State, unit: float) -> Stepped:
        coupled = 0 if self.decoupled else self.weight_decay
        size = np.abs(g) + np.abs(coupled * w)
        g = (-g if self.maximize else g) + coupled * w
        m, error = state.get("exp_avg", np.zeros_like(w)), _ROUNDINGS * unit
        mixed, moment = (
            Estimate(
                beta * m + (1 - beta) * g,
                error * (np.abs(m) + (1 - beta) * size) + _BETA * (np.abs(m) + size),
            )
            for beta in self.betas
        )
        update = -self.lr * (np.sign(mixed.value) + (self.weight_decay - coupled) * w)
        may_flip = np.abs(mixed.value) < mixed.slack
        weight = Estimate(w + update, self.lr * (error + 2 * may_flip))
        return Stepped({"exp_avg": moment, WEIGHT: weight}, update)

    def mistakes(self) -> Iterator[tuple[str, "Lion"]]:
        """Rules that an implementation may follow by mistake, each with a description."""
        yield from _mistakes_of_any(self)
        yield "the two betas are swapped", replace(self, betas=self.betas[::-1])
        yield "the first beta serves for both", replace(self, betas=(self.betas[0],) * 2)
        yield "the weight decay goes into the sign", replace(self, decoupled=False)


def _mistakes_of_any(rule: R) -> Iterator[tuple[str, R]]:
    yield "it goes uphill", replace(rule, maximize=not rule.maximize)
    yield DOUBLED, replace(rule, lr=2 * rule.lr)
    yield UNDECAYED, replace(rule, weight_decay=0)
    yield "the weight decay is applied twice", replace(rule, weight_decay=2 * rule.weight_decay)
