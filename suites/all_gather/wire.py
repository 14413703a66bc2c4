"""Counts the bytes that a gather moves, to prove that it was low precision."""

import math

import torch
from torch.utils._pytree import tree_map

from bitproof.harness.check import Mismatch
from bitproof.oracle.tensor import stored_tile
from bitproof.parallel.traffic import Traffic

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HEADER = 64  # bytes from each rank for shapes and per-tensor scales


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
    """At most `count` copies of the codes and their scales, and at least the codes of one.

    `besides` is the size of whatever else has to be gathered in high precision.
    """
    moved = [transfer for transfer in transfers if not transfer.reduces]
    check.notes["collectives"] = "; ".join(map(str, transfers))
    rows, columns = -(-shape[0] // world), shape[1]  # the longest shard sets every payload
    codes = world * rows * math.ceil(columns * spec.format.bits / 8)
    down, across = (size or math.inf for size in stored_tile(spec))
    # A shard may touch one more tile than it fills.
    tiles = max((m // down + 2) * (k // across + 1) for m, k in ((rows, columns), (columns, rows)))
    scales = world * (tiles * (1 if "_e" in spec.scale_names[0] else 4) + HEADER)
    total = sum(transfer.bytes for transfer in moved)
    wide = sum(transfer.bytes for transfer in moved if transfer.dtype.itemsize > 1)
    why = f"The gather was not low precision: {check.notes['collectives']}"
    check.at_most("bytes gathered", total, count * (codes + scales) + besides, why)
    check.at_most("bytes gathered in wide dtypes", wide, count * scales + besides, why)
    if total < math.prod(shape) * spec.format.bits // 8:
        raise Mismatch(f"only {total} bytes were gathered, fewer than the codes of {list(shape)}")
