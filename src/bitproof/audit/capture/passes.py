"""Samples what each backward pass makes for each weight."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from bitproof.audit.capture import graph, internals, linear, losses, sampling
from bitproof.audit.capture.collectives import Collectives, size_of
from bitproof.audit.capture.gemms import Multiplication
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Backward
from bitproof.audit.capture.stacks import deepspeed, megatron
from bitproof.audit.capture.weights import Tracked, Weights, values_of
from bitproof.audit.events import (
    Array,
    Event,
    FusedTerm,
    PassBegan,
    PassEnded,
    Sample,
    Source,
    Term,
    Unread,
)
from bitproof.audit.layout import Region

_KEPT = 64  # terms of one weight, by which its master is found


@dataclass(frozen=True)
class Request:
    """The arguments of one run of autograd's engine."""

    roots: Sequence[Any]  # tensors, or edges of the graph
    seeds: Sequence[Tensor | None]
    inputs: Sequence[Any]  # likewise. Empty for all leaves
    accumulates: bool  # otherwise it returns the gradients
    keeps_graph: bool = False  # for another pass, and not for a second derivative
    creates_graph: bool = False

    @property
    def starts_inside(self) -> bool:
        return not any(isinstance(root, Tensor) for root in self.roots)


@dataclass
class _Begun:
    """A pass that has only made the gradients of its inputs, as under a zero-bubble schedule.

    Later runs of the engine start from its nodes, and make those of the weights. They count as
    this pass. The nodes keep it, so it must keep none of them.
    """

    events: list[Event]  # its `PassBegan`, and what followed
    ended: PassEnded


@dataclass(eq=False)
class _Pass:
    number: int
    hooks: ExitStack = field(default_factory=ExitStack)
    hooked: dict[Tracked, Tensor] = field(default_factory=dict)  # with the leaf of each
    buffers: dict[int, Tracked] = field(default_factory=dict)  # by the address of `main_grad`
    fused: set[Tracked] = field(default_factory=set)  # a kernel has added to their `main_grad`
    # The roots and the weights' nodes, of the pass itself and of each pass that ran inside it.
    graphs: list[tuple[Node | None, list[Node], dict[Node, Tracked]]] = field(default_factory=list)
    others: list[Tensor] = field(default_factory=list)  # the leaves that are no weights
    continues: _Begun | None = None


