"""Runs the graph that dynamo captured eagerly, on the inputs and gradients of the compiled call.

It runs twice. The second run has its inputs moved by one rounding, and so shows how far two sound
results may be apart. The linear layers of the first are judged as those of an eager model are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from bitproof.audit.capture import graph, host, internals, sampling, taps
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Backward, Law, Scene, modes
from bitproof.audit.capture.laws.applying import Gradients
from bitproof.audit.capture.laws.modes import Autocast
from bitproof.audit.capture.laws.replay import (
    Interpreter,
    Stage,
    Unrepeatable,
    Watch,
    is_repeatable,
    label_of,
    layers_of,
    may_quantize,
)
from bitproof.audit.events import Array, Unread
from bitproof.audit.events.laws import Replayed, Threefold


@dataclass(eq=False)
class _Call:
    module: fx.GraphModule
    label: str
    unread: Callable[[str], Unread]  # given why it cannot be run again
    kept: list[Any]  # the parameters, and copies of all else
    autocast: Autocast
    outputs: dict[int, Array] = field(default_factory=dict)  # sums with random signs, by position
    dy: dict[int, Tensor] = field(default_factory=dict)
    edges: dict[int, list[int]] = field(default_factory=dict)  # of the compiled node, by input


class Compiled(Law):
    def __init__(self, scene: Scene, stage: Stage) -> None:
        super().__init__(scene)
        self._stage = stage
        self._has_graphs = False

    def backward(self, begun: Backward) -> None:
        if not self._has_graphs and any(map(graph.is_compiled, begun.nodes)):
            self.scene.emit(Unread("compiled", "(model)", "it was compiled before the audit began"))

    def calling(
        self, module: fx.GraphModule, args: Sequence[Any], autocast: Autocast
    ) -> Callable[[Any], None] | None:
        self._has_graphs = True
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not (internals.run_records_graph() and any(own.requires_grad for own in tensors)):
            return None
        if self.scene.turn((id(module), internals.in_backward())) is None:
            return None
        label = label_of(tensors, self._stage) or self.scene.visit().label
        unread = partial(
            Unread, "compiled", label, hides_scales=may_quantize(module, tensors, self._stage)
        )
        if not all(map(is_repeatable, tensors)):
            self.scene.emit(
                unread("it takes DTensors, or activations that are subclasses of Tensor")
            )
            return None
        # The graph may change its inputs, such as the history of a scale.
        kept = [
            a if not isinstance(a, Tensor) or isinstance(a, nn.Parameter) else _copy(a)
            for a in args
        ]
        call = _Call(module, label, unread, kept, autocast)
        return partial(self._returned, call, list(args), internals.next_node())

    def _returned(self, call: _Call, args: list[Any], start: int, result: Any) -> None:
        outputs = {i: own for i, own in enumerate(result or ()) if isinstance(own, Tensor)}
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        nodes = graph.nodes_of_call(outputs.values(), inputs, start)
        compiled = list(filter(graph.is_compiled, nodes))
        made = {i: own for i, own in outputs.items() if own.grad_fn in nodes}
        bases = [base for own in made.values() if (base := internals.base_of(own)) is not None]
        if not made:
            return None
        if len(compiled) != 1 or any(base is own for base in bases for own in made.values()):
            reason = "its outputs do not come from one compiled backward pass"
            return self.scene.emit(call.unread(reason))
        hook = self.scene.guard.hook
        call.outputs = {i: found for i, own in outputs.items() if (found := _sums(own)) is not None}
        seen = set()
        for i, own in made.items():
            if (edge := (own.grad_fn, own.output_nr)) not in seen:
                seen.add(edge)
                own.grad_fn.register_prehook(hook(partial(_keep, call, i, own.output_nr)))  # type: ignore[union-attr]
        for at, edge in enumerate(compiled[0].next_functions):
            fed = (i for i, arg in enumerate(args) if isinstance(arg, Tensor) and _leads(edge, arg))
            if (place := next(fed, None)) is not None:
                call.edges.setdefault(place, []).append(at)
        compiled[0].register_hook(
            internals.eager(lambda dx, dy: self.scene.guard.outside(self._replay, call, dx, dy))
        )
        return None

    def _replay(self, call: _Call, grads: Gradients, _: Gradients) -> None:
        """This runs as the run's own code does, so that the watcher sees its layers."""
        kept, call.kept, dy, call.dy = call.kept, [], call.dy, {}
        if not (kept and dy):
            return
        watch = Watch(own for own in kept if isinstance(own, nn.Parameter))
        try:
            eager = self._run(call, kept, dy, watch, jitter=0)
            jittered = self._run(call, kept, dy, watch, jitter=watch.unit)
        except Exception as error:  # the graph is the user's code, and may raise anything
            reason = (
                str(error) if isinstance(error, Unrepeatable) else "its graph does not run eagerly"
            )
            self.scene.guard.call(self.scene.emit, call.unread(reason))
            return
        self.scene.guard.call(self._compare, call, kept, grads, (eager, jittered), watch)

    def _compare(
        self, call: _Call, kept: list[Any], grads: Gradients, runs: Any, watch: Watch
    ) -> None:
        if watch.is_random:
            reason = "it draws random numbers, and a compiler draws other ones"
            return self.scene.emit(Unread("compiled", call.label, reason))
        found = {("y", i): sums for i, sums in call.outputs.items()}
        for i, edges in call.edges.items():
            parts = [own for at in edges if (own := sampling.plain(grads[at])) is not None]
            if parts and (sums := _sums(sum(parts[1:], parts[0]))) is not None:
                found["dx", i] = sums
        compared = []
        for (role, i), sums in found.items():
            owner = self._stage.owner(kept[i]) if role == "dx" else None
            name = f"output {i + 1}" if role == "y" else f"the gradient of input {i + 1}"
            if all((role, i) in run for run in runs):
                name = f"the gradient of {owner[1]}" if owner else name
                compared.append(Threefold(name, sums, *(run[role, i] for run in runs)))
        return self.scene.emit(Replayed(call.label, tuple(compared), watch.unit))

    def _run(
        self, call: _Call, kept: list[Any], dy: dict[int, Tensor], watch: Watch, *, jitter: float
    ) -> dict[tuple[str, int], Array]:
        tensors = [own for own in kept if isinstance(own, Tensor)]
        if not all(map(is_repeatable, tensors)):
            raise Unrepeatable("its weights have been freed")
        args = [_stand_in(a, jitter, i) if isinstance(a, Tensor) else a for i, a in enumerate(kept)]
        with internals.unobserved():
            seeds = {i: _jittered(own, jitter, -1 - i) for i, own in dy.items()}
            aliases = {
                id(a): b for a, b in zip(kept, args, strict=True) if isinstance(a, nn.Parameter)
            }
            layers = {} if jitter else dict(layers_of(call.module, kept, self._stage))
        wanted = [i for i in call.edges if args[i].requires_grad]
        with (
            modes.same_random_state(tensors),
            torch.enable_grad(),
            self._stage.replaying(None if jitter else aliases),
            taps.observing(watch.observe),
        ):
            with call.autocast.again():
                outputs = Interpreter(call.module, layers, self._stage).run(*args)
            roots = [i for i in seeds if outputs[i].requires_grad]
            grads = torch.autograd.grad(
                [outputs[i] for i in roots],
                [args[i] for i in wanted],
                [seeds[i].view_as(outputs[i]) for i in roots],
                materialize_grads=True,
            )
        with internals.unobserved():
            results = {("y", i): outputs[i] for i in call.outputs}
            results |= {("dx", i): own for i, own in zip(wanted, grads, strict=True)}
            return {key: sums for key, own in results.items() if (sums := _sums(own)) is not None}


