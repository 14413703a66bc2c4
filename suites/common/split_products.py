"""y, dgrad and wgrad of a linear layer that may be split over ranks, each with its limit."""

from typing import NamedTuple

import numpy as np

from bitproof import oracle
from bitproof.oracle import bounds
from bitproof.oracle.bounds import Estimate

# The axis of each result along which ranks hold different parts. None where they add them up.
_AXES = {
    "column": {"y": 1, "dgrad": None, "wgrad": 0},
    "row": {"y": None, "dgrad": 1, "wgrad": 1},
}


class Split(NamedTuple):
    style: str
    ranks: int
    shared: bool  # the ranks quantize their parts with the scales of the whole
    casts_early: bool  # dy may be quantized before the bias gets it, as in torchao's styles


def products(x, w, b, dy, recipe, bits, split):
    """Also the gradient of the bias `b`, as "bgrad"."""
    by_rank = _cut_after(x, w, dy, recipe, split) if split.shared else _cut(x, w, dy, recipe, split)
    found = {}
    for name, axis in _AXES[split.style].items():
        parts = [_product(*own[name], bits, dy.dtype) for own in by_rank]
        found[name] = _joined(parts, axis, b if name == "y" else 0, dy.dtype)
    bgrad = bounds.column_sum(dy)
    if split.casts_early:
        decoded = _operands(x, w, dy, recipe)["dgrad"][0].astype(dy.dtype)
        other = bounds.column_sum(decoded)
        bgrad = Estimate(bgrad.value, other.slack + abs(other.value - bgrad.value))
    y = found["y"].plus(b)
    return found | {"y": y.rounded(dy.dtype), "bgrad": bgrad.rounded(dy.dtype)}


def _operands(x, w, dy, recipe):
    if recipe:
        operands = oracle.Linear(recipe).operands(x, w, dy)
        return {name: [q.exact() for q in pair] for name, pair in operands.items()}
    x, w, dy = (a.astype(np.float64) for a in (x, w, dy))
    return {"y": (x, w), "dgrad": (dy, w.T), "wgrad": (dy.T, x.T)}


def _cut(x, w, dy, recipe, split):
    """Each rank's operands, if it quantizes its own parts."""
    axes = (None, 0, 1) if split.style == "column" else (1, 1, None)
    return [_operands(*own, recipe) for own in _parts((x, w, dy), axes, split.ranks)]


def _cut_after(x, w, dy, recipe, split):
    """Each rank's parts of the whole layer's operands."""
    axes = {None: (1, 1), 0: (0, None), 1: (None, 0)}
    parts = {
        name: _parts(pair, axes[_AXES[split.style][name]], split.ranks)
        for name, pair in _operands(x, w, dy, recipe).items()
    }
    return [{name: own[rank] for name, own in parts.items()} for rank in range(split.ranks)]


def _parts(arrays, axes, ranks):
    cuts = (
        [array] * ranks if axis is None else np.array_split(array, ranks, axis)
        for array, axis in zip(arrays, axes, strict=True)
    )
    return list(zip(*cuts, strict=True))


def _product(a, b, bits, dtype):
    slack = bounds.summation_error(a.shape[1], bits) * (abs(a) @ abs(b).T)
    return Estimate(a @ b.T, slack).rounded(dtype)


def _joined(parts, axis, bias, dtype):
    """Ranks that add their parts up may each have added a share of the bias before."""
    values, slacks = [p.value for p in parts], [p.slack for p in parts]
    if axis is not None or len(parts) == 1:
        return Estimate(np.concatenate(values, axis or 0), np.concatenate(slacks, axis or 0))
    size = sum(abs(part.value) + part.slack for part in parts) + np.abs(np.float64(bias))
    rounding = Estimate(size, 0 * size).rounded(dtype).slack  # of each addition, in any order
    return Estimate(sum(values), sum(slacks) + 2 * len(parts) * rounding)
