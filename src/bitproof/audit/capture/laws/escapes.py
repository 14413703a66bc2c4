"""Notices a tensor that leaves reentrant checkpointing on the side, and goes on into the loss.

The checkpointed modules run with no graph, and only what they return gets one. A balance loss or
shared keys that they keep in an attribute so lose their gradient.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from bitproof.audit.capture import internals, sampling
from bitproof.audit.capture.laws import Backward, Law, Scene
from bitproof.audit.capture.laws.applying import Application, Following
from bitproof.audit.capture.laws.tangents import inner
from bitproof.audit.capture.taps import Operation, tensors_in
from bitproof.audit.events.laws import Escaped

_SUMMING = {"aten::add", "aten::add_"}


class Escapes(Law):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._running: Application | None = None
        # By storage, where it was computed: in the running Function, and in an earlier one.
        self._inside: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._left_behind: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def backward(self, begun: Backward) -> None:
        self._left_behind.clear()

    def applying(self, call: Application) -> Following | None:
        if self._running or call.is_compiled or internals.in_backward() or self.scene.replays():
            return None
        self._running = call
        given = [own for t in call.tensors if t.requires_grad and (own := inner(t)) is not None]
        self._inside = WeakKeyDictionary({own.untyped_storage(): "" for own in given})

        def ended() -> None:
            inside, self._inside, self._running = self._inside, WeakKeyDictionary(), None
            for own in map(inner, call.outputs):
                if own is not None:
                    inside.pop(own.untyped_storage(), None)
            if call.calls_modules:
                self._left_behind.update({key: label for key, label in inside.items() if label})

        return Following(None, ended)

    def observe(self, operation: Operation) -> Callable[[Any], None] | None:
        if not (self._running or self._left_behind) or operation.is_view or internals.in_backward():
            return None
        floats = [t for t in operation.inputs if t.is_floating_point() and sampling.has_memory(t)]
        is_live = any(t.untyped_storage() in self._inside for t in floats)
        is_live = is_live or (operation.records and any(t.requires_grad for t in floats))
        lost = [(t, own) for t in floats if (own := self._left_behind.get(t.untyped_storage()))]
        here = self.scene.visit().label
        for tensor, label in lost if is_live else ():
            is_loss = all(t.numel() == 1 for t in floats) and operation.name in _SUMMING
            # A vector of statistics may scale what has a gradient, and needs none itself.
            if is_loss or (tensor.ndim > 1 and label != here):
                self.scene.emit(Escaped(label, here))
        if operation.written or operation.name.endswith("_like") or "::new_" in operation.name:
            return None
        if is_live and self._running:
            return lambda result: self._mark(self._inside, result, here)
        is_passed_on = lost and not is_live and (operation.records or self._running)
        return (
            (lambda result: self._mark(self._left_behind, result, lost[0][1]))
            if is_passed_on
            else None
        )

    def _mark(self, table: "WeakKeyDictionary[Any, str]", result: Any, label: str) -> None:
        for own in tensors_in(result):
            if own.is_floating_point() and sampling.has_memory(own):
                table[own.untyped_storage()] = label
