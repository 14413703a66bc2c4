"""Reads autograd's graph, and listens on its edges, without adding to it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

Node = Any
Edge = tuple[Node, int]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def next_node() -> int:
    """The sequence number that this thread's next node will get."""
    return torch._C._autograd._get_sequence_nr()


def is_leaf(node: Node) -> bool:
    return hasattr(node, "variable")


def walk(roots: Iterable[Node], follow: Callable[[Node], bool] = bool) -> Iterator[Node]:
    seen = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node is not None and node not in seen and follow(node):
            seen.add(node)
            yield node
            stack += (child for child, _ in node.next_functions)


def nodes_since(y: Tensor, start: int) -> list[Node]:
    """The nodes that lead to y, from this sequence number on."""
    return list(walk([y.grad_fn], lambda node: not is_leaf(node) and node._sequence_nr() >= start))


def shape_of(edge: Edge) -> tuple[int, ...]:
    """The shape of the tensor whose gradient takes this edge."""
    node, slot = edge
    return tuple(node._input_metadata[slot].shape)


def is_scalar(edge: Edge) -> bool:
    return math.prod(shape_of(edge)) == 1


def hook_gradients(
    nodes: list[Node],
    y: Tensor,
    inputs: Mapping[str, Tensor | None],
    deliver: Callable[[str, Tensor | None], None],
) -> None:
    """Deliver y's gradient as "dy", and then what these nodes alone give to each of `inputs`."""
    # If a view is changed in place, its own node never runs, and that of its base does.
    base = y._base if y._is_view() else None
    if base is not None and base.numel() == y.numel() and base.grad_fn in nodes:
        y = base if base.is_contiguous() and y.is_contiguous() else y
    last: Node = y.grad_fn
    if last not in nodes:
        return
    # Autocast shares one cast of a leaf among all its uses, so an edge ends before that cast.
    roles = {
        node: [
            (i, role) for i, edge in enumerate(node.next_functions) for role in _fed(edge, inputs)
        ]
        for node in nodes
        if node is last or not _fed((node, 0), inputs)
    }
    expected = Counter(role for edges in roles.values() for _, role in edges)
    parts: dict[str, list[Tensor | None]] = {}
    slot = y.output_nr

    def begin(grads: tuple[Tensor | None, ...]) -> None:
        parts.clear()
        if grads[slot] is not None:
            deliver("dy", grads[slot])

    def collect(edges: list[tuple[int, str]], grads: tuple[Tensor | None, ...], _: object) -> None:
        for i, role in edges:
            parts.setdefault(role, []).append(grads[i])
            if len(parts[role]) == expected[role]:
                given = [grad for grad in parts.pop(role) if grad is not None]
                deliver(role, sum(given[1:], given[0]) if given else None)

    last.register_prehook(begin)
    for node, edges in roles.items():
        if edges:
            node.register_hook(partial(collect, edges))


def _fed(edge: Edge, inputs: Mapping[str, Tensor | None]) -> list[str]:
    """The input that this edge leads to, directly or through casts."""
    node, slot = edge
    while node is not None:
        for role, tensor in inputs.items():
            if tensor is None or not tensor.requires_grad:
                continue
            if is_leaf(node) and node.variable is tensor:
                return [role]
            if node is tensor.grad_fn and slot == tensor.output_nr:
                return [role]
        if node.name() != "ToCopyBackward0":
            break
        node, slot = node.next_functions[0]
    return []
