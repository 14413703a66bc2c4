"""Notices, while a model is being built, that a frozen or tied parameter is replaced by a copy.

By the first step that has left no trace: the copy is simply trainable, or simply its own.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from bitproof.audit.sampling import Array, has_memory, sample


@dataclass
class Spot:
    """A parameter's place. It moves along if its module is replaced."""

    module: "weakref.ref[nn.Module]"
    attribute: str

    def tensor(self) -> Tensor | None:
        module = self.module()
        return None if module is None else module._parameters.get(self.attribute)


@dataclass
class Thawed:
    spot: Spot
    values: Array  # of the frozen parameter. A new one with other values is no copy


class History:
    def __init__(self) -> None:
        self.thawed: list[Thawed] = []
        self.ties: list[tuple[Spot, Spot]] = []
        self._by_id: dict[int, Spot] = {}
        self._by_address: dict[int, Spot] = {}

    def parameter_set(self, module: nn.Module, attribute: str, new: Tensor | None) -> None:
        """torch calls this before it registers a parameter."""
        if new is None or nn.parameter.is_lazy(new):
            return
        spot = Spot(weakref.ref(module), attribute)
        first = self._by_id.get(id(new))
        if first and first.tensor() is new and first != spot:
            self.ties.append((first, spot))
            return
        self._by_id[id(new)] = spot
        self._note(spot, module._parameters.get(attribute), new, surely_a_copy=True)
        if has_memory(new) and new.numel():
            other = self._by_address.get(new.data_ptr())
            old = other.tensor() if other else None
            if old is not None and has_memory(old) and old.data_ptr() == new.data_ptr():
                self._note(spot, old, new, surely_a_copy=True)
            self._by_address[new.data_ptr()] = spot

    def module_set(self, parent: nn.Module, name: str, new: nn.Module | None) -> None:
        """torch calls this before it registers a child."""
        old = parent._modules.get(name)
        if old is None or new is None or old is new:
            return
        for attribute, tensor in new._parameters.items():
            spot = Spot(weakref.ref(new), attribute)
            self._note(spot, old._parameters.get(attribute), tensor, surely_a_copy=False)
        for spot in self._spots():
            if spot.module() is old and spot.attribute in new._parameters:
                spot.module = weakref.ref(new)

    def _note(
        self, spot: Spot, old: Tensor | None, new: Tensor | None, *, surely_a_copy: bool
    ) -> None:
        if old is None or new is None or old.requires_grad or not new.requires_grad:
            return
        values = sample(old) if old.shape == new.shape else None
        # A fresh layer's bias of zeros equals the frozen one's by chance.
        if values is not None and (surely_a_copy or np.unique(values).size > 1):
            self.thawed.append(Thawed(spot, values))

    def _spots(self) -> Iterator[Spot]:
        yield from (thawed.spot for thawed in self.thawed)
        yield from (spot for tie in self.ties for spot in tie)
