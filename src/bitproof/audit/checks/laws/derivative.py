"""`derivative/MODULE`: the gradients that leave a segment of the graph match those that enter.

A segment with a collective balances only over all ranks. Stacks count in one of two ways. Either
each rank's gradient is its part of a sum, or ranks that hold one activation all get its whole
gradient, as in Megatron, and it counts once. A sound run keeps to one way.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bitproof.audit.checks.laws import BLIND, Excesses, limit_of, rms
from bitproof.audit.checks.ledger import Fault, Ledger
from bitproof.audit.events import Array
from bitproof.audit.events.laws import Balance, Boundary, Refused, Rescaled
from bitproof.judge.claims import require, times

_SAME = 2.0**-12  # of its size: how far one term may be from itself on another rank
_GROUP = 64  # ranks. No more hold one activation
_PAIRS = 256  # of activations between stages, that are compared in a step


@dataclass(frozen=True)
class Pool:
    """The segments of one module, on some ranks. A term is [sign, variance, *products]."""

    order: int
    limit: float
    excess: float  # the largest error of one segment on one rank, as a share of its limit
    every: Array  # the terms, added up by their sign
    distinct: Array  # the terms, less those that an earlier rank has too
    lost: str | None = None
    incomplete: str | None = None

    @classmethod
    def of(cls, event: Balance) -> "Pool":
        sums = event.terms.astype(np.float64)
        terms = np.column_stack([event.signs, sums[:, 1].mean(axis=1), sums[:, 0]])
        limit, lost = limit_of(event.unit), event.lost
        if not np.isfinite(terms).all():
            lost = lost or "its gradients are not finite"
        elif limit > BLIND:
            lost = lost or "its precision is too low to show an error"
        if lost:
            return cls(event.order, 0, 0, terms[:0], terms[:0], lost)
        excess = _error(terms) / limit
        incomplete = event.incomplete if excess > 1 else None
        return cls(event.order, limit, excess, _by_sign(terms), terms, None, incomplete)

    def plus(self, other: "Pool", *, same_rank: bool) -> "Pool":
        new = other.distinct if same_rank else _unmatched(other.distinct, self.distinct)
        return Pool(
            max(self.order, other.order),
            max(self.limit, other.limit),
            max(self.excess, other.excess),
            _by_sign(np.concatenate([self.every, other.every])),
            np.concatenate([self.distinct, new]),
            self.lost or other.lost,
            self.incomplete or other.incomplete,
        )


@dataclass
class Balances:
    """One step of some ranks."""

    pools: dict[str, Pool] = field(default_factory=dict)
    # By an activation's hash: the gradients that passes made for it, and those they started from.
    ends: dict[int, tuple[list[Array], list[Array]]] = field(default_factory=dict)

    def add(self, event: Balance) -> None:
        own, new = self.pools.get(event.label), Pool.of(event)
        self.pools[event.label] = own.plus(new, same_rank=True) if own else new

    def boundary(self, event: Boundary) -> None:
        self.ends.setdefault(event.key, ([], []))[not event.made].append(event.sums)

    @classmethod
    def joining(cls, parts: Iterable["Balances"], ranks: int) -> "Balances":
        whole = cls()
        for part in parts:
            for label, pool in part.pools.items():
                own = whole.pools.get(label)
                whole.pools[label] = own.plus(pool, same_rank=False) if own else pool
            for key, sides in part.ends.items():
                for kept, found in zip(whole.ends.setdefault(key, ([], [])), sides, strict=True):
                    kept += found[: _GROUP - len(kept)]
        whole.ends = {key: whole.ends[key] for key in sorted(whole.ends)[:_PAIRS]}
        if ranks > _GROUP:
            whole.pools = {
                n: replace(p, distinct=_by_sign(p.distinct)) for n, p in whole.pools.items()
            }
        return whole


class DerivativeChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._excesses = Excesses()

    def refused(self, event: Refused) -> None:
        self.ledger.doubt("derivative", "(run)", f"the full level did not run: {event.reason}")

    def rescaled(self, event: Rescaled) -> None:
        then, now = event.then.astype(np.float64), event.now.astype(np.float64)
        factor = float(now @ then / (then @ then)) if then.any() else 1
        if abs(factor - 1) < 0.02 or rms(now - factor * then) > 0.02 * rms(then):
            return None
        if not event.at_root:
            return self.ledger.warn("changed-gradient", f"before {event.label}")
        problem = (
            "the stage's output leaves the model with its values, and a part of it is detached: "
            f"the gradient that enters the model is {times(float(f'{factor:.2g}'))}"
        )
        return self.ledger.fail("derivative", "(pipeline)", problem)

    def judge(self, balances: Balances, ranks: int) -> None:
        """These are of all ranks."""
        self._judge_boundaries(balances.ends)
        pools = dict(sorted(balances.pools.items(), key=lambda item: -item[1].order))
        excesses = _excesses(pools) if ranks > 1 else {n: p.excess for n, p in pools.items()}
        for label, pool in pools.items():
            excess = excesses[label]
            if reason := pool.lost if excess <= 1 or ranks > 1 else None:
                self.ledger.skip("derivative", label, reason)
            elif pool.incomplete and excess > 1:
                self.ledger.skip("derivative", label, pool.incomplete)
            elif self._excesses.is_wrong(label, excess):
                self.ledger.fail("derivative", label, Fault(_problem(pool, max(excess, 1), ranks)))
            elif excess <= 1:
                with self.ledger.case("derivative", label) as check:
                    check.measure("error of the gradients", excess * pool.limit, pool.limit)
                    check.covers.add("values")
                self.ledger.detects("derivative", pool.limit)
            else:
                self.ledger.skip("derivative", label, "it is near its limit in one step alone")

    def _judge_boundaries(self, ends: Mapping[int, tuple[list[Array], list[Array]]]) -> None:
        for made, used in (sides for sides in ends.values() if all(sides)):
            sums = [*made, np.sum(made, axis=0)]
            matches = all(any(rms(own - s) <= 2.0**-6 * rms(s) for s in sums) for own in used)
            problem = (
                "a stage starts its backward pass from another gradient than the next stage made "
                "for that activation. Are micro-batches out of order, or is it scaled on its way?"
            )
            with self.ledger.case("derivative", "(pipeline)") as check:
                require(check, "a stage gets the next one's gradient", matches, Fault(problem))


def _excesses(pools: Mapping[str, Pool]) -> dict[str, float]:
    """Under the way of counting that explains more. What balances on each rank needs neither."""
    unbalanced = {label: pool for label, pool in pools.items() if pool.excess > 1}
    ways = [
        {label: _error(getattr(pool, way)) / pool.limit for label, pool in unbalanced.items()}
        for way in ("distinct", "every")
    ]
    best = min(ways, key=lambda found: sum(excess > 1 for excess in found.values()))
    return {label: pool.excess for label, pool in pools.items()} | best


def _problem(pool: Pool, excess: float, ranks: int) -> str:
    causes = "a custom function, a tensor hook, or a tensor that is changed behind autograd's back"
    if ranks > 1:
        causes = f"a collective that lacks its counterpart in the backward pass, or {causes}"
    return (
        "its backward pass is not the derivative of its forward pass: the gradients are off by "
        f"about {excess * pool.limit:.1%}, where rounding explains {pool.limit:.1%}. Look for "
        f"{causes}. If a hook is meant to do that, pass --allow for this case"
    )


def _error(terms: Array) -> float:
    """The imbalance, relative to the size of the terms on its larger side."""
    variance = max(terms[terms[:, 0] == sign, 1].sum() for sign in (1, -1))
    return rms(terms[:, 0] @ terms[:, 2:]) / math.sqrt(variance) if variance else 0.0


def _by_sign(terms: Array) -> Array:
    return np.array([[sign, *terms[terms[:, 0] == sign, 1:].sum(axis=0)] for sign in (1, -1)])


def _unmatched(new: Array, old: Array) -> Array:
    free = np.ones(len(old), bool)
    kept = []
    for term in new:
        near = (np.abs(old[:, 2:] - term[2:]) <= _SAME * math.sqrt(term[1])).all(axis=1)
        found = np.flatnonzero(free & near & (old[:, 0] == term[0]))
        kept.append(not len(found))
        free[found[:1]] = False
    return new[np.array(kept, bool)]
