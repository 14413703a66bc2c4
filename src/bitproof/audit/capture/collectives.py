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
from bitproof.audit.layout import Region, Stage

_KINDS = {
    "reduce": "c10d::allreduce_ c10d::reduce_scatter_ c10d::_reduce_scatter_base_ "
    "c10d::allgather_ c10d::_allgather_base_ _c10d_functional::all_reduce "
    "_c10d_functional::all_reduce_ _c10d_functional::reduce_scatter_tensor "
    "_c10d_functional::all_gather_into_tensor",
    "all-to-all": "c10d::alltoall_ c10d::alltoall_base_ _c10d_functional::all_to_all_single",
    "send": "c10d::send c10d::recv_",
}
OPERATORS = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_IN_PLACE = "c10d::allreduce_", "_c10d_functional::all_reduce_"
# By whether a pass's inputs were received, and whether its outputs were sent.
_STAGES: dict[tuple[bool, bool], Stage] = {
    (False, True): "first",
    (True, True): "middle",
    (True, False): "last",
}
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
        # Each collective must count for one node alone. One that is recomputed has counted before.
        nodes: list[Node] = []
        if internals.in_function():
            self._in_functions[internals.next_node() - 1] |= moves
        elif internals.in_backward() and not internals.run_records_graph():
            nodes = [internals.running_node()]
        elif name in _IN_PLACE:  # it has no node of its own
            nodes = [tensor.grad_fn for tensor in tensors]
        for node in nodes:
            if node is not None and not graph.is_leaf(node):
                node.metadata.setdefault(self, set()).update(moves)
        self._any |= bool(moves)
        return {move.size for move in moves}

    def stage(self, roots: Iterable[Size], inputs: Iterable[Size]) -> Stage | None:
        """Of a pass, from the sizes of what it starts from and of the inputs that it reaches."""
        sends, receives = (not self._sent.isdisjoint(sizes) for sizes in (roots, inputs))
        return _STAGES.get((receives, sends))

    def regions(self, roots: Iterable[Node]) -> dict[Node, Region | None]:
        """For the nodes that any collective separates from the roots. Call it after their pass.

        A split layer begins with one collective and ends with another. So a node is outside all of
        them if every path to it crosses an even number.
        """
        if not self._any:
            return {}
        # A path's state: whether it has crossed an odd number of reductions, an odd number of
        # all-to-alls, and anything at all.
        states: dict[Node, set[tuple[bool, ...]]] = defaultdict(set)
        stack = [(root, (False,) * 3) for root in roots if root is not None]
        while stack:
            node, state = stack.pop()
            if state in states[node]:
                continue
            states[node].add(state)
            for child, kinds in self._crossings(node):
                odd = state[0] ^ bool(kinds - {"all-to-all"}), state[1] ^ ("all-to-all" in kinds)
                stack.append((child, (*odd, state[2] or bool(kinds))))
        regions: dict[Node, Region | None] = {}
        for node, found in states.items():
            reduced, exchanged, crossed = zip(*found, strict=True)
            if any(crossed):
                regions[node] = "experts" if all(exchanged) else "split" if any(reduced) else None
        return regions

    def _crossings(self, node: Node) -> list[tuple[Node, set[str]]]:
        """Each child, and the kinds of collective between the node's output and that child."""
        edges = graph.children(node)
        moves = set() if graph.is_leaf(node) else node.metadata.get(self, set())
        if graph.function_name(node):
            moves = moves | self._in_functions.get(internals.number_of(node), set())
        if not moves:
            return [(child, set()) for child, _ in edges]
        output = size_of(internals.input_shape(node, 0))
        found = []
        for edge in edges:
            own = output if graph.is_leaf(edge[0]) else size_of(internals.input_shape(*edge))
            found.append((edge[0], {move.kind for move in moves if move.size in (output, own)}))
        return found


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
