"""Whether the backward pass is the derivative of the forward pass, from the loss to each weight.

The graph is cut at the output of each module, and around each Function that tangents cannot follow.
A weight and a cut each start fresh directions, which run until the next cut or the loss. What they
connect is a segment. In any direction, the gradients that enter a segment and those that leave it
give the same change of the loss. That holds for each segment alone, so an error shows as clearly in
a deep model as in a shallow one, and has a place.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bitproof.audit.capture import graph, host, internals, sampling
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Backward, Law, Scene, Visit, sums, tangents
from bitproof.audit.capture.laws.applying import Application, Following, Gradients, watch_backward
from bitproof.audit.capture.laws.cuts import (
    DIRECTIONS,
    Kept,
    Leaf,
    Segment,
    digest_of,
    signs_for,
    spots_of,
)
from bitproof.audit.capture.laws.flow import Flow, needs_gradient
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.laws.opacity import Opacity, roundoff
from bitproof.audit.capture.laws.peers import Collective
from bitproof.audit.capture.laws.tangents import Directions, Forgotten, Held, Tangents, inner
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.stacks import megatron
from bitproof.audit.capture.taps import Operation, tensors_in
from bitproof.audit.events import Noticed
from bitproof.audit.events.laws import Balance, Rescaled

_IN, _OUT = 1, -1  # a gradient enters a segment at its end, and leaves at its beginning
_SOME = "a backward pass was asked for some gradients only, or began at an unknown tensor"


class Segments(Law):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.active = False
        self._flow = Flow()
        self._forgets = True  # tangents that seem to be of no more use
        self.new_step(0)

    def new_step(self, step: int) -> None:
        self._step = step
        self._tangents: Tangents[Segment] = Tangents(DIRECTIONS)
        self._segments: list[Segment] = []
        self._leaves: dict[int, Leaf | None] = {}
        self._clock = count()
        self._incomplete: str | None = None  # of the running pass
        self._only_weights = False
        self._hooked: set[int] = set()
        self._lost: str | None = None
        self._quantizing: list[Segment] = []

    def end_step(self) -> None:
        for own in self._segments:
            if own.terms:
                terms = host.download(torch.stack([t.to(own.terms[0].device) for t in own.terms]))
                label = ".".join(own.beside if own.path is None else own.path) or "(model)"
                found = label, own.order, tuple(own.signs), terms, own.unit
                self.scene.emit(Balance(*found, self._lost or own.lost, own.incomplete))
        self.new_step(self._step)

    @property
    def _is_on(self) -> bool:
        """What checkpointing computes again has a graph of its own only if it is reentrant."""
        if not self.active or self.scene.replays():
            return False
        if not internals.in_backward():
            return True
        node = internals.running_node()
        is_wrapper = node is not None and self in node.metadata
        return is_wrapper and not internals.has_saved_tensor_hooks()

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        self._tangents.enter()
        self._flow.modules.append((module, seen := set[int]()))
        if not (self._is_on and internals.run_records_graph()):
            return
        for owner in module.modules() if visit.is_outermost else [module]:
            self._seed_wrappers(owner, seen)
        if inputs and (held := self._tangents.get(inner(inputs[0]))) and inputs[0].requires_grad:
            self._notice_rescaling(inputs[0], held, visit.label, at_root=False)

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if self._is_on and not self._flow.calls and any(True for _ in module.parameters()):
            for output in outputs:
                self._cut_output(output)
        del self._flow.modules[-1:]
        self._tangents.leave(outputs + inputs, forget=self._forgets and not self._flow.calls)

    def observe(self, operation: Operation) -> Callable[[Any], None] | None:
        flow = self._flow
        if not (self._is_on and flow.follows(operation)):
            return None
        if operation.is_collective:
            return self._collective(operation)
        if flow.call and (operation.is_foreign or not flow.call.opacity.is_smooth):
            return None
        if operation.is_inner and flow.modules:  # FSDP2 swaps weights after a module is entered
            self._seed_wrappers(*flow.modules[-1])
        recorded = flow.is_recorded(operation)
        for weight in sums.weights_of(operation) if recorded else ():
            self._unseed(weight)
        for tensor in operation.inputs if recorded else ():
            if tensor.is_leaf:
                self._seed(tensor)
        for tensor in operation.written if recorded else ():
            if not flow.is_live(operation, tensor):  # all of its storage is a constant so far
                self._tangents.drop(tensor)
        live = self._tangents.live(operation, partial(flow.is_live, operation))
        if not live:
            stale = [
                t for t in operation.written if (recorded or flow.call) and not operation.is_view
            ]
            return partial(self._clear, stale) if stale else None
        segment = self._joined(list(live.values()), [t for t in operation.inputs if id(t) in live])
        carry = partial(
            self._tangents.carry, operation, live, segment, straight_through=not recorded
        )
        carried = self._try(segment, carry)

        def then(result: Any) -> None:
            if any(own.itemsize == 1 and own.is_floating_point() for own in tensors_in(result)):
                # A Function that does so is cut out. Elsewhere such codes are seldom in the graph.
                self._quantizing += [segment] * (not flow.call)
                return
            segment.whole.unit = max(segment.whole.unit, roundoff(tensors_in(result)))
            if operation.is_inner and not recorded:
                flow.wrapped.update(
                    own.untyped_storage() for own in tensors_in(result) if sampling.has_memory(own)
                )
            if carried:
                self._try(segment, partial(carried, result))

        return then

    def applying(self, call: Application) -> Following | None:
        if not self._is_on or self._flow.calls:
            return None
        for tensor in call.tensors:
            if tensor.is_leaf:
                self._seed(tensor)
        held = {
            edge: own
            for edge, tensor in enumerate(call.tensors)
            if tensor.requires_grad and (own := self._tangents.get(inner(tensor)))
        }
        if call.is_compiled:
            call.opacity.hidden = "it is compiled"
        self._flow.calls.append(call)
        return Following(lambda _: None, partial(self._applied, call, held))

    def backward(self, begun: Backward) -> None:
        if not self.active:
            return
        if not begun.nested:
            self._only_weights = not any(isinstance(root, Tensor) for root in begun.roots)
            self._incomplete = _SOME if begun.restricted else None
        if begun.differentiable:
            self._lost = "the run takes second derivatives"
        if self._quantizing and any(map(graph.gives_codes, begun.nodes)):
            for segment in self._quantizing:
                segment.whole.incomplete = "autograd casts one of its gradients to 8 bits"
        for root, seed in zip(begun.roots, begun.seeds, strict=False):
            if isinstance(root, Tensor) and root.grad_fn:
                self._root(root, seed, nested=begun.nested)
        for node in filter(graph.is_leaf, begun.nodes):
            leaf = self._leaves.get(key := id(node.variable))
            if leaf and key not in self._hooked:
                self._hooked.add(key)
                begun.hooks.callback(self._hooked.discard, key)
                reached = self.scene.guard.hook(partial(self._reached, leaf))
                begun.hooks.callback(leaf.tensor.register_hook(reached).remove)

    def _try(self, segment: Segment, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except NoDerivative as reason:
            self._forgets &= not isinstance(reason, Forgotten)
            segment.whole.lost = str(reason)
            return None

    def _new(self) -> Segment:
        self._segments.append(segment := Segment(beside=self.scene.visit().path[:-1]))
        segment.order = next(self._clock)
        return segment

    def _joined(self, held: list[Held[Segment]], tensors: list[Tensor]) -> Segment:
        segment = held[0].tangent.tag.whole if held else self._new()
        for own in held[1:]:
            segment.absorb(own.tangent.tag.whole)
        segment.ran_in(self.scene.visit().path)
        segment.order, segment.unit = next(self._clock), max(segment.unit, roundoff(tensors))
        return segment

    def _clear(self, tensors: list[Tensor], _: Any) -> None:
        """Constants have been written into these."""
        for tensor in tensors:
            if held := self._tangents.get(tensor):
                segment = held.tangent.tag
                self._try(
                    segment, partial(self._tangents.put, tensor, [None] * DIRECTIONS, segment)
                )

    def _add(
        self, segment: Segment, sign: int, gradient: Any, directions: Callable[[], Directions]
    ) -> None:
        whole, values = segment.whole, sampling.local(gradient)
        values = gradient if values is None and gradient.is_complex() else values
        whole.incomplete = whole.incomplete or self._incomplete
        views = self._try(whole, directions)
        if values is None or any(
            own is not None and own.numel() != values.numel() for own in views or ()
        ):
            whole.lost = "one of its gradients cannot be read"
        elif views:
            views = [None if own is None else own.reshape(values.shape) for own in views]
            whole.terms.append(tangents.products(values, views))
            whole.signs.append(sign)
            whole.unit = max(whole.unit, roundoff([values]))

    def _seed(self, tensor: Tensor) -> None:
        """A leaf's tangent is drawn anew for each use, since its storage may be another by then."""
        values = inner(tensor) if needs_gradient(tensor) else None
        if values is None or not values.numel() or 0 in values.stride():
            return
        if id(tensor) not in self._leaves:
            self._leaves[id(tensor)] = self._leaf(tensor, values)
        if leaf := self._leaves[id(tensor)]:
            part = sampling.part_of(tensor) if is_dtensor(tensor) else None
            if values is not tensor:
                self._flow.wrapped.add(values.untyped_storage())
            self._tangents.draw(values, partial(leaf.directions, part), leaf.segment)

    def _seed_wrappers(self, owner: nn.Module, seen: set[int]) -> None:
        """Operators will see only the tensor that such a weight wraps."""
        for weight in internals.own_parameters(owner).values():
            is_short = isinstance(owner, nn.LayerNorm | nn.Embedding) and weight.is_cpu
            if type(weight) is not nn.Parameter and not is_short and id(weight) not in seen:
                seen.add(id(weight))
                self._seed(weight)

    def _unseed(self, weight: Tensor) -> None:
        """`sums` compares its gradient."""
        if leaf := self._leaves.setdefault(id(weight), None):
            leaf.segment.whole.incomplete = "torch adds up a gradient of this module in 16 bits"

    def _leaf(self, tensor: Tensor, values: Tensor) -> Leaf | None:
        if internals.has_gradient_hooks(tensor):
            self.scene.emit(Noticed("gradient-hook", self.scene.visit().label))
            return None
        if megatron.has_buffer(tensor) or tensor.is_complex():
            return None
        if is_dtensor(tensor) and sampling.part_of(tensor) is None:
            return None
        if isinstance(tensor, nn.Parameter) or is_dtensor(tensor):
            own = partial(signs_for, tuple(tensor.shape), values.device, self._step)
            return Leaf(tensor, own, self._new())
        drawn = tangents.noise(values, digest_of(values), DIRECTIONS)
        return Leaf(tensor, lambda _: drawn(), self._new())

    def _reached(self, leaf: Leaf, gradient: Tensor | None) -> None:
        if gradient is not None:
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            part = sampling.part_of(gradient) if is_dtensor(gradient) else None
            self._add(leaf.segment, _OUT, gradient, partial(leaf.directions, part))

    def _root(self, root: Tensor, seed: Tensor | None, *, nested: bool) -> None:
        # A pipeline may have freed it.
        held = root.grad_fn.metadata.get((self, root.output_nr))  # type: ignore[union-attr]
        held = held or (
            self._tangents.get(inner(root)) if root.shape == graph.shape_of(root) else None
        )
        if held is None or seed is None:
            is_freed = root.shape != graph.shape_of(root)
            self._incomplete = _SOME if is_freed or seed is None else self._incomplete
            return
        self._add(held.tangent.tag, _IN, seed, held.views)
        if not nested and root.numel() > 1:
            self._notice_rescaling(root, held, self.scene.visit().label, at_root=True)

    def _cut_output(self, output: Tensor) -> None:
        """Its gradient is of all its uses, so none of those may have read the old tangent."""
        if not (output.grad_fn and sampling.has_memory(output) and output.numel() > 1):
            return
        held, base = self._tangents.get(output), internals.base_of(output)
        if (held and (held.tangent.read or held.tangent.drawn)) or not tangents.is_whole(output):
            return
        # If a view is changed in place, its own node never runs, and that of its base does.
        if base is not None:
            is_reshaped = output.grad_fn.name().startswith("View") and base.dtype == output.dtype
            if not (
                is_reshaped and graph.children(output.grad_fn) == [(base.grad_fn, base.output_nr)]
            ):
                return
        tensor = output if base is None else base
        if tensor.grad_fn:
            fresh = self._cut(tensor, self._tangents.get(tensor))
            fresh.tangent.tag.began = spots_of(tensor), fresh
            node: Node = output.grad_fn
            node.metadata[self, output.output_nr] = self._tangents.get(output)

    def _cut(self, tensor: Tensor, old: Held[Segment] | None) -> Held[Segment]:
        """Replicas of a tensor get the same directions, and all other tensors get their own."""
        values, node, slot = inner(tensor), tensor.grad_fn, tensor.output_nr
        assert values is not None
        assert node
        # Zeros must move too, such as a new adapter's. Across ranks, all would look like replicas.
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        like = values if has_peers else values.detach() + ~values.any()
        drawn = tangents.noise(like, digest_of(values), DIRECTIONS)
        fresh = self._tangents.draw(values, drawn, self._new())
        kept, segment = Kept(old), fresh.tangent.tag

        def reached(grads: Gradients) -> None:
            if grads[slot] is not None and not self._only_weights:
                self._add(segment, _OUT, grads[slot], drawn)
                if old_segment := kept.segment:
                    self._add(old_segment, _IN, grads[slot], kept.take)

        node.register_prehook(self.scene.guard.hook(reached))
        return fresh

    def _applied(self, call: Application, held: dict[int, Held[Segment]]) -> None:
        self._flow.calls.remove(call)
        if (node := call.node) is None:
            return
        if call.calls_modules:
            node.metadata[self] = "it runs its modules again"
        outputs = [own for own in call.outputs if own.grad_fn is node and inner(own) is not None]
        for values in map(inner, outputs):  # it may return a constant that it was given
            if values is not None and not call.opacity.is_derived(values):
                self._tangents.drop(values)
        found = [self._tangents.get(inner(own)) for own in outputs]
        wrapped = (inner(own) for own in outputs if not sampling.has_memory(own))
        self._flow.wrapped.update(own.untyped_storage() for own in wrapped if own is not None)
        passes = [any(f and f.tangent is own.tangent for own in held.values()) for f in found]
        if not call.opacity.is_smooth or (held and not any(found)):
            self._cut_around(call, node, held, outputs)
        elif not call.is_torchs:
            self._watch(node, held, outputs, found, is_identity=all(passes))

    def _cut_around(
        self, call: Application, node: Node, held: dict[int, Held[Segment]], outputs: list[Tensor]
    ) -> None:
        """Its own backward pass is left to the checks of Functions, layers and compiled code."""
        kept = {edge: Kept(own) for edge, own in held.items()}
        inputs = {own.untyped_storage() for own in map(inner, call.tensors) if own is not None}
        for output, values in zip(outputs, map(inner, outputs), strict=True):
            assert values is not None
            is_shared = values.untyped_storage() in inputs and not any(
                output is t for t in call.tensors
            )
            for own in held.values() if is_shared and call.opacity.is_derived(values) else ():
                own.tangent.tag.whole.incomplete = "a fused function returns a view of its input"
            if is_shared or is_dtensor(output) or not tangents.is_whole(values):
                self._tangents.drop(values)
            elif values.numel():
                self._cut(output, None)

        def ended(grads: Gradients, _: Gradients) -> None:
            for edge, own in kept.items():
                if grads[edge] is not None and own.segment:
                    self._add(own.segment, _IN, grads[edge], own.take)

        node.register_hook(self.scene.guard.hook(ended))

    def _watch(
        self,
        node: Node,
        held: dict[int, Held[Segment]],
        outputs: list[Tensor],
        found: list[Held[Segment] | None],
        *,
        is_identity: bool,
    ) -> None:
        """Tangents have followed it. Its backward pass may still round more coarsely than they did.

        If it only hands its input on, what it does to gradients is its purpose, as in a gradient
        reversal or a balance loss. Unless it communicates, that is taken as it is.
        """
        segments = {edge: own.tangent.tag for edge, own in held.items()}
        inputs = held if is_identity else {}
        slots = {
            t.output_nr: own for t, own in zip(outputs, found, strict=True) if own and is_identity
        }
        entering: list[tuple[Held[Segment], Tensor]] = []

        def began(grads: Gradients) -> None:
            entering[:] = [
                (own, g.clone())
                for slot, own in slots.items()
                if (g := sampling.plain(grads[slot])) is not None
            ]

        def ended(grads: Gradients, opacity: Opacity) -> None:
            for edge, segment in segments.items():
                whole = segment.whole
                whole.unit = max(whole.unit, opacity.unit)
                if (opacity.casts or opacity.rounds or grads[edge] is None) and not is_identity:
                    whole.incomplete = "a custom function quantizes a gradient, or gives none"
            if entering and not opacity.communicates:
                for own, gradient in entering:
                    self._add(own.tangent.tag, _OUT, gradient, own.views)
                for edge, own in inputs.items():
                    if grads[edge] is not None:
                        self._add(own.tangent.tag, _IN, grads[edge], own.views)
            entering.clear()

        watch_backward(self.scene, node, began, ended)

    def _collective(self, operation: Operation) -> Callable[[Any], None] | None:
        """Every rank of the group must decide alike whether to repeat it, and without asking."""
        flow, floats = self._flow, [t for t in operation.inputs if t.is_floating_point()]
        is_carried = flow.call or any(tensor.requires_grad for tensor in floats)
        is_carried = is_carried or (
            "functional" in operation.name and any(map(self._tangents.get, floats))
        )
        if not (floats and is_carried) or operation.name.endswith(("send", "recv_")):
            return None
        live = [own for tensor in floats if (own := self._tangents.get(tensor))]
        segment = self._joined(live, floats)
        if not (collective := self._try(segment, partial(Collective, operation))):
            return None
        sources = list(map(self._tangents.get, collective.sources))

        def then(result: Any) -> None:
            targets = collective.targets(result)
            found: list[Directions] = [[None] * len(targets)] * DIRECTIONS
            if collective.is_linear:
                collective.agree()
                known = (own and self._try(segment, own.views) for own in sources)
                views = [own or [None] * DIRECTIONS for own in known]
                found = [
                    collective.repeat(targets, [v[k] for v in views]) for k in range(DIRECTIONS)
                ]
            for own in filter(None, sources):
                own.tangent.read = True
            for target, directions in zip(targets, zip(*found, strict=True), strict=True):
                self._tangents.put(target, directions, segment)

        return lambda result: self._try(segment, partial(then, result))

    def _notice_rescaling(
        self, tensor: Tensor, held: Held[Segment], label: str, *, at_root: bool
    ) -> None:
        """`a * y + (1 - a) * y.detach()` has the value of y, and a part of its gradient."""
        segment, values = held.tangent.tag.whole, inner(tensor)
        if held.tangent.drawn or not segment.began or values is None or values.is_complex():
            return
        spots, fresh = segment.began
        if fresh.tangent.stop != values.numel() or spots.device != values.device:
            return
        if not torch.allclose(spots_of(values).to(spots.dtype), spots, 4 * roundoff([values]), 0):
            return
        then, now = fresh.views()[0], (self._try(segment, held.views) or [None])[0]
        if then is not None and now is not None:
            then_spots, now_spots = (host.download(spots_of(own)) for own in (then, now))
            self.scene.emit(Rescaled(label, then_spots, now_spots, at_root))