class Passes:
    def __init__(
        self,
        emit: Callable[[Event], None],
        guard: Guard,
        weights: Weights,
        announce: Callable[[Backward], None],
    ) -> None:
        self.collectives = Collectives()
        self._emit = emit
        self._guard = guard
        self._weights = weights
        self._announce = announce
        self._count = 0
        self._running: list[_Pass] = []  # more than one if threads train at once
        self._listed: set[str] = set()

    @property
    def is_continuing(self) -> bool:
        return bool(self._running and self._running[-1].continues)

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
        inputs = list(map(_tensor_of, request.inputs))
        defers = not (request.accumulates or any(map(is_weight, inputs)))
        if defers and not request.keeps_graph:
            self._begun(request, _Pass(0), [], nested=False)
            return None
        roots = [getattr(root, "grad_fn", getattr(root, "node", None)) for root in request.roots]
        wanted = set() if defers else set(map(id, inputs))
        begun = next((r.metadata.get(self) for r in roots if r and request.starts_inside), None)
        # Such a run has few nodes above its weights, and the whole stage below them.
        nodes = [edge.node for edge in request.inputs if begun and hasattr(edge, "node")]
        nodes = nodes or list(graph.walk(roots))
        leaves = [n for n in filter(graph.is_leaf, nodes) if not wanted or id(n.variable) in wanted]
        others = [node.variable for node in leaves if not is_weight(node.variable)]
        leaves = [node for node in leaves if is_weight(node.variable)]
        if not all(self._weights.knows(node.variable) for node in leaves):
            self._weights.models.search()
        found = {node: self._weights.track(node.variable) for node in leaves}
        if defers:
            return self._defer(request, nodes, _Pass(0, graphs=[(None, roots, found)]), others)
        own = (
            self._running[-1] if nested else self._open(request, others, begun, found, trial=trial)
        )
        own.graphs.append((internals.running_node(), roots, found))
        self._list_kernels(nodes)
        self._begun(request, own, nodes, nested=nested)
        matrices = graph.multiplied(nodes)
        for node, tracked in found.items():
            if tracked in own.hooked:
                continue
            own.hooked[tracked] = node.variable
            if (buffer := sampling.plain(getattr(node.variable, "main_grad", None))) is not None:
                own.buffers[buffer.data_ptr()] = tracked
            if request.accumulates:
                reached = partial(self._reached, own, node.variable, node in matrices)
                own.hooks.callback(node.register_prehook(self._guard.hook(reached)).remove)
        return None if nested else partial(self._end, own, request)

    def accumulating(self, gemm: Multiplication) -> Callable[[], Term] | None:
        """For a GEMM that writes into a weight's `main_grad`: what to do once it has."""
        own, target = self._running[-1] if self._running else None, gemm.target
        if not own or target is None or not (tracked := own.buffers.get(target.data_ptr())):
            return None
        if target.shape != tracked.tensor.shape or not (part := sampling.part_of(target)):
            return None
        turn = self._weights.turn(tracked)
        before = part.sample(turn, sketch=True) if gemm.accumulates else None
        found = part.sample() if gemm.accumulates else None

        def added() -> Term:
            own.fused.add(tracked)
            term = self._term(own, tracked, part.sample(turn, sketch=True))
            self._emit(
                term := replace(term, found=found, is_matrix=True, fused=True, before=before)
            )
            return term

        return added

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

    def _open(
        self,
        request: Request,
        others: list[Tensor],
        begun: _Begun | None,
        found: dict[Node, Tracked],
        *,
        trial: bool,
    ) -> _Pass:
        self._count += not begun
        own = _Pass(begun.ended.number if begun else self._count, others=others, continues=begun)
        self._running.append(own)
        if begun:
            for event in begun.events:
                self._emit(event)
            return own
        began = PassBegan(
            own.number, other_leaves=bool(others), returns=not request.accumulates, trial=trial
        )
        some = (sampling.sample_local(tracked.tensor) for tracked in [*found.values()][:3])
        began = replace(began, weights=tuple(filter(None, some)))
        hook = self._guard.hook
        self._emit(losses.watch(began, request.roots, request.seeds, self._emit, hook, own.hooks))
        return own

    def _defer(
        self, request: Request, nodes: list[Node], own: _Pass, others: list[Tensor]
    ) -> Callable[[Any], None]:
        self._count += 1
        own.number, own.others = self._count, others
        later: list[Event] = []
        began = PassBegan(own.number, other_leaves=True)
        began = losses.watch(began, request.roots, (), later.append, self._guard.hook, own.hooks)
        self._begun(request, own, nodes, nested=False)

        def ended(_: Any) -> None:
            own.hooks.close()
            begun = _Begun([began, *later], self._ending(own, request))
            for node in nodes:
                node.metadata[self] = begun

        return ended

    def _end(self, own: _Pass, request: Request, result: Any) -> None:
        self._running.remove(own)
        own.hooks.close()
        if not request.accumulates and result:
            weights = set(map(id, own.hooked.values()))
            for tensor, gradient in zip(map(_tensor_of, request.inputs), result, strict=False):
                if id(tensor) in weights:
                    self._reached(own, tensor, False, (gradient,))
        self._emit(own.continues.ended if own.continues else self._ending(own, request))

    def _ending(self, own: _Pass, request: Request) -> PassEnded:
        behind: dict[Node, Region | None] = {}
        regions, reduced, withheld = {}, {}, set()
        for outer, roots, found in own.graphs:
            behind |= self.collectives.regions(roots)
            for node, tracked in found.items():
                name = self._weights.name(tracked)
                if region := behind.get(node) or behind.get(outer):
                    regions[name] = region
                declarations = tracked.slot.declarations if tracked.slot and own.hooked else []
                if tracked.tensor.grad is None and any(d.gathered for d in declarations):
                    withheld.add(name)
                if any(d.divisor for d in declarations):
                    reduced[name] = sampling.sample(
                        tracked.tensor.grad, self._weights.turn(tracked)
                    )
        ends = [root for root in request.roots if isinstance(root, Tensor)], own.others
        stage = self.collectives.stage(*([size_of(graph.shape_of(t)) for t in ts] for ts in ends))
        present = {name: sample for name, sample in reduced.items() if sample}
        crosses = bool(behind or stage)
        return PassEnded(own.number, crosses, stage, regions, present, frozenset(withheld))

    def _reached(
        self, own: _Pass, leaf: Tensor, multiplied: bool, grads: tuple[Tensor | None, ...]
    ) -> None:
        tracked = self._weights.track(leaf)
        is_dummy = megatron.gets_dummy(leaf)
        if grads[0] is None or (is_dummy and tracked in own.fused):
            return
        part = None if is_dummy else sampling.part_of(grads[0])
        fits = part is not None and part.shape == deepspeed.shape_of(tracked.tensor)
        turn = self._weights.turn(tracked)
        values = part.sample(turn, summand=True, sketch=True) if part and fits else None
        if values and len(tracked.terms) < _KEPT:
            tracked.terms.append(values)
        module = tracked.slot.place.module() if tracked.slot else None
        term = self._term(own, tracked, values)
        is_matrix = multiplied and len(term.weight.shape) in (2, 3)
        found = sampling.sample_local(megatron.accumulator(tracked.tensor))
        self._emit(
            replace(term, found=found, is_matrix=is_matrix and not linear.has_no_gemm(module))
        )

    def _term(self, own: _Pass, tracked: Tracked, values: Sample | None) -> Term:
        """The first one of a step also has the values that the passes compute with."""
        first, leaf = not tracked.is_pending, own.hooked[tracked]
        tracked.turn = self._weights.turn(tracked)
        term = Term(own.number, self._weights.layout(tracked), values)
        if not (first and values):
            return term
        part, element = values_of(leaf)
        fits = part is not None and part.shape == term.weight.shape and not part.partial
        read = tracked.read or (part.sample(tracked.turn) if part and fits else None)
        return replace(term, read=read, read_element=element)

    def _begun(self, request: Request, own: _Pass, nodes: list[Node], *, nested: bool) -> None:
        facts = nested, bool(request.inputs), request.creates_graph
        self._announce(Backward(own.number, request.roots, request.seeds, nodes, own.hooks, *facts))

    def _list_kernels(self, nodes: list[Node]) -> None:
        for kind in set(filter(None, map(graph.fused_kind, nodes))) - self._listed:
            self._listed.add(kind)
            self._emit(Unread("kernel", kind, "GEMMs inside such a kernel cannot be seen"))


def _tensor_of(given: Any) -> Any:
    """The leaf that an edge of the graph leads to."""
    return given if isinstance(given, Tensor) else getattr(given.node, "variable", None)
