"""Compares one step of a grouped layer with the oracle, expert by expert."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from bitproof.judge.arrays import to_numpy
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.gemm import Judged
from bitproof.oracle import Array
from bitproof.oracle.grouped import spans_of

# Judges one expert, given its number, its x and dy, and its results.
CheckExpert = Callable[[int, Array, Array, Mapping[str, Array]], Mapping[str, Judged]]


def grouped_step(
    layer: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    w: Tensor,
    ends: Tensor,
    dy: Tensor,
) -> dict[str, Array]:
    return results_of(layer(x.requires_grad_(), w.requires_grad_(), ends), x, w, dy)


def results_of(y: Tensor, x: Tensor, w: Tensor, dy: Tensor) -> dict[str, Array]:
    """Runs the backward pass, if x or w needs a gradient. It leaves no gradient on either."""
    if (y.shape, y.dtype) != (dy.shape, dy.dtype):
        raise Mismatch(f"y is {y.dtype} {list(y.shape)}, expected {dy.dtype} {list(dy.shape)}")
    results = {"y": to_numpy(y)}
    needed = {name: t for name, t in {"dgrad": x, "wgrad": w}.items() if t.requires_grad}
    if needed:
        y.backward(dy)
    for name, tensor in needed.items():
        if tensor.grad is None:
            raise Mismatch(f"the backward pass left no {name}")
        results[name], tensor.grad = to_numpy(tensor.grad), None
    return results


def check_grouped_step(
    check: Check,
    x: Array,
    ends: Sequence[int],
    dy: Array,
    got: Mapping[str, Array],
    check_expert: CheckExpert,
) -> list[Judged]:
    """The results for padding may be anything. Returns the sharpest comparison of each GEMM."""
    judged: dict[str, Judged] = {}
    for expert, span in enumerate(spans_of(ends)):
        own = {name: value[expert if name == "wgrad" else span] for name, value in got.items()}
        tokens = span.stop - span.start
        try:
            found = check_expert(expert, x[span], dy[span], own)
            if not tokens and "wgrad" in own:
                check.at_most("elements of wgrad that are not zero", np.sum(own["wgrad"] != 0), 0)
        except Mismatch as mismatch:
            mismatch.args = (f"expert {expert}, with {tokens} of {len(x)} rows: {mismatch}",)
            raise
        judged |= {name: now for name, now in found.items() if not now.blind or name not in judged}
    return list(judged.values())
