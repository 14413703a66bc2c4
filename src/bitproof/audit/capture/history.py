"""Notices, while a model is being built, that a frozen or tied parameter is replaced by a copy.

By the first step that has left no trace: the copy is simply trainable, or simply its own.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from bitproof.audit.capture import internals, sampling
from bitproof.audit.capture.models import Slot
from bitproof.audit.capture.stacks import torchao
from bitproof.audit.capture.weights import Weights
from bitproof.audit.events import Event, Sample, Thawed, Tie


@dataclass
class _Spot:
    """A parameter's place. It moves along if its module is replaced."""

    module: "weakref.ref[nn.Module]"
    attribute: str

    def tensor(self) -> Tensor | None:
        module = self.module()
        return None if module is None else internals.own_parameters(module).get(self.attribute)


class History:
    def __init__(self) -> None:
        # Each with the values of the frozen parameter, and whether the new one has its very place.
        self._thawed: list[tuple[_Spot, Sample, bool]] = []
        self._ties: list[tuple[_Spot, _Spot]] = []
        self._assigned: list[_Spot] = []  # of those: the ones that have got another parameter
        self._by_id: dict[int, _Spot] = {}
        self._by_address: dict[int, _Spot] = {}

    def parameter_set(self, module: nn.Module, attribute: str, new: Tensor | None) -> None:
        """torch calls this before it registers a parameter."""
        if new is None or nn.parameter.is_lazy(new):
            return
        spot = _Spot(weakref.ref(module), attribute)
        self._assigned += [spot] * any(spot in tie for tie in self._ties)
        first = self._by_id.get(id(new))
        if first and first.tensor() is new and first != spot:
            self._ties.append((first, spot))
            return
        self._by_id[id(new)] = spot
        self._note(spot, spot.tensor(), new, same_place=True)
        if sampling.has_memory(new) and new.numel():
            other = self._by_address.get(new.data_ptr())
            old = other.tensor() if other else None
            if old is not None and sampling.has_memory(old) and old.data_ptr() == new.data_ptr():
                self._note(spot, old, new, same_place=True)
            self._by_address[new.data_ptr()] = spot

    def module_set(self, parent: nn.Module, name: str, new: nn.Module | None) -> None:
        """torch calls this before it registers a child."""
        old = internals.children(parent).get(name)
        if old is None or new is None or old is new:
            return
        before, now = internals.own_parameters(old), internals.own_parameters(new)
        for attribute, tensor in now.items():
            spot = _Spot(weakref.ref(new), attribute)
            self._note(spot, before.get(attribute), tensor, same_place=False)
        spots = [spot for spot, _, _ in self._thawed] + [spot for tie in self._ties for spot in tie]
        for spot in spots:
            if spot.module() is old and spot.attribute in now:
                spot.module = weakref.ref(new)
                self._assigned.append(spot)

    def events(self, weights: Weights) -> Iterator[Event]:
        """Call this before the first step. It covers the parameters that have got gradients."""
        models = weights.models
        trained = {id(tracked.tensor) for tracked in weights if tracked.is_pending}

        def slot_at(spot: _Spot) -> Slot | None:
            module = spot.module()
            slot = None if module is None else models.slot(module, spot.attribute)
            return slot if slot and id(slot.tensor()) in trained else None

        for spot, frozen, same_place in self._thawed:
            if (slot := slot_at(spot)) and (now := sampling.sample(slot.tensor())):
                yield Thawed(models.slot_name(slot), frozen, now, same_place)
        for tie in self._ties:
            first, second = map(slot_at, tie)
            if not (first and second and first is not second):
                continue
            a, b = first.tensor(), second.tensor()
            assert a is not None
            assert b is not None
            if first.place.model is second.place.model and a.shape == b.shape:
                yield Tie(
                    (models.slot_name(first), models.slot_name(second)),
                    (sampling.sample(a), sampling.sample(b)),
                    kept=a is b,
                    assigned=any(spot in self._assigned for spot in tie),
                    finding=torchao.UNTIES if any(map(torchao.is_wrapped, (a, b))) else None,
                )

    def _note(
        self, spot: _Spot, old: Tensor | None, new: Tensor | None, *, same_place: bool
    ) -> None:
        if old is None or new is None or old.requires_grad or not new.requires_grad:
            return
        if (values := sampling.sample(old)) and not nn.parameter.is_lazy(new):
            self._thawed += [(spot, values, same_place)] * (old.shape == new.shape)
