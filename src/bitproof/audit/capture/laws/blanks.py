"""Follows the memory that `to_empty` gave a model, until the first forward pass reads it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import host, internals, sampling, taps
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.laws import Law, Scene, Visit
from bitproof.audit.capture.laws.tangents import OVERWRITING, inner
from bitproof.audit.capture.taps import Operation, tensors_in
from bitproof.audit.events import Array
from bitproof.audit.events.laws import Blank

_PATIENCE = 1024  # operators for each tensor. A process that runs more is not about to train
_MULTIPLYING = {"aten::mul", "aten::mm", "aten::bmm", "aten::div", "aten::polar"}
_CASTING = {"aten::_to_copy", "aten::clone"}


@dataclass
class _Spot:
    module: "weakref.ref[nn.Module]"
    name: str
    address: int
    values: Array
    filled: bool = False


class Emptied:
    """It starts before there is a recorder, since models are built before their optimizers."""

    def __init__(self, guard: Guard) -> None:
        self.spots: dict[int, _Spot] = {}  # by the address of the storage
        self._guard = guard
        self._listening: ExitStack | None = None
        self._patience = 0

    def emptied(self, model: nn.Module) -> None:
        for module in model.modules():
            for name, values in _tensors_of(module):
                address = values.untyped_storage().data_ptr()
                self.spots[address] = _Spot(weakref.ref(module), name, address, _some(values))
        self._patience = _PATIENCE * len(self.spots)
        if self.spots and not self._listening:
            self._listening = ExitStack()
            self._listening.enter_context(taps.observing(self._guard.hook(self._filling)))

    def take(self) -> list[_Spot]:
        spots, self.spots = self.spots, {}
        if self._listening:
            self._listening.close()
            self._listening = None
        return list(spots.values())

    def _filling(self, operation: Operation) -> None:
        """A write may leave fresh memory as it was. Through `data` it leaves no other trace."""
        for target in filter(sampling.has_memory, operation.written):
            if spot := self.spots.get(target.untyped_storage().data_ptr()):
                spot.filled = True
        self._patience -= 1
        if self._patience < 0:
            self.take()


class Blanks(Law):
    def __init__(self, scene: Scene, emptied: Emptied, name: Callable[[nn.Module], str]) -> None:
        super().__init__(scene)
        self._emptied, self._name = emptied, name
        # By storage: the tensor's name, and whether something has filled it with zeros.
        self._suspects: weakref.WeakKeyDictionary[Any, tuple[str, bool]] = (
            weakref.WeakKeyDictionary()
        )
        self._watching: tuple[Visit, ExitStack] | None = None

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        if not (visit.is_outermost and self._emptied.spots and internals.children(module)):
            return
        for spot in self._emptied.take():
            self._suspect(spot)
        if self._suspects:
            self._watching = visit, ExitStack()
            self._watching[1].enter_context(taps.observing(self.scene.listener(self._observe)))

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if self._watching and self._watching[0] is visit:
            self._watching[1].close()
            self._watching = None
            self._suspects.clear()

    def _suspect(self, spot: _Spot) -> None:
        module = spot.module()
        values = None if module is None else dict(_tensors_of(module)).get(spot.name)
        if module is None or values is None or values.untyped_storage().data_ptr() != spot.address:
            return
        now = _some(values)
        host.wait()
        is_blank = (
            not (spot.filled or internals.version_of(values))
            and now.tobytes() == spot.values.tobytes()
        )
        # No checkpoint holds such a buffer, so code must have computed it.
        is_computed = spot.name in internals.own_buffers(module) and not internals.is_saved(
            module, spot.name
        )
        if is_blank or (is_computed and values.numel() > 1 and not values.any()):
            name = f"{self._name(module)}.{spot.name}"
            self._suspects[values.untyped_storage()] = name, not is_blank

    def _observe(self, operation: Operation) -> Callable[[Any], None] | None:
        if operation.is_view or operation.name.endswith("_like") or "::new_" in operation.name:
            return None
        overwritten = operation.written if operation.name in OVERWRITING else []
        read = [t for t in operation.inputs if all(t is not other for other in overwritten)]
        found = [
            own
            for t in read
            if sampling.has_memory(t) and (own := self._suspects.get(t.untyped_storage()))
        ]
        for tensor in filter(sampling.has_memory, operation.written):
            self._suspects.pop(tensor.untyped_storage(), None)
        if found and operation.name in _CASTING:
            return lambda result: self._suspects.update(
                {t.untyped_storage(): found[0] for t in tensors_in(result)}
            )
        for name, is_zeroed in found:
            if not is_zeroed or operation.name in _MULTIPLYING:
                self.scene.emit(Blank(name, is_zeroed))
        return None


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (internals.own_parameters(module) | internals.own_buffers(module)).items():
        values = tensor if sampling.has_memory(tensor) else inner(tensor)
        if values is not None and values.numel() and values.is_contiguous():
            yield name, values


def _some(values: Tensor) -> Array:
    raw = values.detach().reshape(-1).view(torch.uint8)
    return host.download(raw[:: len(raw) // 256 | 1])
