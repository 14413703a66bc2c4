"""Samples casts to 16 bits of what may be positions. bf16 has no odd number past 256."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import graph, host, internals, sampling, taps
from bitproof.audit.capture.laws import Backward, Law, Scene, Visit
from bitproof.audit.capture.taps import Operation
from bitproof.audit.events.laws import Narrowed

_NARROW = torch.bfloat16, torch.float16
# The last three cast an integer operand by themselves.
_CASTING = {"aten::_to_copy", "aten::copy_", "aten::arange", "aten::mul", "aten::div", "aten::add"}
_LAST = 32  # elements that are read


class Casts(Law):
    """It watches one forward pass, once a step has shown that the run compiles nothing.

    dynamo would compile again for a thread whose operators are tapped.
    """

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._steps = 0
        self._compiles = False
        self._seen: set[int] = set()  # models
        self._watching: tuple[Visit, ExitStack] | None = None

    def end_step(self) -> None:
        self._steps += 1

    def backward(self, begun: Backward) -> None:
        self._compiles |= any(map(graph.is_compiled, begun.nodes))

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        is_due = self._steps and id(module) not in self._seen and not internals.in_backward()
        if visit.is_outermost and is_due and not (self._watching or self._compiles):
            self._seen.add(id(module))
            self._watching = visit, ExitStack()
            self._watching[1].enter_context(taps.observing(self._observe))

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if self._watching and self._watching[0] is visit:
            self._watching[1].close()
            self._watching = None

    def _observe(self, operation: Operation) -> Callable[[Any], object] | None:
        if operation.name not in _CASTING:
            return None

        def then(result: Any) -> None:
            if getattr(result, "dtype", None) in _NARROW:
                self.scene.guard.call(partial(self._cast, operation, result))

        return then

    def _cast(self, operation: Operation, result: Tensor) -> None:
        visit, given = self.scene.visit(), operation.given
        if visit.is_linear or result.numel() < _LAST:
            return
        sources = [own for own in operation.inputs if own is not result and not own.requires_grad]
        if operation.name == "aten::arange" and given.get("step", 1) == 1:
            sources = [torch.arange(given["end"] - _LAST, given["end"], device="cpu")]
        elif "copy" not in operation.name:
            sources = [own for own in sources if not own.is_floating_point()]
        for source in filter(sampling.has_memory, sources):
            if source.numel() >= _LAST and source.itemsize > 2 and not source.is_complex():
                last = torch.arange(source.numel() - _LAST, source.numel(), device=source.device)
                values = host.download(torch.take(source, last))
                self.scene.emit(Narrowed(visit.label, values, sampling.element_of(result.dtype)))
