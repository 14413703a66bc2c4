"""Shows how a loss was scaled, through the gradients of the scalars above its reduction."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from bitproof.audit.capture import graph, host, internals, sampling
from bitproof.audit.capture.internals import Node
from bitproof.audit.events import Event, LossGradient, PassBegan

_MEAN = 1  # of torch's reductions
_SCALED = "bitproof.scaled"  # marks a node
_SEED = "bitproof.seed"


def mark_scaled(loss: object) -> None:
    """torch's GradScaler has returned this."""
    for tensor in loss if isinstance(loss, list | tuple) else [loss]:
        if node := getattr(tensor, "grad_fn", None):
            node.metadata[_SCALED] = True


def watch(
    began: PassBegan,
    roots: Sequence[Any],
    seeds: Sequence[Tensor | None],
    emit: Callable[[Event], None],
    hook: graph.Hook,
    hooks: ExitStack,
) -> PassBegan:
    """`began`, with what the graph shows of the loss. Nothing that autograd saved is read."""
    if len(roots) == len(seeds) == 1 and (root := getattr(roots[0], "grad_fn", None)):
        seed = sampling.sample_local(seeds[0])
        earlier, root.metadata[_SEED] = root.metadata.get(_SEED), seed
        began = replace(began, seeds=(earlier.values, seed.values) if earlier and seed else None)
    if not all(isinstance(root, Tensor) and math.prod(graph.shape_of(root)) == 1 for root in roots):
        return replace(began, known=False)
    began = replace(began, from_loss=True)
    is_freed = roots[0].shape != graph.shape_of(roots[0])
    if not is_freed and (value := sampling.local(roots[0])) is not None:
        began = replace(began, value=host.download(value))

    def note(slot: int, reduces: bool, grads: tuple[Tensor | None, ...]) -> None:
        if (gradient := sampling.local(grads[slot])) is not None:
            emit(LossGradient(began.number, host.download(gradient), reduces))

    scalars = [(root.grad_fn, root.output_nr) for root in roots]
    seen = set()
    while scalars:
        node, slot = edge = scalars.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        below = graph.children(node)
        wide = [internals.input_shape(*child) for child in below if not graph.is_scalar(child)]
        reduces = bool(wide) or not below or _is_reduction(node)
        hooks.callback(node.register_prehook(hook(partial(note, slot, reduces))).remove)
        began = replace(began, scaler=began.scaler or _SCALED in node.metadata)
        if not reduces:
            scalars += below
        elif wide:
            shape = max(began.shape, *wide, key=math.prod)
            terms = began.terms if _averages(node) else max(began.terms, math.prod(shape))
            known = began.known and _is_reduction(node)
            began = replace(began, shape=shape, terms=terms, known=known)
    return began


def _is_reduction(node: Node) -> bool:
    is_loss = internals.reduction_of(node) is not None
    return is_loss or node.name().startswith(("Mean", "Sum", "Dot"))


def _averages(node: Node) -> bool:
    return node.name().startswith("Mean") or internals.reduction_of(node) == _MEAN
