"""What each weight is: its name, its shard, its replicas and its master. And where a step ends.

A stack's adapter in `capture.stacks` declares these facts. What no adapter declares is inferred:
masters by `capture.masters`, and replicas by `checks.replicas`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# Where a weight lies in the autograd graph, if a collective separates it from the loss. Behind any
# collective, ranks may hold different parts of a layer. Between two all-to-alls, each rank gets
# other tokens, as experts do.
Region = Literal["split", "experts"]


@dataclass(frozen=True)
class Master:
    """The tensor that an optimizer steps in place of a weight."""

    name: str
    offset: int | None = None  # of the weight's first element in a flat master. None: same shape


@dataclass(frozen=True)
class Weight:
    name: str  # the same on every rank
    shape: tuple[int, ...]  # of the whole weight
    model: str = ""  # the outermost module that it belongs to. Empty if it is in no module
    stacks: tuple[str, ...] = ()  # the adapters that declared something about it
    ranks: tuple[int, ...] = ()  # that hold it together, as shards or as replicas
    gathered: bool = False  # the forward pass reads a gathered copy
    divisor: float | None = None  # of the summed gradient, if the script gave its stack one
    master: Master | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


def describe(weights: Iterable[Weight]) -> list[str]:
    """For the report: where the layout of these weights came from."""
    sources: dict[str, None] = {}
    for weight in weights:
        declared = f"declared by {' and '.join(weight.stacks)}"
        sources[declared if weight.stacks else "inferred from the run"] = None
        if weight.master:
            sources["master weights inferred from their values"] = None
    return list(sources)
