"""Samples what each backward pass makes for each weight."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from bitproof.audit.capture import graph, internals, linear, losses, sampling
from bitproof.audit.capture.collectives import Collectives
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.weights import Tracked, Weights
from bitproof.audit.events import (
    Array,
    Event,
    FusedTerm,
    PassBegan,
    PassEnded,
    Source,
    Term,
    Unread,
)
from bitproof.audit.layout import Region

_KEPT = 64  # terms of one weight, by which its master is found


@dataclass(frozen=True)
class Request:
    """The arguments of one run of autograd's engine."""

    roots: Sequence[Any]
    seeds: Sequence[Tensor | None]
    inputs: Sequence[Any]  # empty for all leaves
    accumulates: bool  # otherwise it returns the gradients


@dataclass(eq=False)
class _Pass:
    number: int
    hooks: ExitStack = field(default_factory=ExitStack)
    hooked: set[Tracked] = field(default_factory=set)
    fused: set[Tracked] = field(default_factory=set)  # autograd gets only a dummy for these
    # The roots and the weights' nodes, of the pass itself and of each pass that ran inside it.
    graphs: list[tuple[Node | None, list[Node], dict[Node, Tracked]]] = field(default_factory=list)
    ends: list[Tensor] = field(default_factory=list)


class Passes:
    def __init__(
        self,
        emit: Callable[[Event], None],
        guard: Guard,
        weights: Weights,
        is_judged: Callable[[Node], bool],
    ) -> None:
        """`is_judged` says whether a node belongs to a linear layer."""
        self.collectives = Collectives()
        self._emit = emit
        self._guard = guard
        self._weights = weights
        self._is_judged = is_judged
        self._count = 0
        self._running: list[_Pass] = []  # more than one if threads train at once
        self._listed: set[str] = set()

    def begin(
        self, request: Request, optimized: Collection[int], *, trial: bool
    ) -> Callable[[Any], None] | None:
        """Returns what to do with the engine's result. `optimized` are ids of optimizers' tensors.

        Reentrant checkpointing runs passes inside a pass. They count as part of it.
        """

        def is_weight(tensor: object) -> bool:
            return isinstance(tensor, nn.Parameter) or id(tensor) in optimized

        nested = internals.in_backward()
        if nested and not (request.accumulates and self._running):
            return None
        if not (request.accumulates or any(map(is_weight, request.inputs))):
            return None
        roots = [getattr(root, "grad_fn", getattr(root, "node", None)) for root in request.roots]
        nodes = list(graph.walk(roots))
        wanted = {id(tensor) for tensor in request.inputs}
        leaves = [n for n in filter(graph.is_leaf, nodes) if not wanted or id(n.variable) in wanted]
        others = [node.variable for node in leaves if not is_weight(node.variable)]
        leaves = [node for node in leaves if is_weight(node.variable)]
        if not all(self._weights.knows(node.variable) for node in leaves):
            self._weights.models.search()
        own = self._running[-1] if nested else self._open(request, others, trial=trial)
        found = {node: self._weights.track(node.variable) for node in leaves}
        own.graphs.append((internals.running_node(), roots, found))
        self._list_kernels(nodes)
        matrices = graph.multiplied(nodes)
        for node, tracked in found.items() if request.accumulates else ():
            if tracked not in own.hooked:
                own.hooked.add(tracked)
                reached = partial(self._reached, own, node.variable, node in matrices)
                own.hooks.callback(node.register_prehook(self._guard.hook(reached)).remove)
        return None if nested else partial(self._end, own, request)

    def add_fused(
        self, leaf: Tensor, sides: tuple[tuple[Source, Source], ...] | None, held: Array
    ) -> None:
        """A layer adds its own weight gradient somewhere. `sides` is None if it was not sampled."""
        tracked = self._weights.track(leaf)
        if not (self._running and tracked in self._running[-1].hooked):
            return
        own = self._running[-1]
        own.fused.add(tracked)
        tracked.turn = self._weights.turn(tracked)
        weight = self._weights.layout(tracked)
        term = FusedTerm(own.number, weight, sides, held) if sides else None
        self._emit(term or Term(own.number, weight, None))

    def _open(self, request: Request, others: list[Tensor], *, trial: bool) -> _Pass:
        self._count += 1
        own = _Pass(self._count)
        own.ends = [t for t in (*request.roots, *others) if isinstance(t, Tensor)]
        self._running.append(own)
        began = PassBegan(
            own.number, other_leaves=bool(others), returns=not request.accumulates, trial=trial
        )
        hook = self._guard.hook
        self._emit(losses.watch(began, request.roots, request.seeds, self._emit, hook, own.hooks))
        return own

    def _end(self, own: _Pass, request: Request, result: Any) -> None:
        self._running.remove(own)
        own.hooks.close()
        if not request.accumulates and result:
            weights = {id(node.variable) for node in own.graphs[0][2]}
            for tensor, gradient in zip(request.inputs, result, strict=False):
                if id(tensor) in weights:
                    self._reached(own, tensor, False, (gradient,))
        behind: dict[Node, Region] = {}
        regions, reduced, withheld = {}, {}, set()
        for outer, roots, found in own.graphs:
            behind |= self.collectives.regions(roots, [] if outer else own.ends)
            for node, tracked in found.items():
                name = self._weights.name(tracked)
                if region := behind.get(node) or behind.get(outer):
                    regions[name] = region
                declarations = tracked.slot.declarations if tracked.slot else []
                if tracked.tensor.grad is None and any(d.gathered for d in declarations):
                    withheld.add(name)
                if any(d.divisor for d in declarations):
                    reduced[name] = sampling.sample(
                        tracked.tensor.grad, self._weights.turn(tracked)
                    )
        present = {name: sample for name, sample in reduced.items() if sample}
        self._emit(PassEnded(own.number, bool(behind), regions, present, frozenset(withheld)))

    def _reached(
        self, own: _Pass, leaf: Tensor, multiplied: bool, grads: tuple[Tensor | None, ...]
    ) -> None:
        tracked = self._weights.track(leaf)
        if grads[0] is None or tracked in own.fused:
            return
        first = not tracked.is_pending
        tracked.turn = turn = self._weights.turn(tracked)
        weight = self._weights.layout(tracked)
        part = sampling.part_of(grads[0])
        fits = part is not None and part.shape == weight.shape
        values = part.sample(turn, summand=True, sketch=True) if part and fits else None
        if values and len(tracked.terms) < _KEPT:
            tracked.terms.append(values)
        module = tracked.slot.place.module() if tracked.slot else None
        term = Term(
            own.number,
            weight,
            values,
            found=sampling.sample_local(tracked.tensor.grad),
            read=sampling.sample(leaf, turn) if first and fits else None,
            read_element=sampling.element_of(leaf.dtype),
            is_matrix=multiplied and leaf.ndim in (2, 3) and not linear.has_no_gemm(module),
        )
        self._emit(term)

    def _list_kernels(self, nodes: list[Node]) -> None:
        for node in nodes:
            if kind := graph.fused_kind(node):
                self._list(kind, "GEMMs inside such a kernel cannot be seen")
            elif (name := graph.function_name(node)) == "CompiledFunction":
                self._list("compiled", "compiled code is seen only through its GEMMs")
            elif name and not (graph.is_torchs(node) or self._is_judged(node)):
                self._list(name, "a custom function is seen only through its GEMMs")

    def _list(self, kernel: str, reason: str) -> None:
        if kernel not in self._listed:
            self._listed.add(kernel)
            self._emit(Unread("kernel", kernel, reason))
