"""What each weight is: its name, its shard, its replicas and its master. And how layers are split.

A stack's adapter in `capture.stacks` declares these facts. What no adapter declares is inferred:
masters by `capture.masters`, and replicas by `checks.groups`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# Where a weight lies in the autograd graph, if an odd number of collectives separates it from the
# loss. Between two reductions, ranks may hold different parts of a layer. Between two all-to-alls,
# each rank gets other tokens, as experts do.
Region = Literal["split", "experts"]
# Where a backward pass lies in a pipeline, as its sends and receives show.
Stage = Literal["first", "middle", "last"]
Master = Literal["declared", "inferred"]  # how the tensor that is stepped for a weight was found


@dataclass(frozen=True)
class Weight:
    name: str  # the same on every rank
    shape: tuple[int, ...]  # of the whole weight
    model: str = ""  # the outermost module that it belongs to. Empty if it is in no module
    stacks: tuple[str, ...] = ()  # the adapters that declared something about it
    leader: int | None = None  # the lowest of the ranks that hold it, as shards or as replicas
    exclusive: bool = False  # under another leader, this name is another weight
    gathered: bool = False  # the forward pass reads a gathered copy
    divisor: float | None = None  # of the summed gradient, if the script gave its stack one
    master: Master | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass(frozen=True)
class Peers:
    """The ranks that split one layer."""

    leader: int
    size: int
    index: int  # of this rank


def describe(weights: Iterable[Weight]) -> list[str]:
    """For the report: where the layout of these weights came from."""
    sources: dict[str, None] = {}
    for weight in weights:
        declared = f"declared by {' and '.join(weight.stacks)}"
        sources[declared if weight.stacks else "inferred from the run"] = None
        if weight.master == "inferred":
            sources["master weights inferred from their values"] = None
    return list(sources)
