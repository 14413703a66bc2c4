"""Runs the forward pass of a compiled graph eagerly, just before the run calls it.

That shows its embeddings, attention and labels, which a compiler fuses away, and gives tangents
operators to follow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from bitproof.audit.capture import internals, taps
from bitproof.audit.capture.laws import Scene, modes
from bitproof.audit.capture.laws.leaks import Leaks
from bitproof.audit.capture.laws.modes import Autocast
from bitproof.audit.capture.laws.replay import (
    Interpreter,
    Stage,
    Watch,
    is_repeatable,
    label_of,
    layers_of,
)
from bitproof.audit.capture.laws.tokens import Tokens


@dataclass(frozen=True)
class _Plan:
    label: str
    shared: set[int]  # the ids of the inputs that are not copied
    layers: Any
    watch: Watch


class Preview:
    def __init__(self, scene: Scene, stage: Stage, tokens: Tokens, leaks: Leaks) -> None:
        self._scene, self._stage, self._tokens, self._leaks = scene, stage, tokens, leaks

    def run(
        self, module: fx.GraphModule, args: Sequence[Any], autocast: Autocast
    ) -> Callable[[Any], None] | None:
        """Returns what to do with the result of the compiled call."""
        if not (plan := self._scene.guard.call(self._plan, module, args)):
            return None
        try:
            own = [_stand_in(a, id(a) in plan.shared) if isinstance(a, Tensor) else a for a in args]
            with (
                modes.same_random_state(taps.tensors_in(args)),
                # The graph is needed for its shape alone, and checkpointing must not count it.
                torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
                self._stage.replaying(None),
                taps.observing(plan.watch.observe),
                autocast.again(),
            ):
                outputs = Interpreter(module, plan.layers, self).run(*own)
        except Exception:  # the graph is the user's code. `compiled` says why it cannot be repeated
            return None
        self._leaks.paused = True
        return partial(self._returned, plan.label, outputs)

    def enter(self, module: nn.Module, x: Tensor) -> None:
        self._scene.guard.call(self._leaks.enter_layer, module, x)

    def leave(self, module: nn.Module, x: Tensor, y: Tensor | None) -> None:
        self._scene.guard.call(self._leaks.leave_layer, module, y)

    def _plan(self, module: fx.GraphModule, args: Sequence[Any]) -> _Plan | None:
        tensors = taps.tensors_in(args)
        if internals.in_backward() or not all(map(is_repeatable, tensors)):
            return None
        has_ids = any(own.dtype in (torch.int32, torch.int64) for own in tensors)
        is_telling = internals.run_records_graph() and (has_ids or self._tokens.texts)
        is_sampled = is_telling and self._scene.turn(("preview", id(module))) is not None
        if not (is_sampled or self._leaks.is_following):
            return None
        names = (node.name for node in module.graph.find_nodes(op="placeholder"))
        self._leaks.given(dict(zip(names, args, strict=False)))
        # An activation keeps its memory, and with that its tangent. The graph may change a buffer.
        shared = {id(t): t for t in tensors if isinstance(t, nn.Parameter) or t.ndim > 1}
        label = label_of(tensors, self._stage) or self._scene.visit().label
        layers = dict(layers_of(module, list(args), self._stage))
        return _Plan(label, set(shared), layers, Watch(shared.values()))

    def _returned(self, label: str, eager: Sequence[Any], result: Any) -> None:
        self._leaks.paused = False
        both = zip(eager, result or (), strict=False)
        pairs = [(a, b) for a, b in both if isinstance(a, Tensor) and isinstance(b, Tensor)]
        for source, target in pairs:
            self._leaks.hand_over(source, target)
        self._leaks.returned(label, [target for _, target in pairs])
        self._tokens.returned(label, [target for _, target in pairs])


def _stand_in(tensor: Tensor, is_shared: bool) -> Tensor:
    own = tensor.detach()  # a wrapped weight needs its subclass for this
    with internals.unobserved():
        own = own if is_shared else own.clone()
    return own.requires_grad_(tensor.requires_grad)
