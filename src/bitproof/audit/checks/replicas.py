"""Judges one step of all ranks together: gradients, replicas, and the weights that were read."""

from dataclasses import replace

import numpy as np

from bitproof.audit import layout
from bitproof.audit.checks.blocks import AGREEMENT, Block, counted_once
from bitproof.audit.checks.copies import Copy, distance, merged, norm, ranks_in, steady
from bitproof.audit.checks.gradients import GradientJudge, whole_gradient
from bitproof.audit.checks.groups import Replicas, Ties
from bitproof.audit.checks.laws.norms import NormJudge
from bitproof.audit.checks.ledger import Fault, Ledger, case_id
from bitproof.audit.checks.rounding import ROUNDOFF, is_quantized
from bitproof.audit.checks.sums import Sum
from bitproof.audit.record import Kind
from bitproof.judge.claims import require
from bitproof.oracle import Array

_DRIFT = 0.01  # replicas may differ by this share of their last update, which covers a last bit


class StepJudge:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._gradients = GradientJudge(ledger)
        self._norms = NormJudge(ledger)
        self._replicas = Replicas()
        self._ties = Ties()
        self._step = 0  # the last that was judged
        self._earlier: dict[str, list[Array]] = {}  # the first and the last weight that was seen
        self._updated: dict[str, list[Array | None]] = {}  # on each rank, after its last step
        self._averaged: set[str] = set()  # weights that ranks were seen to set to their mean
        # Faults of replicas that train apart. They stand unless the ranks turn out to average.
        self._unless_averaged: dict[tuple[Kind, str], Fault] = {}

    def judge(self, block: Block) -> float | None:
        """`block` is of all ranks. Returns the unclipped factor on the sum of their passes."""
        follows, self._step = self.ledger.step == self._step + 1, self.ledger.step
        if not follows:
            self._earlier.clear()
            self._updated.clear()
        crossing = block.crosses_ranks
        weights = self._weights(block)
        trained = {copy.layout.model for _, copies in weights for copy in copies if copy.optimizer}
        compared = []
        for name, copies in weights:
            weight = merged(copy.weight.grid for copy in copies)
            master = merged(copy.master for copy in copies)
            assert weight is not None
            stepped = weight if master is None else master
            earlier = [old for old in self._earlier.get(name, []) if old.shape == weight.shape]
            self._check_reads(name, copies, stepped, earlier)
            self._notice_averaging(name, copies)
            # After a gap in the watched steps, no last update says how far replicas may differ.
            has_limit = self._step == 1 or bool(earlier) or follows
            has_limit &= not any(copy.is_hidden for copy in copies)
            if ranks_in(copies) > 1 and name not in self._averaged and has_limit:
                self._check_replicas(name, copies, weight, earlier)
            self._check_trained(name, copies, earlier[-1:], trained, block)
            self._earlier[name] = [*earlier[:1], steady(stepped)]
            compared += self._to_compare(name, counted_once(copies) if crossing else copies)
        replicas = max(len(block.losses), 1) if crossing else block.ranks
        self._norms.judge([copies for _, copies in weights])
        return self._gradients.judge(compared, replicas, block.ranks)

    def conclude(self) -> None:
        """No more steps follow for now."""
        for (kind, name), fault in self._unless_averaged.items():
            if name not in self._averaged:
                self.ledger.fail(kind, name, fault)
        self._unless_averaged.clear()

    def _weights(self, block: Block) -> list[tuple[str, list[Copy]]]:
        by_name = self._ties.joined(block.weights)
        for name in self._ties.loose:
            self.ledger.warn("untied", name)
        inferred = []
        weights = []
        for name, found in self._replicas.of(by_name).items():
            is_split = len(found.groups) > 1
            for copies in found.groups:
                own = f"{name}@{copies[0].rank}" if is_split else name
                weights.append((own, _in_one_turn(copies)))
                if any(
                    c.optimizer and (c.terms or c.unseen or (c.gradient and c.gradient.any()))
                    for c in copies
                ):
                    layouts = (copy.layout for copy in copies)
                    self.ledger.concerns("gradient", layouts, case_id("gradient", own))
                if found.doubt:
                    self.ledger.doubt("gradient", own, found.doubt)
                elif is_split and not copies[0].layout.exclusive:
                    inferred = ["parts of split layers inferred from what ranks exchange"]
        sources = layout.describe(copy.layout for copies in by_name.values() for copy in copies)
        tally = self.ledger.tally
        tally.layout = list(dict.fromkeys([*tally.layout, *sources, *inferred]))
        return weights

    def _to_compare(self, name: str, copies: list[Copy]) -> list[tuple[str, list[Copy]]]:
        """The weight, if its replicas got one gradient. If each got its own, each replica."""
        if unseen := next((copy.unseen for copy in copies if copy.unseen), None):
            self.ledger.skip("gradient", name, unseen)
            return []
        if (gradient := whole_gradient(copies)) is None:
            return []
        holders = [(c, c.gradient) for c in copies if c.gradient and not c.partial]
        for copy, own in holders:
            first, theirs = next(pair for pair in holders if pair[0].shard == copy.shard)
            pairs = [(own.grid, gradient.grid)]
            if own.sketch is not None and theirs.sketch is not None:
                pairs.append((own.sketch, theirs.sketch))
            agree = all(distance(a, b) <= norm(b) * AGREEMENT for a, b in pairs)
            if agree and not _is_multiple(own.grid, gradient.grid):
                continue
            first = holders[0][0] if first is copy else first
            problem = f"its gradient differs from that of its replica on rank {first.rank}"
            if copy.count > 1:
                problem += f", on some of the {copy.count} ranks from this one on"
            if not agree and all(Sum(g, [c]).error_of_total <= 1 for c, g in holders):
                problem += ": it is this rank's own, and was not reduced over the replicas"
                fault = Fault(problem, rank=copy.rank, step=self.ledger.step)
                self._unless_averaged.setdefault(("gradient", name), fault)
                return [(name, [c]) for c, _ in holders] if name in self._averaged else []
            if Sum(own, copies).error_of_total <= 1:
                problem += ": it has another factor, as when each rank clips by a norm of its own"
            self.ledger.fail("gradient", name, Fault(problem, rank=copy.rank))
            return []
        return [(name, copies)]

    def _notice_averaging(self, name: str, copies: list[Copy]) -> None:
        """Under local SGD, each rank takes its own steps, and later starts from the mean of all."""
        updated, self._updated[name] = self._updated.get(name, []), [c.updated for c in copies]
        known = [values for values in updated if values is not None]
        if len(known) < max(len(updated), 2):
            return
        mean = np.mean(known, axis=0)
        spread = min(distance(values, mean) for values in known)
        if spread and all(distance(copy.weight.grid, mean) < spread / 4 for copy in copies):
            self._averaged.add(name)
            self.ledger.warn("local-sgd", name)

    def _check_reads(
        self, name: str, copies: list[Copy], weight: Array, earlier: list[Array]
    ) -> None:
        """A gathered weight, or a model's copy of a master weight, is a rounding of it."""
        readers = [(copy, copy.read) for copy in copies if copy.read is not None]
        if not (readers and np.isfinite(readers[0][1] - weight).any()):
            return
        with self.ledger.case("weights", name) as check:
            for copy, read in readers:
                rank = None if self.ledger.rank is None else copy.rank
                element = copy.read_element
                problem = "the forward pass read other values than the optimizer holds"
                if not _rounds(read, weight, element):
                    if any(_rounds(read, old, element) for old in earlier):
                        problem = "the forward pass read the weight as it was before the update"
                    require(check, "the weight that is read", False, Fault(problem, rank=rank))
                first, theirs = readers[0]
                apart = distance(copy.weight.grid, first.weight.grid) > 0
                problem = f"the forward pass read other values than on rank {first.rank}"
                if is_quantized(element):
                    problem += ", as when the ranks do not share their amax"
                same = apart or distance(read, theirs) == 0
                require(check, "the weight that is read", same, Fault(problem, rank=rank))

    def _check_replicas(
        self, name: str, copies: list[Copy], weight: Array, earlier: list[Array]
    ) -> None:
        limit = _DRIFT * distance(weight, earlier[-1]) if earlier else 0
        with self.ledger.case("parameters", name) as check:
            for copy in copies:
                # `limit` is of the steady half of the sample.
                gap = distance(copy.weight.grid, weight) / (2 if earlier else 1)
                if gap > limit:
                    cause = "have drifted apart" if earlier else "get one gradient, but start apart"
                    share = distance(copy.weight.grid, weight) / (norm(weight) or 1)
                    problem = f"its replicas {cause}, by {share:.3g} of its norm"
                    fault = Fault(problem, rank=copy.rank, step=self._step)
                    if ("gradient", name) not in self._unless_averaged:
                        raise fault
                    self._unless_averaged.setdefault(("parameters", name), fault)
                    return
                check.measure("difference between replicas", gap, limit)
            check.covers.add("values")

    def _check_trained(
        self,
        name: str,
        copies: list[Copy],
        last: list[Array],
        trained: set[str],
        block: Block,
    ) -> None:
        """A weight that gets gradients, and is in no optimizer, is updated in some other way."""
        weight = copies[0].layout
        learns = any(term.values.any() for copy in copies for term in copy.terms)
        if not learns or any(copy.optimizer for copy in copies):
            return
        moves = bool(last) and distance(copies[0].weight.grid, last[0]) > 0
        is_apart = not (weight.model in trained or block.idle)
        if moves or block.has_untraced_gradients or not (last or is_apart):
            self.ledger.tally.trained[weight.name] = weight.size
            self.ledger.concerns("gradient", [weight], case_id("gradient", name))
            self.ledger.skip("gradient", name, "no optimizer of torch's is seen to update it")
        elif last and is_apart:
            self.ledger.warn("untrained-module", weight.model or weight.name)
        elif last:
            problem = (
                "it gets gradients, but belongs to no optimizer and never changes. Was the "
                "optimizer built before the model was converted or sharded? If it is meant to "
                "stay, set requires_grad=False"
            )
            self.ledger.fail("parameters", name, Fault(problem, step=self._step - 1))


