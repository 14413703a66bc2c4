"""Finds which of the backward passes, and of the ranks, a parameter's gradient is the sum of."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitproof.audit.checks.copies import Copy, Values, ranks_in
from bitproof.audit.checks.rounding import ROUNDOFF
from bitproof.oracle import Array

UNIT = ROUNDOFF["bf16"]  # a collective may reduce in bf16, whatever dtype the gradient has
_REPEATED = 256  # additions
_MANY = 16  # elements, from which a cosine says something
FEW = 3  # with fewer nonzero elements, too many sums fit by chance


@dataclass(frozen=True)
class Reading:
    # "whole": every term once. "late": the first passes were discarded, which may be meant.
    # "wrong": no script means it. "other": it is no sum of the terms.
    kind: Literal["whole", "late", "wrong", "other"]
    factor: float = math.nan  # the gradient is this times the sum
    text: str = ""
    discarded: int = 0  # passes


class Sum:
    """One weight's gradient, with the terms that all of its ranks made for it.

    It compares either the sampled elements, or with `sketch` the sums over all elements.
    """

    def __init__(
        self,
        gradient: Values,
        copies: Sequence[Copy],
        previous: Values | None = None,
        *,
        sketch: bool = False,
    ) -> None:
        self._sketch = sketch
        self.held = np.isfinite(gradient.sketch if sketch else gradient.grid)  # type: ignore[arg-type]
        self.gradient = self.of(gradient)
        self.previous = None if previous is None else self._raw(previous)
        self.shards = [
            np.isfinite(copy.gradient.grid[self.held])
            for copy in copies
            if copy.gradient and not sketch
        ]
        zeros = np.zeros_like(self.gradient)
        by_term: dict[tuple[int, int], Array] = defaultdict(zeros.copy)
        self.by_rank: dict[int, Array] = defaultdict(zeros.copy)
        power = slack = 0.0
        count = 0
        for copy in copies:
            for term in copy.terms:
                values = self.of(term.values)
                by_term[term.backward, -1 if term.call is None else term.call] += values
                self.by_rank[copy.rank] += values
                power += term.power[sketch] if term.power else values @ values
                slack += term.slack
                count += copy.count
        self.keys = sorted(by_term)
        self.terms = [by_term[key] for key in self.keys]
        self.passes = max(len(copy.losses) for copy in copies)
        self.total = sum(self.terms, zeros)
        self.size = float(np.linalg.norm(self.total))
        self._counts = {copy.rank: copy.count for copy in copies}
        ranks = ranks_in(copy for copy in copies if copy.terms)
        passes = max(self.passes, len(self.terms))
        # On many ranks, nobody reduces the running sum again after each pass.
        additions = min(ranks * passes, _REPEATED + ranks + passes)
        # Each addition rounds the running sum, and those errors add up like a random walk.
        self.limit = slack + UNIT * ((2 + math.sqrt(additions)) * self.size + 2 * math.sqrt(power))
        summed = copies[0].layout.size if sketch else 1
        self.underflow = max(c.smallest for c in copies) * count * math.sqrt(zeros.size * summed)

    def of(self, values: Values) -> Array:
        """The numbers that this sum compares, of any tensor with the weight's shape."""
        return np.nan_to_num(self._raw(values))

    def _raw(self, values: Values) -> Array:
        own = values.sketch if self._sketch else values.grid
        return (
            np.full(self.held.sum(), np.nan) if own is None else own[self.held].astype(np.float64)
        )

    @property
    def is_blind(self) -> bool:
        return self.size <= 2 * self.limit

    @property
    def cancels(self) -> bool:
        """For a blind sum: whether its terms are large, and take each other away."""
        terms = (*self.terms, *self.by_rank.values())
        return any(np.linalg.norm(term) > 4 * self.limit for term in terms)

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
            room = max(self.limit / self.size - 4 * UNIT, UNIT)
            return any(math.isclose(found, other, rel_tol=room) for other in usual)

        if error <= 1 and (is_usual(factor) or (self.gradient.size == 1 and not scalars_too)):
            return Reading("whole", factor)
        fitting = []
        for want, reading in self._other_sums():
            other, rest = self.error(want)
            if rest <= 1 and other > 0 and np.linalg.norm(want) > 2 * self.limit:
                fitting.append(Reading(reading.kind, other, reading.text, reading.discarded))
        if best := next((reading for reading in fitting if is_usual(reading.factor)), None):
            return best
        if error <= 1:
            return Reading("whole", factor)
        if np.count_nonzero(self.gradient) < FEW:
            return Reading("other")
        return (
            next(iter(fitting), None)
            or self._by_shard()
            or self._with_previous()
            or Reading("other")
        )

    def error_of(self, reading: Reading) -> float:
        """Of what another sample of the same weight read, as a share of this one's limit."""
        kept = (
            t for key, t in zip(self.keys, self.terms, strict=True) if key[0] >= reading.discarded
        )
        want = sum(kept, np.zeros_like(self.total))
        rest = float(np.linalg.norm(self.gradient - reading.factor * want))
        return rest and rest / (2 * abs(reading.factor) * self.limit + self.underflow or 1e-300)

    def mistake_at(self, factor: float) -> str | None:
        """The wrong sum that gives the gradient with this factor, if there is one."""
        for want, reading in self._other_sums():
            rest = np.linalg.norm(self.gradient - factor * want)
            if reading.kind == "wrong" and rest <= abs(factor) * self.limit:
                return reading.text
        return None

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
            who = f"rank {rank}" if self._counts[rank] == 1 else f"the block of ranks from {rank}"
            yield term, Reading("wrong", text=f"it is that of {who} alone")
            yield self.total - term, Reading("wrong", text=f"{who} is missing from it")
            yield self.total + term, Reading("wrong", text=f"{who} is counted twice")

    def _name(self, key: tuple[int, int]) -> str:
        backward = f"backward pass {key[0] + 1} of {self.passes}"
        return backward if key[1] < 0 else f"call {key[1] + 1} of the layer in {backward}"

    def _by_shard(self) -> Reading | None:
        shards = [s for s in self.shards if not s.all() and np.count_nonzero(self.total[s]) >= FEW]
        if len(shards) < 2:
            return None
        factors, errors = zip(*(self.error(self.total, shard) for shard in shards), strict=True)
        if max(errors) <= 1:
            text = (
                f"its shards are scaled differently, by {min(factors):.4g} to {max(factors):.4g}, "
                "as when each rank clips by a norm of its own"
            )
            return Reading("wrong", text=text)
        telling = [e for e, s in zip(errors, shards, strict=True) if self.gradient[s].any()]
        if telling and min(telling) <= 1 and any(map(self._is_unrelated, shards)):
            return Reading("wrong", text="one rank's shard of it is right, and another's unrelated")
        own = zip(self.shards, self.by_rank.values(), strict=False)
        if all(self.error(term, shard)[1] <= 1 for shard, term in own):
            return Reading("wrong", text="each shard has only what its own rank computed")
        return None

    def _is_unrelated(self, shard: Array) -> bool:
        got, want = self.gradient[shard], self.total[shard]
        has_values = min(np.count_nonzero(got), np.count_nonzero(want)) >= _MANY
        size = np.linalg.norm(got) * np.linalg.norm(want)
        return bool(has_values and abs(got @ want) < size / 2)

    def _with_previous(self) -> Reading | None:
        both = np.isfinite(self.previous) if self.previous is not None else None
        if both is None or self.previous is None or both.sum() < FEW:
            return None
        gradient, total, previous = (a[both] for a in (self.gradient, self.total, self.previous))
        size = np.linalg.norm(previous)
        if size and np.linalg.norm(gradient - gradient @ previous / size**2 * previous) <= (
            2 * UNIT * np.linalg.norm(gradient)
        ):
            return Reading("wrong", text="it is that of the step before")
        basis = np.stack([total, previous], axis=1)
        factor, kept = np.linalg.lstsq(basis, gradient, rcond=None)[0]
        rest = np.linalg.norm(gradient - basis @ (factor, kept))
        limit = abs(factor) * self.limit + 2 * UNIT * size
        if rest <= limit < factor * self.size and abs(kept - 1) < 0.02:
            return Reading("wrong", text="it still holds that of the step before")
        return None
