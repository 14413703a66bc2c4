"""Judges one step of all ranks together: gradients, replicas, and the weights that were read."""

from collections.abc import Sequence

import numpy as np

from bitproof.judge.copies import Copy, RankStep, distance, merged, norm, replica_groups
from bitproof.judge.gradients import GradientJudge, Parameter, Setting
from bitproof.judge.ledger import Fault, Ledger, require
from bitproof.judge.rounding import ROUNDOFF, is_quantized
from bitproof.oracle import Array

_DRIFT = 0.01  # replicas may differ by this share of their last update, which covers a last bit


class StepJudge:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.gradients = GradientJudge(ledger)
        self._groups: dict[str, list[set[int]]] = {}
        self._by_hand = False
        self._paused = False
        self._apart: set[str] = set()  # parameters whose replicas have differed
        self._averaged: set[str] = set()  # those that were equal again afterwards
        self._earlier: dict[str, list[Array]] = {}  # the first and the last weight that was seen

    def forget(self) -> None:
        """The next step that is judged does not follow the last."""
        self._earlier.clear()
        self._paused = True

    def judge(self, steps: Sequence[RankStep]) -> None:
        parameters = [p for p in self._parameters(steps) if not self._trains_apart(*p, steps)]
        setting = Setting(
            world=len(steps),
            by_hand=self._by_hand,
            reworked=any(step.reworked for step in steps),
            all_to_all=any(step.all_to_all for step in steps),
        )
        trained = {copy.model for _, copies in parameters for copy in copies if copy.optimizer}
        for name, copies in parameters:
            weight = merged(copy.weight for copy in copies)
            master = merged(copy.master for copy in copies)
            assert weight is not None
            earlier = self._earlier.get(name, [])
            self._check_reads(name, copies, weight if master is None else master, earlier, setting)
            if len(copies) > 1 and not (setting.all_to_all or self._paused):
                self._check_replicas(name, copies, weight, earlier)
            if earlier:
                self._check_trained(name, copies, earlier[-1], trained, steps)
            self._earlier[name] = [*earlier[:1], weight if master is None else master]
        self.gradients.judge(parameters, setting)
        self._paused = False

    def _parameters(self, steps: Sequence[RankStep]) -> list[Parameter]:
        """Ranks that were replicas when they were first seen stay so, however they drift."""
        if any(name not in self._groups for step in steps for name in step.parameters):
            groups, by_hand = replica_groups(steps)
            self._groups = groups | self._groups
            self._by_hand |= by_hand
        parameters = []
        for name, groups_of_one in self._groups.items():
            held = {c.rank: c for step in steps if (c := step.parameters.get(name))}
            split = len(groups_of_one) > 1
            if split:
                text = "these differ between ranks, and are taken for separate parameters"
                self.ledger.warn(text, name)
            for group in groups_of_one:
                if copies := [held[rank] for rank in sorted(group) if rank in held]:
                    parameters.append((f"{name}@{min(group)}" if split else name, copies))
        return parameters

    def _trains_apart(self, name: str, copies: list[Copy], steps: Sequence[RankStep]) -> bool:
        """Under local SGD, each rank takes its own steps, and the weights are averaged later."""
        weight = merged(copy.weight for copy in copies)
        gradient = merged(copy.gradient for copy in copies)
        assert weight is not None
        gradients = (copy.gradient for copy in copies if copy.gradient is not None)
        unreduced = gradient is not None and any(distance(own, gradient) for own in gradients)
        if any(distance(copy.weight, weight) for copy in copies):
            self._apart.add(name)
        elif name in self._apart:
            self._averaged.add(name)
        if unreduced and any(step.averages for step in steps):
            self._averaged.add(name)
        if name in self._averaged:
            self.ledger.acquit("gradient", name)
            self.ledger.acquit("parameters", name)
            self.ledger.warn("ranks train these apart, and average them: that was not judged", name)
        return name in self._averaged

    def _check_reads(
        self, name: str, copies: list[Copy], weight: Array, earlier: list[Array], setting: Setting
    ) -> None:
        """A gathered weight, or a model's copy of a master weight, is a rounding of it."""
        readers = [(copy, copy.read) for copy in copies if copy.read is not None]
        with self.ledger.case("weights", name) as check:
            for copy, read in readers:
                rank = copy.rank if setting.world > 1 else None
                element = copy.read_element
                problem = "the forward pass read other values than the optimizer holds"
                if not _rounds(read, weight, element):
                    if any(_rounds(read, old, element) for old in earlier):
                        problem = "the forward pass read the weight as it was before the update"
                    require(check, "the weight that is read", False, Fault(problem, rank=rank))
                first, theirs = readers[0]
                same = distance(read, theirs) == 0 or distance(copy.weight, first.weight) > 0
                problem = f"the forward pass read other values than on rank {first.rank}"
                if is_quantized(element):
                    problem += ", as when the ranks do not share their amax"
                require(check, "the weight that is read", same, Fault(problem, rank=rank))

    def _check_replicas(
        self, name: str, copies: list[Copy], weight: Array, earlier: list[Array]
    ) -> None:
        limit = _DRIFT * distance(weight, earlier[-1]) if earlier else 0
        with self.ledger.case("parameters", name) as check:
            for copy in copies:
                gap = distance(copy.weight, weight)
                check.measure("difference between replicas", gap, limit)
                if gap > limit:
                    cause = "have drifted apart" if earlier else "get one gradient, but start apart"
                    size = f"by {gap / (norm(weight) or 1):.3g} of its norm"
                    raise Fault(f"its replicas {cause}, {size}", rank=copy.rank)
            check.covers.add("values")

    def _check_trained(
        self,
        name: str,
        copies: list[Copy],
        last: Array,
        trained: set[str],
        steps: Sequence[RankStep],
    ) -> None:
        """A parameter that gets gradients, and is in no optimizer, is updated in some other way."""
        first = copies[0]
        learns = any(term.values.any() for copy in copies for term in copy.terms)
        held = any(copy.optimizer for copy in copies) or distance(first.weight, last) > 0
        if not learns:
            return
        if not held and any(step.strays for step in steps):
            self.ledger.cannot_see("parameters that no optimizer is seen to update", name)
        elif not (held or first.model in trained or any(step.idle for step in steps)):
            self.ledger.warn("a module gets gradients, and is in no optimizer", first.model)
        else:
            problem = (
                "it gets gradients, but belongs to no optimizer and never changes. Was the "
                "optimizer built before the model was converted or sharded? If it is meant to "
                "stay, set requires_grad=False"
            )
            with self.ledger.case("parameters", name) as check:
                require(check, "it is trained", held, Fault(problem, steps_ago=1))


def _rounds(read: Array, weight: Array, element: str) -> bool:
    """Whether each element is within one step of the format, as under stochastic rounding."""
    unit = max(ROUNDOFF[element], ROUNDOFF["fp32"])
    # The scale that a small element shares is not known. It may be that of a larger one than any
    # in the sample, which matters most with 4 bits.
    shares = {"e2m1": 1, "e4m3": 2.0**-8, "e5m2": 2.0**-8}
    floor = np.nanmax(np.abs(weight), initial=0) * shares.get(element, 0)
    floor += 2.0**-24 if element == "fp16" else 0
    limit = 2 * unit * np.maximum(np.abs(read), np.abs(weight)) + floor
    return not (np.abs(read - weight) > limit).any()
