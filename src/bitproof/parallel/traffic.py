"""Records the bytes that each collective moves, in torch's dispatcher, whichever library calls."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
_MOVES = ("gather", "reduce", "alltoall", "all_to_all", "broadcast", "scatter", "send")


@dataclass(frozen=True)
class Transfer:
    name: str
    dtype: torch.dtype
    bytes: int  # of the larger side: the result of a gather, the input of a reduce-scatter

    @property
    def reduces(self) -> bool:
        return "reduce" in self.name

    def __str__(self) -> str:
        return f"{self.name} {self.bytes} B {str(self.dtype).removeprefix('torch.')}"


class Traffic(TorchDispatchMode):
    """Inside `with Traffic() as traffic:`, each collective is appended to `traffic.transfers`.

    One that moves several dtypes gives a transfer for each.
    """

    def __init__(self) -> None:
        super().__init__()
        self.transfers: list[Transfer] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # the subclass goes first, and its plain tensors come back here
        result = self.run(func, args, kwargs or {})
        name = func.__name__.partition(".")[0].strip("_")
        if func.namespace in _NAMESPACES and any(word in name for word in _MOVES):
            sides = [
                [leaf for leaf in tree_leaves(side) if isinstance(leaf, Tensor)]
                for side in (*args, result)
            ]
            larger = max(sides, key=lambda side: sum(tensor.nbytes for tensor in side))
            sizes: Counter[torch.dtype] = Counter()
            for tensor in larger:  # a coalesced collective may hold codes and float32 scales
                sizes[tensor.dtype] += tensor.nbytes
            self.transfers += [Transfer(name, dtype, n) for dtype, n in sizes.items() if n]
        return result

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)
