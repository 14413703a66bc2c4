"""Samples what modules take and return under activation checkpointing, in both of their runs."""

from collections import Counter
from itertools import count

import torch
from torch import Tensor, nn

from bitproof.audit.capture import internals, sampling
from bitproof.audit.capture.laws import Law, Scene, Visit
from bitproof.audit.events.laws import Computed

_CALLS = 64  # of one module in a step, whose first runs are kept


class Recomputation(Law):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._calls: Counter[int] = Counter()
        self._numbers: dict[int, int] = {}
        self._next = count()

    def new_step(self, step: int) -> None:
        self._calls.clear()
        self._numbers.clear()

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        again, key = internals.in_backward(), id(module)
        if not (again or internals.in_function() or internals.has_saved_tensor_hooks()):
            return
        self._calls[key] += not again
        self._note(visit, module, inputs, "input")

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if internals.in_backward() or internals.in_function() or internals.has_saved_tensor_hooks():
            self._note(visit, module, [_summary(inputs)], "list of arguments")
            self._note(visit, module, outputs, "output")

    def _note(self, visit: Visit, module: nn.Module, tensors: list[Tensor], role: str) -> None:
        if not (tensors and 0 < self._calls[id(module)] <= _CALLS):
            return
        # Reading the result of a collective would wait for it.
        part = None if hasattr(tensors[0], "trigger_wait") else sampling.part_of(tensors[0])
        if part and part.values.ndim and part.values.numel():
            matrix = sampling.Part(
                values := part.values.flatten(0, -2) if part.values.ndim > 1 else part.values,
                tuple(values.shape),
            )
            number = self._numbers.setdefault(id(module), next(self._next))
            element = sampling.element_of(values.dtype)
            found = visit.label, number, role, matrix.projections(), element
            self.scene.emit(Computed(*found, again=internals.in_backward()))


def _summary(arguments: list[Tensor]) -> Tensor:
    """A hook that passed a tensor in the forward pass may be gone by the second run."""
    return torch.tensor([len(arguments) + 1.0], device="cpu")
