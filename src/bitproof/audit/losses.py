"""Learns how a loss was scaled, from the gradients that flow through the scalars above it."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from bitproof.audit import graph
from bitproof.audit.sampling import sample_local
from bitproof.judge.copies import Loss

_MEAN = 1  # of torch's reductions


def watch_loss(roots: Sequence[Any], hooks: ExitStack, guard: Callable[[], Any]) -> Loss:
    """The result is complete once the backward pass has run. Nothing that was saved is read."""
    loss = Loss(factor=0)
    scalars = [(r.grad_fn, r.output_nr) for r in roots if isinstance(r, Tensor) and r.numel() == 1]
    if len(scalars) != len(roots):
        return Loss(known=False)

    def note(slot: int, reduces: bool, grads: tuple[Tensor | None, ...]) -> None:
        with guard():
            values = sample_local(grads[slot])
            if values is not None and math.isfinite(size := abs(float(values[0]))):
                loss.scale = max(loss.scale, size)
                loss.factor = max(loss.factor, size) if reduces else loss.factor

    seen = set()
    while scalars:
        node, slot = edge = scalars.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        below = [child for child in node.next_functions if child[0] is not None]
        wide = [graph.shape_of(child) for child in below if not graph.is_scalar(child)]
        reduces = bool(wide) or not below or _is_reduction(node)
        hooks.callback(node.register_prehook(partial(note, slot, reduces)).remove)
        if not reduces:
            scalars += below
        elif wide:
            loss.shape = max(loss.shape, *wide, key=math.prod)
            if not _averages(node):
                loss.terms = max(loss.terms, math.prod(loss.shape))
            loss.known &= _is_reduction(node)
    return loss


def _is_reduction(node: Any) -> bool:
    return node.name().startswith(("Mean", "Sum", "Dot")) or hasattr(node, "_saved_reduction")


def _averages(node: Any) -> bool:
    return node.name().startswith("Mean") or getattr(node, "_saved_reduction", None) == _MEAN
