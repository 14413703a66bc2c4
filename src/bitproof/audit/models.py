"""Finds the run's modules, and gives each module and parameter one name on every rank."""

import gc
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")
# What compiling, DDP, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(
    r"^((module|_forward_module)(\.|$))+|\b(_orig_mod|_(checkpoint|fsdp)_wrapped_module)(\.|$)"
)


def unwrapped_name(name: str) -> str:
    while name != (shorter := _WRAPPERS.sub("", name)):
        name = shorter
    return name.rstrip(".")


def live_types() -> set[type]:
    return set(map(type, gc.get_objects()))


def instances(kind: type[T]) -> list[T]:
    """`isinstance` would wake lazy proxies, so this looks at types alone."""
    objects = gc.get_objects()
    kinds = {found for found in set(map(type, objects)) if issubclass(found, kind)}
    return [item for item in objects if type(item) in kinds]


@dataclass
class Model:
    """A module that is part of no other. It gets its name when that is first needed."""

    kind: str
    prefix: str | None = None


@dataclass
class Place:
    module: "weakref.ref[nn.Module]"
    model: Model
    path: str


@dataclass
class Slot:
    """Where a parameter is registered."""

    place: Place
    attribute: str
    sharded: Any = None  # a weak reference to FSDP2's record of it

    def tensor(self) -> Tensor | None:
        """The parameter that an optimizer would hold: under FSDP2, the shard."""
        if self.sharded and (record := self.sharded()):
            return record.sharded_param
        module = self.place.module()
        return None if module is None else module._parameters.get(self.attribute)

    def gathered(self) -> Tensor | None:
        return getattr(self.sharded and self.sharded(), "_unsharded_param", None)


class Models:
    """It holds modules weakly. It holds no tensor weakly, since torch cannot swap such a one."""

    def __init__(self) -> None:
        self._places: dict[int, Place] = {}
        self._slots: dict[tuple[int, str], Slot] = {}
        self._by_tensor: dict[int, Slot] = {}
        self._kinds: Counter[str] = Counter()
        self._may_scan = True

    def new_step(self) -> None:
        self._may_scan = True

    def scan_once(self) -> None:
        """Compiled code calls no hook, so the modules may not have been met."""
        if not self._places:
            self._scan()

    def meet(self, module: nn.Module) -> None:
        """A scan takes a tenth of a second, so a step gets one. Later modules stand alone."""
        if self._place(module) is None:
            self._scan()
        if self._place(module) is None:
            self._add(module)

    def name(self, module: nn.Module) -> str:
        self.meet(module)
        place = self._places[id(module)]
        return self._prefixed(place, "") or type(module).__name__

    def slot(self, module: nn.Module, attribute: str) -> Slot | None:
        self.meet(module)
        return self._slots.get((id(module), attribute))

    def slot_of(self, tensor: Tensor, *, search: bool = False) -> Slot | None:
        slot = self._by_tensor.get(id(tensor))
        if slot and (slot.tensor() is tensor or slot.gathered() is tensor):
            return slot
        if search and self._scan():
            return self.slot_of(tensor)
        return None

    def slot_name(self, slot: Slot) -> str:
        return self._prefixed(slot.place, slot.attribute)

    def model_name(self, slot: Slot) -> str:
        return (slot.place.model.prefix or "").rstrip(".") or slot.place.model.kind

    def slots(self) -> Iterator[tuple[Slot, Tensor]]:
        """Each parameter once, in the order of its model."""
        seen = set()
        for slot in self._slots.values():
            tensor = slot.tensor()
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                yield slot, tensor

    def refresh(self) -> None:
        """FSDP2 makes a gathered parameter on its first use."""
        self._by_tensor = {}
        for slot, tensor in self.slots():
            self._by_tensor[id(tensor)] = slot
            if (gathered := slot.gathered()) is not None:
                self._by_tensor[id(gathered)] = slot

    def _prefixed(self, place: Place, attribute: str) -> str:
        """The first model that the run uses has plain names, and later ones have a prefix."""
        model = place.model
        if model.prefix is None:
            self._kinds[model.kind] += 1
            first = self._kinds.total() == 1
            model.prefix = "" if first else f"{model.kind}{self._kinds[model.kind]}."
        return (model.prefix + ".".join(filter(None, (place.path, attribute)))).rstrip(".")

    def _place(self, module: nn.Module) -> Place | None:
        place = self._places.get(id(module))
        return place if place and place.module() is module else None

    def _scan(self) -> bool:
        if not self._may_scan:
            return False
        self._may_scan = False
        found = [module for module in instances(nn.Module) if "_modules" in vars(module)]
        children = {id(child) for module in found for child in module._modules.values()}
        tops = [module for module in found if id(module) not in children]
        for top in sorted(tops, key=lambda top: -sum(1 for _ in top.modules())):
            self._add(top)
        self.refresh()
        return True

    def _add(self, top: nn.Module) -> None:
        named = [(unwrapped_name(path), module) for path, module in top.named_modules()]
        known = next(filter(None, (self._place(module) for _, module in named)), None)
        inner = [module for path, module in named if not path][-1]
        model = known.model if known else Model(type(inner).__name__.removeprefix("FSDP"))
        for path, module in named:
            place = self._place(module) or Place(weakref.ref(module), model, path)
            self._places[id(module)] = place
            for attribute in module._parameters:
                slot = self._slots.get((id(module), attribute))
                if slot is None or slot.place is not place:
                    self._slots[id(module), attribute] = Slot(place, attribute)
        for _, module in named:
            for record in _sharded_parameters(module):
                info = record._module_info
                users = zip(info.shared_modules, info.shared_param_names, strict=True)
                for user, attribute in [(info.module, info.param_name), *users]:
                    if slot := self._slots.get((id(user), attribute)):
                        slot.sharded = weakref.ref(record)


def _sharded_parameters(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [record for group in groups if group for record in group.fsdp_params]
