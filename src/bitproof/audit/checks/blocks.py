"""Adds up the shares of a block of ranks, so that no rank has to read those of all the others.

Copies of a weight that agree are merged into one, with the sum of their terms. A copy that
disagrees with them stays apart, so the first rank still sees it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitproof.audit.checks.copies import Copy, RankStep, Term, Values, distance, merged, norm
from bitproof.audit.checks.laws.data import Diet
from bitproof.audit.checks.laws.derivative import Balances
from bitproof.audit.events import Summand
from bitproof.oracle import Array

AGREEMENT = 2.0**-7  # of its norm: how far the gradients of two replicas may differ
_REPEAT = 2.0**-9  # and how far two computations of one gradient may, with atomic additions
_TELLING = 16  # elements. With fewer, two gradients may be that near by chance


@dataclass
class Block:
    """One step of some ranks."""

    ranks: int = 0
    weights: dict[str, list[Copy]] = field(default_factory=lambda: defaultdict(list))
    summands: list[Summand] = field(default_factory=list)  # whose sums are not complete yet
    losses: set[int] = field(default_factory=set)  # a hash of each rank's, if it has any
    crosses_ranks: bool = False
    has_untraced_gradients: bool = False
    idle: bool = False
    balances: Balances = field(default_factory=Balances)
    diet: Diet = field(default_factory=Diet)

    @classmethod
    def of(cls, step: RankStep) -> "Block":
        own = next((copy.losses for copy in step.weights.values() if copy.has_loss), [])
        return cls(
            1,
            {name: [copy] for name, copy in step.weights.items()},
            step.summands,
            {hash(tuple(loss.value for loss in own))} if own else set(),
            step.crosses_ranks,
            step.has_untraced_gradients,
            step.idle,
        )

    @classmethod
    def joining(cls, blocks: Iterable["Block"]) -> "Block":
        whole, parts = cls(), list(blocks)
        for block in parts:
            whole.ranks += block.ranks
            for name, copies in block.weights.items():
                whole.weights[name] += copies
            whole.summands += block.summands
            whole.losses |= block.losses
            whole.crosses_ranks |= block.crosses_ranks
            whole.has_untraced_gradients |= block.has_untraced_gradients
            whole.idle |= block.idle
        whole.balances = Balances.joining((block.balances for block in parts), whole.ranks)
        whole.diet = Diet.joining(block.diet for block in parts)
        return whole

    def compressed(self) -> "Block":
        weights = {}
        for name, copies in self.weights.items():
            groups = _agreeing(copies)
            groups = list(map(counted_once, groups)) if self.crosses_ranks else groups
            weights[name] = list(map(_as_one, groups))
        return replace(self, weights=weights)


def counted_once(copies: list[Copy]) -> list[Copy]:
    """Ranks that split a layer share one loss, and each computes all of a replica's gradient."""
    seen: dict[object, list[Array]] = defaultdict(list)
    found = []
    for copy in copies:
        if not (copy.terms and all(term.whole for term in copy.terms)):
            found.append(copy)
            continue
        parts = [part for t in copy.terms for part in (t.values.grid, t.values.sketch)]
        own = np.nan_to_num(np.concatenate([part for part in parts if part is not None]))
        others = seen[len(own), *(loss.value for loss in copy.losses)]
        limit = _REPEAT * norm(own) * (copy.layout.size >= _TELLING)
        repeats = any(distance(own, other) <= limit for other in others)
        others += [] if repeats else [own]
        found.append(replace(copy, terms=[]) if repeats else copy)
    return found


def _agreeing(copies: Sequence[Copy]) -> list[list[Copy]]:
    """Groups whose members are one weight, with one value and one gradient."""
    groups: dict[object, list[tuple[list[Copy], list[Array | None]]]] = defaultdict(list)
    for copy in copies:
        layout = copy.layout
        # With nothing declared, only equal values show that two ranks hold one weight.
        owner = copy.weight.grid.tobytes() if layout.leader is None else layout.leader
        key = owner, layout.shape, copy.turn, copy.region, copy.stage, copy.unseen, copy.carried
        samples = [copy.weight.grid, copy.master, copy.read, *_gradient_parts(copy)]
        for members, whole in (alike := groups[key, len(copy.losses), copy.returned]):
            if _agree(whole, samples):
                members.append(copy)
                whole[:] = (merged(pair) for pair in zip(whole, samples, strict=True))
                break
        else:
            alike.append(([copy], samples))
    found = (members for alike in groups.values() for members, _ in alike)
    return sorted(found, key=lambda members: members[0].rank)


def _gradient_parts(copy: Copy) -> tuple[Array | None, Array | None]:
    if copy.gradient is None or copy.partial:
        return None, None
    return copy.gradient.grid, None if copy.shard else copy.gradient.sketch


def _agree(ours: Sequence[Array | None], theirs: Sequence[Array | None]) -> bool:
    limits = 0, 0, 0, AGREEMENT, AGREEMENT
    return all(
        a is None or b is None or distance(a, b) <= (limit and limit * norm(a))
        for a, b, limit in zip(ours, theirs, limits, strict=True)
    )


def _as_one(copies: list[Copy]) -> Copy:
    if len(copies) == 1:
        return copies[0]
    first = max(copies, key=lambda c: (c.gradient is not None, c.clip is not None, c.has_loss))
    holders = [copy for copy in copies if copy.gradient]
    is_sharded = any(copy.shard for copy in holders or copies)
    add = first.partial or is_sharded
    weight = merged(copy.weight.grid for copy in copies)
    assert weight is not None
    return replace(
        first,
        rank=copies[0].rank,
        count=sum(copy.count for copy in copies),
        shard=f"ranks from {copies[0].rank}" if is_sharded else "",
        weight=Values(weight),
        read=merged(copy.read for copy in copies),
        master=merged(copy.master for copy in copies),
        terms=_added([term for copy in copies for term in copy.terms]),
        gradient=_whole([c.gradient for c in copies], add=add, partial=first.partial),
        previous=_whole([c.previous for c in copies], add=add, partial=first.partial),
        reduced=_whole([c.reduced for c in copies], add=add, partial=False),
        totals=None if is_sharded else first.totals,
        norms=sum(norms[1:], norms[0]) if (norms := [c.norms for c in copies if c.norms]) else None,
    )


def _whole(parts: Sequence[Values | None], *, add: bool, partial: bool) -> Values | None:
    """Sketches of shards add up, however often each is replicated. `fraction` keeps the count."""
    known = [part for part in parts if part]
    if not (known and add):
        return known[0] if known else None
    total = sum(known[1:], known[0])
    grid = total.grid if partial else merged(part.grid for part in known)
    assert grid is not None
    return Values(grid, total.sketch, sum(part.fraction for part in known))


def _added(terms: Sequence[Term]) -> list[Term]:
    by_pass = defaultdict(list)
    for term in terms:
        by_pass[term.backward, term.call].append(term)
    return [
        replace(
            some[0],
            values=sum((term.values for term in some[1:]), some[0].values),
            slack=sum(term.slack for term in some),
            power=tuple(map(sum, zip(*(term.powers() for term in some), strict=True))),
        )
        for some in by_pass.values()
    ]
