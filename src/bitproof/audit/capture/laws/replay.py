"""Runs a graph that dynamo captured node by node, and finds its linear layers."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn

from bitproof.audit.capture import linear, sampling
from bitproof.audit.capture.laws.opacity import roundoff
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.taps import Operation


class Listener(Protocol):
    """It is told where each linear layer begins and ends."""

    def enter(self, module: nn.Module, x: Tensor) -> None: ...

    def leave(self, module: nn.Module, x: Tensor, y: Tensor | None) -> None: ...


class Stage(Listener, Protocol):
    """The watcher, as a replay needs it."""

    def owner(self, weight: Tensor) -> tuple[nn.Module, str] | None:
        """The module that has this parameter, and the parameter's name in the model."""

    def replaying(self, aliases: dict[int, Tensor] | None) -> AbstractContextManager[None]:
        """`aliases` stand in for weights, by their ids. No GEMM is sampled."""


class Unrepeatable(Exception):
    pass


def captured(module: fx.GraphModule) -> fx.GraphModule | None:
    """A copy, since a backend may rewrite the graph that it is given. No error reaches dynamo."""
    try:
        return fx.GraphModule(module, copy.deepcopy(module.graph))
    except Exception:
        return None


def is_repeatable(tensor: Tensor) -> bool:
    """Whether a replay can take this input. A weight may be wrapped, as gathered FP8 codes are."""
    parts = _parts(tensor) if isinstance(tensor, nn.Parameter) else [tensor]
    return all(map(sampling.has_memory, parts))


def _parts(tensor: Any) -> list[Tensor]:
    if is_dtensor(tensor) or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for own in inner if isinstance(own, Tensor) for part in _parts(own)]


class Watch:
    """Stops a replay before it does what the run could notice."""

    def __init__(self, shared: Iterable[Tensor]) -> None:
        """`shared` are the inputs that are no copies."""
        self.unit = 0.0
        self.is_random = False
        self._weights = {part.untyped_storage() for own in shared for part in _parts(own)}

    def observe(self, operation: Operation) -> None:
        if operation.is_collective:
            raise Unrepeatable("it has collectives")
        written = (own for own in operation.written if own.layout == torch.strided)
        if operation.given.get("generator") or any(
            t.untyped_storage() in self._weights for t in written
        ):
            raise Unrepeatable("it changes its inputs or a generator")
        self.is_random |= operation.is_random
        self.unit = max(self.unit, roundoff(own for own in operation.inputs if own.itemsize > 1))


@dataclass(frozen=True)
class _Layer:
    module: nn.Module
    x: fx.Node
    y: fx.Node


class Interpreter(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, layers: dict[fx.Node, _Layer], stage: Listener
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._layers, self._stage = layers, stage
        self._running: tuple[_Layer, Tensor] | None = None

    def run_node(self, n: fx.Node) -> Any:
        if (layer := self._layers.get(n)) and not self._running:
            self._running = layer, self.env[layer.x]
            self._stage.enter(layer.module, self._running[1])
        result = None
        try:
            result = super().run_node(n)
        except Exception:
            self._leave(None)
            raise
        if self._running and self._running[0].y is n:
            self._leave(result)
        return result

    def _leave(self, y: Tensor | None) -> None:
        running, self._running = self._running, None
        if running:
            self._stage.leave(running[0].module, running[1], y)


def layers_of(
    module: fx.GraphModule, args: list[Any], stage: Stage
) -> Iterator[tuple[fx.Node, _Layer]]:
    """Each call of a module that has a matrix, one input and one output, by its first node."""
    given = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=False))
    calls: dict[str, list[fx.Node]] = {}
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output", "get_attr"):
            calls.setdefault(next(reversed(node.meta.get("nn_module_stack") or [""])), []).append(
                node
            )
    for nodes in calls.values():
        inside = set(nodes)
        taken = list(
            dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
        )
        weights = [given[n] for n in taken if isinstance(given.get(n), nn.Parameter)]
        owner = next((stage.owner(own) for own in weights if own.ndim == 2), None)
        if not owner:
            continue
        held = {id(own) for own in (*owner[0].parameters(), *owner[0].buffers())}
        activations = [n for n in taken if _is_activation(n) and id(given.get(n)) not in held]
        activations = [n for n in activations if _example(n).shape[-1] in weights[0].shape]
        returned = [n for n in nodes if _is_activation(n) and not inside.issuperset(n.users)]
        if len(activations) == len(returned) == 1 and activations[0] < nodes[0]:
            yield nodes[0], _Layer(owner[0], activations[0], returned[0])


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_activation(node: fx.Node) -> bool:
    return isinstance(own := _example(node), Tensor) and own.is_floating_point() and own.ndim > 1


def may_quantize(module: fx.GraphModule, tensors: list[Tensor], stage: Stage) -> bool:
    """Whether it has a value of 8 bits or less, or the weight of a layer that replaces torch's.

    torchao's casts are inside a Function that dynamo does not look into.
    """
    graphs = (own.graph for own in module.modules() if isinstance(own, fx.GraphModule))
    values = (_example(node) for graph in graphs for node in graph.nodes)
    owners = filter(None, (stage.owner(own) for own in tensors if isinstance(own, nn.Parameter)))
    return any(
        isinstance(own, Tensor) and own.is_floating_point() and own.itemsize == 1 for own in values
    ) or any(isinstance(own, nn.Linear) and not linear.is_stock(own) for own, _ in owners)


def label_of(tensors: list[Tensor], stage: Stage) -> str | None:
    """The module that holds all of a graph's weights."""
    owners = filter(None, (stage.owner(t) for t in tensors if isinstance(t, nn.Parameter)))
    paths = [name.split(".")[:-1] for _, name in owners]
    shared = (i for i, own in enumerate(zip(*paths, strict=False)) if len(set(own)) > 1)
    return ".".join(min(paths, key=len)[: next(shared, None)]) or "(model)" if paths else None
