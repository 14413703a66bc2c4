"""Samples what modules take and return under activation checkpointing, in both of their runs."""

import zlib
from collections import Counter, defaultdict

import torch
from torch import Tensor, nn

from bitproof.audit.capture import internals, sampling
from bitproof.audit.capture.laws import Law, Scene, Visit
from bitproof.audit.events.laws import Computed, Diverged

_CALLS = 64  # of one module in a step, whose first runs are kept


class Recomputation(Law):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.new_step(0)

    def new_step(self, step: int) -> None:
        # All by the module's id.
        self._calls: Counter[int] = Counter()
        self._began: dict[int, int] = {}  # the random state
        self._draws: dict[int, list[tuple[int, int]]] = defaultdict(list)  # before and after
        self._arguments: dict[int, set[int]] = defaultdict(set)  # how many tensors it was given

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        if _is_checkpointed():
            self._calls[id(module)] += not internals.in_backward()
        if _is_checkpointed() and self._is_kept(module):
            self._began[id(module)] = _random_state()
            self._note(visit, module, inputs, "input")

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if (began := self._began.pop(key := id(module), None)) is None:
            return
        ended, draws = _random_state(), self._draws[key]
        is_repeated = any(began == before or ended == after for before, after in draws)
        if not internals.in_backward():
            draws += [(began, ended)] * (began != ended)
            self._arguments[key].add(len(inputs))
        elif outputs and len(inputs) not in self._arguments[key]:
            self.scene.emit(Diverged(visit.label, "it is given other arguments"))
        # torch ends the second run at the last tensor that it needs, such as a dropout's mask.
        elif not outputs and draws and began != ended and not is_repeated:
            self.scene.emit(Diverged(visit.label, "it draws other random numbers"))
        self._note(visit, module, outputs, "output")

    def _is_kept(self, module: nn.Module) -> bool:
        return 0 < self._calls[id(module)] <= _CALLS

    def _note(self, visit: Visit, module: nn.Module, tensors: list[Tensor], role: str) -> None:
        # Reading the result of a collective would wait for it.
        is_ready = tensors and not hasattr(tensors[0], "trigger_wait")
        values = sampling.local(tensors[0]) if is_ready else None
        if values is not None and values.ndim and values.numel():
            element = sampling.element_of(values.dtype)
            found = visit.label, id(module), role, sampling.row_sums(values), element
            self.scene.emit(Computed(*found, again=internals.in_backward()))


def _is_checkpointed() -> bool:
    return internals.in_backward() or internals.in_function() or internals.has_saved_tensor_hooks()


def _random_state() -> int:
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return zlib.crc32(torch.cat(states).numpy().tobytes())