def _in_one_turn(copies: list[Copy]) -> list[Copy]:
    """If a rank's first pass missed a weight, its sample may have moved on. Keep what is steady."""
    if len({copy.turn for copy in copies}) == 1:
        return copies
    return [
        replace(c, weight=c.weight.steady(), gradient=c.gradient and c.gradient.steady(), read=None)
        for c in copies
    ]


def _is_multiple(a: Array, b: Array) -> bool:
    """Whether a is b times a factor other than 1, which no rounding makes of many elements."""
    both = np.isfinite(a) & np.isfinite(b) & (b != 0)
    ratios = a[both].astype(np.float64) / b[both] - 1
    return len(ratios) >= 16 and abs(ratios.mean()) > max(8 * ratios.std(), 1e-5)


def _rounds(read: Array, weight: Array, element: str) -> bool:
    """Whether each element is within one step of the format, as under stochastic rounding."""
    unit = max(ROUNDOFF[element], ROUNDOFF["fp32"])
    # The scale that a small element shares is not known. It may be that of a larger one than any
    # in the sample, which matters most with 4 bits.
    shares = {"e2m1": 1, "e4m3": 2.0**-8, "e5m2": 2.0**-8}
    floor = np.nanmax(np.abs(weight), initial=0) * shares.get(element, 0)
    floor += 2.0**-24 if element == "fp16" else 0
    limit = 2 * unit * np.abs(weight) * (1 + unit) + floor
    return not (np.abs(read - weight) > limit).any()
