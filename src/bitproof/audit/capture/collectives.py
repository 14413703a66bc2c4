"""Notes which nodes of the autograd graph move activations between ranks.

A collective counts only for a node whose own input or output has the size of what it moves. So a
shared amax, a logged loss and a reduced bucket of gradients count for nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from bitproof.audit.capture import graph, internals
from bitproof.audit.capture.internals import Node
from bitproof.audit.layout import Region

_KINDS = {
    "reduce": "c10d::allreduce_ c10d::reduce_scatter_ c10d::_reduce_scatter_base_ "
    "c10d::allgather_ c10d::_allgather_base_ _c10d_functional::all_reduce "
    "_c10d_functional::all_reduce_ _c10d_functional::reduce_scatter_tensor "
    "_c10d_functional::all_gather_into_tensor",
    "all-to-all": "c10d::alltoall_ c10d::alltoall_base_ _c10d_functional::all_to_all_single",
    "send": "c10d::send c10d::recv_",
}
OPERATORS = {name: kind for kind, names in _KINDS.items() for name in names.split()}
Size = int | tuple[int, ...]


class Move(NamedTuple):
    kind: str
    size: Size


def size_of(shape: Sequence[int]) -> Size:
    """A collective may reshape an activation. A flat buffer of weights only matches a flat one."""
    return math.prod(shape) if len(shape) > 1 else tuple(shape)


class Collectives:
    def __init__(self) -> None:
        self._in_functions: dict[int, set[Move]] = defaultdict(set)  # by the node's number
        self._sent: set[Size] = set()
        self._any = False

    def ran(self, name: str, given: dict[str, Any]) -> set[Size]:
        """Returns the sizes of what it moves."""
        tensors = [t for value in given.values() for t in _tensors(value) if t.numel() != 1]
        moves = {Move(OPERATORS[name], size_of(tensor.shape)) for tensor in tensors}
        if OPERATORS[name] == "send":
            self._sent |= {move.size for move in moves}
        if internals.in_function():
            self._in_functions[internals.next_node() - 1] |= moves
        nodes: list[Node] = [internals.running_node()]
        if OPERATORS[name] != "all-to-all":  # it may act in place, and so have no node of its own
            nodes += [tensor.grad_fn for tensor in tensors]
        for node in nodes:
            if node is not None and not graph.is_leaf(node):
                node.metadata.setdefault(self, set()).update(moves)
        self._any |= bool(moves)
        return {move.size for move in moves}

    def regions(self, roots: Iterable[Node], ends: Iterable[Tensor]) -> dict[Node, Region]:
        """For the nodes that a collective separates from the roots. Call it after their pass.

        `ends` are the tensors that the pass starts from, and the inputs that it differentiates.
        """
        if not self._any:
            return {}
        is_stage = any(size_of(tensor.shape) in self._sent for tensor in ends)
        # A path's state: whether it has crossed a reduction, and an odd number of all-to-alls.
        states: dict[Node, set[tuple[bool, bool]]] = defaultdict(set)
        stack = [(root, (is_stage, False)) for root in roots if root is not None]
        while stack:
            node, state = stack.pop()
            if state not in states[node]:
                states[node].add(state)
                kinds = self._crossings(node)
                after = state[0] or bool(kinds - {"all-to-all"}), state[1] ^ ("all-to-all" in kinds)
                stack += ((child, after) for child, _ in graph.children(node))
        regions: dict[Node, Region] = {}
        for node, found in states.items():
            if all(odd for _, odd in found):
                regions[node] = "experts"
            elif any(split for split, _ in found):
                regions[node] = "split"
        return regions

    def _crossings(self, node: Node) -> set[str]:
        if graph.is_leaf(node):
            return set()
        moves = node.metadata.get(self, set())
        if graph.function_name(node):
            moves = moves | self._in_functions.get(internals.number_of(node), set())
        if not moves:
            return set()
        edges = [(node, 0), *(e for e in graph.children(node) if not graph.is_leaf(e[0]))]
        sizes = {size_of(internals.input_shape(*edge)) for edge in edges}
        return {move.kind for move in moves if move.size in sizes}


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
