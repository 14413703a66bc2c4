"""Finds which of the backward passes, and of the ranks, a parameter's gradient is the sum of."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitproof.judge.copies import Copy
from bitproof.judge.rounding import ROUNDOFF
from bitproof.oracle import Array

_UNIT = ROUNDOFF["bf16"]  # a collective may reduce in bf16, whatever dtype the gradient has
_FEW = 3  # with fewer nonzero elements, too many sums fit by chance


@dataclass(frozen=True)
class Reading:
    # "whole": every term once. "late": the first passes were discarded, which may be meant.
    # "wrong": no script means it. "unrelated" and "changed": no sum fits, badly or mildly.
    kind: Literal["whole", "late", "wrong", "unrelated", "changed"]
    factor: float = math.nan  # the gradient is this times the sum
    text: str = ""
    discarded: int = 0  # passes


class Sum:
    """One parameter's gradient, with the terms that all of its ranks made for it."""

    def __init__(self, gradient: Array, copies: Sequence[Copy], previous: Array | None) -> None:
        held = np.isfinite(gradient)
        self.gradient = gradient[held]
        self.previous = None if previous is None else np.nan_to_num(previous[held])
        self.shards = [
            np.isfinite(copy.gradient[held]) for copy in copies if copy.gradient is not None
        ]
        zeros = np.zeros_like(self.gradient)
        by_term: dict[tuple[int, int], Array] = defaultdict(zeros.copy)
        self.by_rank: dict[int, Array] = defaultdict(zeros.copy)
        power = slack = 0.0
        count = 0
        for copy in copies:
            for term in copy.terms:
                values = np.nan_to_num(term.values[held])
                by_term[term.backward, -1 if term.call is None else term.call] += values
                self.by_rank[copy.rank] += values
                power += values @ values
                slack += term.slack
                count += 1
        self.keys = sorted(by_term)
        self.terms = [by_term[key] for key in self.keys]
        self.passes = max(len(copy.losses) for copy in copies)
        self.total = sum(self.terms, zeros)
        self.size = float(np.linalg.norm(self.total))
        additions = len(self.by_rank) * max(self.passes, len(self.terms))
        # Each addition rounds the running sum, and those errors add up like a random walk.
        self.limit = slack + _UNIT * ((2 + math.sqrt(additions)) * self.size + 2 * math.sqrt(power))
        self.underflow = max(c.smallest for c in copies) * count * math.sqrt(zeros.size)

    @property
    def is_blind(self) -> bool:
        return self.size <= 2 * self.limit

    def error(self, want: Array, where: Array | slice = slice(None)) -> tuple[float, float]:
        """The best factor for `want`, and the error that it leaves, as a share of the limit."""
        got, want = self.gradient[where], want[where]
        factor = float(got @ want / (want @ want)) if want.any() else 0.0
        rest = float(np.linalg.norm(got - factor * want))
        return factor, rest and rest / (abs(factor) * self.limit + self.underflow or 1e-300)

    @property
    def error_of_total(self) -> float:
        return self.error(self.total)[1]

    def read(self, usual: Sequence[float], *, scalars_too: bool) -> Reading:
        """`usual` are factors that need no explanation. They decide between sums that fit alike.

        Every sum fits a single element, so that is tried only with `scalars_too`.
        """
        factor, error = self.error(self.total)

        def is_usual(found: float) -> bool:
            room = max(self.limit / self.size - 4 * _UNIT, _UNIT)
            return any(math.isclose(found, other, rel_tol=room) for other in usual)

        if error <= 1 and (is_usual(factor) or (self.gradient.size == 1 and not scalars_too)):
            return Reading("whole", factor)
        if error > 1 and self._is_clamped():
            return Reading("changed")
        fitting = []
        for want, reading in self._other_sums():
            other, rest = self.error(want)
            if rest <= 1 and other > 0 and np.linalg.norm(want) > 2 * self.limit:
                fitting.append(Reading(reading.kind, other, reading.text, reading.discarded))
        if best := next((reading for reading in fitting if is_usual(reading.factor)), None):
            return best
        if error <= 1:
            return Reading("whole", factor)
        if np.count_nonzero(self.gradient) < _FEW:
            return Reading("changed")
        return fitting[0] if fitting else self._by_shard() or self._with_previous() or self._other()

    def _is_clamped(self) -> bool:
        """Whether its largest elements are those of the sum, cut off at one value."""
        sizes = np.abs(self.gradient)
        cut = sizes == sizes.max()
        beyond = (self.total * np.sign(self.gradient))[cut]
        rest = np.abs(self.total[~cut]).max(initial=0)
        return bool(np.unique(beyond).size > 1 and beyond.min() > rest * (1 - 4 * _UNIT))

    def _other_sums(self) -> Iterator[tuple[Array, Reading]]:
        terms = self.terms
        names = [self._name(key) for key in self.keys]
        for i in range(1, len(terms)):
            late = sum(terms[i:], np.zeros(()))
            if self.keys[i][0] != self.keys[i - 1][0]:
                yield late, Reading("late", discarded=self.keys[i][0])
            else:
                yield late, Reading("wrong", text=f"{names[i]} overwrote what came before it")
            yield self.total - late, Reading("wrong", text=f"it stops short of {names[i]}")
        for name, term in zip(names, terms, strict=True) if len(terms) > 1 else ():
            yield self.total - term, Reading("wrong", text=f"{name} is missing from it")
            yield self.total + term, Reading("wrong", text=f"{name} is counted twice")
        if len(terms) > 2:
            running = sum(((len(terms) - i) * term for i, term in enumerate(terms)), np.zeros(()))
            yield running, Reading("wrong", text="each pass adds all the earlier ones again")
        for rank, term in self.by_rank.items() if len(self.by_rank) > 1 else ():
            yield term, Reading("wrong", text=f"it is that of rank {rank} alone")
            yield self.total - term, Reading("wrong", text=f"rank {rank} is missing from it")
            yield self.total + term, Reading("wrong", text=f"rank {rank} is counted twice")
        if self.previous is not None:
            yield self.previous, Reading("wrong", text="it is that of the step before")

    def _name(self, key: tuple[int, int]) -> str:
        backward = f"backward pass {key[0] + 1} of {self.passes}"
        return backward if key[1] < 0 else f"call {key[1] + 1} of the layer in {backward}"

    def _by_shard(self) -> Reading | None:
        shards = [s for s in self.shards if not s.all() and np.count_nonzero(self.total[s]) >= _FEW]
        if len(shards) < 2:
            return None
        factors, errors = zip(*(self.error(self.total, shard) for shard in shards), strict=True)
        if max(errors) <= 1:
            text = (
                f"its shards are scaled differently, by {min(factors):.4g} to {max(factors):.4g}, "
                "as when each rank clips by a norm of its own"
            )
            return Reading("wrong", text=text)
        own = zip(self.shards, self.by_rank.values(), strict=False)
        if all(self.error(term, shard)[1] <= 1 for shard, term in own):
            return Reading("wrong", text="each shard has only what its own rank computed")
        return None

    def _with_previous(self) -> Reading | None:
        if self.previous is None or not self.previous.any():
            return None
        basis = np.stack([self.total, self.previous], axis=1)
        factor, kept = np.linalg.lstsq(basis, self.gradient, rcond=None)[0]
        rest = np.linalg.norm(self.gradient - basis @ (factor, kept))
        limit = abs(factor) * self.limit + 2 * _UNIT * np.linalg.norm(self.previous)
        if rest <= limit < factor * self.size and abs(kept - 1) < 0.02:
            return Reading("wrong", text="it still holds that of the step before")
        return None

    def _other(self) -> Reading:
        """Clipping by value, masks and the like leave a gradient that resembles the sum."""
        kept = self.gradient != 0
        got, want = np.sign(self.gradient[kept]), np.sign(self.total[kept])
        agree = np.sum(got == want)
        _, error = self.error(self.total, kept)
        cosine = self.gradient @ self.total / np.linalg.norm(self.gradient) / self.size
        unrelated = kept.sum() >= 32 and agree < 0.65 * kept.sum() and cosine < 0.3 and error > 1
        return Reading("unrelated" if unrelated else "changed")