def _keep(call: _Call, position: int, slot: int, grads: Gradients) -> None:
    if (gradient := sampling.plain(grads[slot])) is not None and call.kept:
        call.dy[position] = gradient.clone()


def _leads(edge: tuple[Node, int], tensor: Tensor) -> bool:
    node, slot = edge
    if node is not None and graph.is_leaf(node):
        return node.variable is tensor
    return node is not None and node is tensor.grad_fn and slot == tensor.output_nr


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _stand_in(tensor: Tensor, jitter: float, seed: int) -> Tensor:
    """A parameter's own hooks must not run, so the replay gets another tensor in its memory."""
    own = tensor.detach()
    if sampling.has_memory(tensor):
        with internals.unobserved():
            own = _jittered(own, jitter, seed)
            own = own if isinstance(tensor, nn.Parameter) else own.clone()
    return own.requires_grad_(tensor.requires_grad)


def _jittered(tensor: Tensor, jitter: float, seed: int) -> Tensor:
    if not (jitter and tensor.is_floating_point() and tensor.itemsize > 1):
        return tensor
    generator = torch.Generator(tensor.device).manual_seed(seed % 2**32)
    drawn = torch.rand(tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32)
    moved = (tensor * (1 + (4 * drawn - 2) * jitter)).to(tensor.dtype)
    return moved.where(moved.isfinite() & (tensor != tensor.round()), tensor)


def _sums(tensor: Any) -> Array | None:
    values = sampling.plain(tensor)
    if values is None or not values.numel():
        return None
    return host.download(values.flatten()) if values.numel() <= 64 else sampling.row_sums(values)
