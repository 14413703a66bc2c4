"""Three ways in which a gradient is lost between sound backward passes.

A layer returns a tensor that has no graph. A Function overwrites a gradient that another node has
yet to read. Or a stage of a pipeline gets another gradient than the next stage made for it.
"""

import zlib
from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, nn

from bitproof.audit.capture import graph, host, internals, sampling
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Backward, Law, Visit
from bitproof.audit.capture.laws.applying import Gradients
from bitproof.audit.events.laws import Boundary, Overwrite, Severed

# Nodes whose backward pass returns a view of its gradient.
_PASSING = (
    *("Add", "View", "UnsafeView", "ReshapeAlias", "Transpose", "TBack", "Permute", "Clone"),
    *("Squeeze", "Unsqueeze", "Alias"),
)


class Severing(Law):
    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if not (inputs and outputs and visit.turn is not None and internals.run_records_graph()):
            return
        x, y = inputs[0], outputs[0]
        if not x.requires_grad or any(own.requires_grad for own in outputs) or x.is_nested:
            return
        if not (y.is_floating_point() and y.ndim and x.shape[:-1] == y.shape[:-1]):
            return
        own = (*internals.own_parameters(module).values(), *internals.own_buffers(module).values())
        # Packed codes have fewer columns or rows than their layer has inputs.
        packings = [(y.shape[-1], x.shape[-1] // n) for n in (1, 2, 4, 8)]
        if any(t.ndim == 2 and (t.shape in packings or t.shape[::-1] in packings) for t in own):
            self.scene.emit(Severed(visit.label))


class Overwriting(Law):
    """An addition gives both of its inputs the very same gradient tensor."""

    def backward(self, begun: Backward) -> None:
        functions = [n for n in begun.nodes if graph.function_name(n) and not graph.is_torchs(n)]
        if not functions:
            return
        parents = defaultdict(list)
        for node in begun.nodes:
            for edge in graph.children(node):
                parents[edge[0]].append((node, edge[1]))
        for node in functions:
            if others := _sharing(node, parents):
                _Shared(self, begun, node, others, parents)


def _sharing(function: Node, parents: dict[Node, list[tuple[Node, int]]]) -> set[Node]:
    """The nodes that may be handed the gradient of one of this Function's outputs too."""
    above, waiting = set(), [function]
    while waiting:
        for parent, _ in parents[waiting.pop()]:
            if _passes(parent) and parent not in above:
                above.add(parent)
                waiting.append(parent)
    below = (child for node in above for child, _ in graph.children(node))
    return {node for node in below if node not in above and node is not function}


def _passes(node: Node) -> bool:
    name = node.name()
    return name.startswith(_PASSING) and not name.startswith(("Addm", "Addc", "Addb", "Addr"))


class _Shared:
    def __init__(
        self,
        law: Law,
        begun: Backward,
        function: Node,
        others: set[Node],
        parents: dict[Node, list[tuple[Node, int]]],
    ) -> None:
        self._scene, self._name = law.scene, graph.function_name(function) or ""
        # The address of what waits at each edge. Autograd adds a second gradient up at once.
        self._waiting: dict[tuple[int, int], int | None] = {}
        self._given: list[tuple[Tensor, Any]] = []
        hook, keep = law.scene.guard.hook, lambda handle: begun.hooks.callback(handle.remove)
        for number, other in enumerate(others):
            keep(other.register_prehook(hook(partial(self._ran, number))))
            for parent in {parent for parent, _ in parents[other]}:
                edges = [
                    (i, own[1]) for i, own in enumerate(parent.next_functions) if own[0] is other
                ]
                keep(parent.register_hook(hook(partial(self._handed, number, edges))))
        keep(function.register_prehook(hook(self._began)))
        keep(function.register_hook(hook(self._ended)))

    def _handed(self, number: int, edges: list[tuple[int, int]], grads: Gradients, _: Any) -> None:
        for i, slot in edges:
            if grads[i] is not None:
                is_first = (number, slot) not in self._waiting
                self._waiting[number, slot] = _address(grads[i]) if is_first else None

    def _ran(self, number: int, _: Gradients) -> None:
        self._waiting |= {edge: None for edge in self._waiting if edge[0] == number}

    def _began(self, grads: Gradients) -> None:
        shared = [
            g
            for g in grads
            if g is not None and _address(g) in set(self._waiting.values()) - {None}
        ]
        self._given = [(own, sampling.sample_local(own)) for own in shared]

    def _ended(self, *_: Gradients) -> None:
        given, self._given = self._given, []
        for gradient, before in given:
            if before and (after := sampling.sample_local(gradient)):
                self._scene.emit(Overwrite(self._scene.visit().label, self._name, before, after))


def _address(gradient: Any) -> int | None:
    return gradient.data_ptr() if sampling.has_memory(gradient) and gradient.numel() else None


class Boundaries(Law):
    """Both ranks know an activation that went between them by its values."""

    def backward(self, begun: Backward) -> None:
        if begun.nested:
            return
        for root, seed in zip(begun.roots, begun.seeds, strict=False):
            if isinstance(root, Tensor) and root.numel() > 1:
                self._note(_key(root), seed, made=False)
        for node in filter(graph.is_leaf, begun.nodes):
            leaf = node.variable
            if not isinstance(leaf, nn.Parameter) and leaf.ndim > 1:
                reached = self.scene.guard.hook(partial(self._note, _key(leaf), made=True))
                begun.hooks.callback(leaf.register_hook(reached).remove)

    def _note(self, key: int | None, gradient: Tensor | None, *, made: bool) -> None:
        if key is not None and (part := sampling.part_of(gradient)):
            self.scene.emit(Boundary(key, part.own().projections(), made))


def _key(tensor: Tensor) -> int | None:
    sample = sampling.sample_local(tensor)
    host.wait()
    return zlib.crc32(sample.values.tobytes()) if sample and sample.values.any() else None
