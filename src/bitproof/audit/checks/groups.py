"""Finds the ranks that hold a weight as one: as shards of it, or as its replicas.

An adapter may have declared them. Beyond that, ranks are replicas if they get equal gradients, or
if they start with equal values and lie outside any split layer, in the same stage of a pipeline.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitproof.audit.checks.copies import Copy, merged, steady
from bitproof.oracle import Array


@dataclass(frozen=True)
class Groups:
    groups: list[list[Copy]]
    doubt: str | None = None  # if there are several: why they may be replicas all the same


class Replicas:
    """Ranks that have been seen to be replicas stay so, however they drift."""

    def __init__(self) -> None:
        self._leaders: dict[str, dict[int, int]] = defaultdict(dict)  # for each rank

    def of(self, weights: Mapping[str, Sequence[Copy]]) -> dict[str, Groups]:
        for name, copies in weights.items():
            self._join(name, copies, constants=False)
        # A bias of zeros is equal on all ranks even if it is split, so it follows its module. A
        # norm's weight of ones follows its model, if all else in that differs between the ranks.
        telling = {
            copies[0].layout: len(self._groups(name, copies)) > 1
            for name, copies in weights.items()
            if _is_telling(_values(copies))
        }
        split = {weight.module for weight, differs in telling.items() if differs}
        apart = {weight.model for weight in telling}
        apart -= {weight.model for weight, differs in telling.items() if not differs}
        # Where adapters declare each matrix of a model as one weight on all ranks, no layer is
        # split by hand. A vector that they leave out is then a replica, as it is in a checkpoint.
        matrices = {w: differs for w, differs in telling.items() if len(w.shape) > 1}
        declared = {weight.model for weight in matrices}
        declared -= {w.model for w, differs in matrices.items() if differs or not w.stacks}
        found = {}
        for name, copies in weights.items():
            weight = copies[0].layout
            in_split_module = weight.module in split
            if not (in_split_module or weight.model in apart):
                is_whole = weight.model in declared and len(weight.shape) < 2
                self._join(name, copies, constants=True, is_whole=is_whole)
            groups = self._groups(name, copies)
            found[name] = Groups(groups, _doubt(groups, in_split_module=in_split_module))
        return found

    def _groups(self, name: str, copies: Sequence[Copy]) -> list[list[Copy]]:
        groups = defaultdict(list)
        for copy in copies:
            groups[self._leaders[name].get(copy.rank, copy.rank), copy.layout.shape].append(copy)
        return list(groups.values())

    def _join(
        self, name: str, copies: Sequence[Copy], *, constants: bool, is_whole: bool = False
    ) -> None:
        leaders = self._leaders[name]
        for copy in copies:
            leaders.setdefault(
                copy.rank, copy.rank if copy.layout.leader is None else copy.layout.leader
            )
        if all(copy.layout.exclusive for copy in copies):
            return
        known: dict[bytes, int] = {}
        for group in self._groups(name, copies):
            values = _values(group)
            gradient = _gradient(group)
            keys = [b"g" + gradient.tobytes()] if _is_telling(gradient) else []  # type: ignore[union-attr]
            may_be_a_part = any(_may_be_a_part(copy, is_whole=is_whole) for copy in group)
            if (constants or _is_telling(values)) and not may_be_a_part:
                keys.append(f"w{group[0].stage}".encode() + values.tobytes())
            own = leaders[group[0].rank]
            leader = next((known[key] for key in keys if key in known), own)
            leaders.update({rank: leader for rank, old in leaders.items() if old == own})
            known |= dict.fromkeys(keys, leader)


def _may_be_a_part(copy: Copy, *, is_whole: bool) -> bool:
    """Of a split layer, or of one of several stages that look alike."""
    in_split_layer = copy.region == "experts" or (copy.region == "split" and not is_whole)
    return in_split_layer or copy.stage == "middle"


def _values(copies: Sequence[Copy]) -> Array:
    values = merged(c.weight.grid for c in copies if c.layout.shape == copies[0].layout.shape)
    assert values is not None
    return steady(values)


def _is_telling(values: Array | None) -> bool:
    return values is not None and np.unique(values[~np.isnan(values)]).size > 1


def _doubt(groups: list[list[Copy]], *, in_split_module: bool) -> str | None:
    copies = [copy for group in groups for copy in group]
    learning = [group for group in groups if any(c.gradient and c.gradient.any() for c in group)]
    if len(learning) < 2 or len({copy.layout.shape for copy in copies}) == len(groups):
        return None
    stages = [group[0].stage for group in learning]
    if all(copy.layout.exclusive for copy in copies) or len(set(stages)) == len(stages):
        return None
    regions = {c.region or ("split" if c.stage == "middle" else None) for c in copies if c.terms}
    if None in regions:
        return (
            "it differs between ranks, its gradient is not reduced over them, and it is in no "
            "split layer. Are the ranks replicas that were seeded differently?"
        )
    values = [_values(group) for group in groups]
    equal = all(np.array_equal(values[0], other, equal_nan=True) for other in values)
    if equal and "split" in regions and not (in_split_module and not _is_telling(values[0])):
        return (
            "it is equal on all ranks, and its gradient is not. Either it is a replica whose "
            "gradient is not reduced, or its ranks hold parts of a split layer that start alike"
        )
    return None


class Ties:
    """Finds weights that two stages of a pipeline hold under different names, as one weight."""

    def __init__(self) -> None:
        self.loose: set[str] = set()  # they start equal, and get different gradients
        self._names: dict[str, str] = {}

    def joined(self, weights: Mapping[str, Sequence[Copy]]) -> dict[str, list[Copy]]:
        seen: dict[bytes, tuple[str, Sequence[Copy]]] = {}
        for name, copies in weights.items():
            if not (copies[0].stage and _is_telling(values := _values(copies))):
                continue
            other, theirs = seen.setdefault(values.tobytes(), (name, copies))
            if theirs[0].stage == copies[0].stage:
                continue
            ours, others = (_gradient(own) for own in (copies, theirs))
            if ours is not None and others is not None and np.array_equal(ours, others, True):
                self._names[name] = other
            elif copies[0].multiplied != theirs[0].multiplied and name not in self._names:
                self.loose.add(name)  # an embedding, and an output layer
        found: dict[str, list[Copy]] = defaultdict(list)
        for name, copies in weights.items():
            found[self._names.get(name, name)] += copies
        return found


def _gradient(copies: Sequence[Copy]) -> Array | None:
    return merged(copy.gradient.grid for copy in copies if copy.gradient)
