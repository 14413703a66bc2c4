"""Reads which elements of a DTensor this rank holds."""

import math
import sys
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from bitproof.audit.capture import internals


class Placement(NamedTuple):
    """How this rank's local tensor stands to the whole one."""

    # For each dimension, the indices that it holds, in rising order. None for all of them.
    indices: tuple[tuple[int, ...] | range | None, ...]
    share: float  # the whole is the sum over all ranks of `share` times the local tensor
    partial: bool  # it means nothing until that sum is taken


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def leader_of(tensor: Any) -> int:
    return int(tensor.device_mesh.mesh.min())


def placement_of(tensor: Any) -> Placement | None:
    """None if this rank is outside the mesh, or if a placement is of an unknown kind."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    places = tuple(zip(mesh.shape, coordinate, tensor.placements, strict=True))
    return _placement(tuple(tensor.shape), places)


@lru_cache(1024)
def _placement(
    shape: tuple[int, ...], places: tuple[tuple[int, int, Any], ...]
) -> Placement | None:
    held: dict[int, torch.Tensor] = {}
    share, partial = 1.0, False
    for count, own, placement in places:
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg"):
                return None
            partial = True
            share /= count if placement.reduce_op == "avg" else 1
        elif placement.is_replicate():
            share /= count
        elif (dim := getattr(placement, "dim", None)) is not None:
            # torch splits the indices as it would the tensor, so strided shards need no rule.
            whole = torch.arange(shape[dim], device="cpu").view(*[1] * dim, -1)
            held[dim] = internals.split(placement, held.get(dim, whole), count)[own]
        else:
            return None
    indices = (_compact(held[d], size) if d in held else None for d, size in enumerate(shape))
    return Placement(tuple(indices), share, partial)


def _compact(indices: torch.Tensor, size: int) -> tuple[int, ...] | range | None:
    if math.prod(indices.shape) == size:
        return None
    some = indices.flatten().tolist()
    span = range(some[0], some[-1] + 1) if some else range(0)
    return span if len(span) == len(some) else tuple(some)
