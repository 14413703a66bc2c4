"""Counts the bytes that a gather moves, to prove that it was low precision."""

import math

import torch
from torch.utils._pytree import tree_map

from bitproof.judge.check import Mismatch
from bitproof.parallel.traffic import Traffic

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HEADER = 64  # bytes that each rank may add for shapes and per-tensor scales. This is a choice


class Float8AsBytes(Traffic):
    """gloo has no float8, so it is handed the same bytes as uint8."""

    def run(self, func, args, kwargs):
        found = [a.dtype for a in args if torch.is_tensor(a) and a.is_cpu and a.dtype in FLOAT8]
        if not (found and func.namespace == "_c10d_functional" and "gather" in func.__name__):
            return func(*args, **kwargs)
        result = func(*tree_map(lambda a: a.view(torch.uint8) if torch.is_tensor(a) else a, args))
        return torch.ops._c10d_functional.wait_tensor(result).view(found[0])


def copies(spec):
    """Square tiles serve both GEMMs of an operand. Others need a columnwise copy too."""
    square = spec.tile[0] == spec.tile[1] and not getattr(spec, "hadamard", False)
    return 1 if square else 2


def check_bytes(check, transfers, spec, shape, world, count, besides=0):
    """The gathers moved at least the codes, and at most `count` copies of codes and scales.

    `besides` is the size of whatever else has to be gathered in high precision.
    """
    moved = [transfer for transfer in transfers if not transfer.reduces]
    check.notes["collectives"] = "; ".join(map(str, transfers))
    rows = -(-shape[0] // world)  # every rank sends as much as the one with the longest shard
    columns = shape[1]
    codes = world * rows * spec.format.packed_bytes(columns)
    scale = spec.scales[0]
    down, across = (size or math.inf for size in scale.tile)
    # A shard may touch one more tile than it fills.
    tiles = max((m // down + 2) * (k // across + 1) for m, k in ((rows, columns), (columns, rows)))
    scales = world * (tiles * (1 if scale.format else 4) + HEADER)
    total = sum(transfer.bytes for transfer in moved)
    wide = sum(transfer.bytes for transfer in moved if transfer.dtype.itemsize > 1)
    why = f"The gather was not low precision: {check.notes['collectives']}"
    check.at_most("bytes gathered", total, count * (codes + scales) + besides, why)
    check.at_most("bytes gathered in wide dtypes", wide, count * scales + besides, why)
    if world == 1:
        check.notes["gather"] = "one rank need send nothing, so this shows no low-precision traffic"
    elif total < math.prod(shape) * spec.format.bits // 8:
        raise Mismatch(f"only {total} bytes were gathered, fewer than the codes of {list(shape)}")
