"""Finds the run's modules, and gives each module and parameter one name on every rank."""

import gc
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import TypeVar

from torch import Tensor, nn

from bitproof.audit.capture import internals
from bitproof.audit.capture.stacks import (
    Declaration,
    Declarations,
    UnrecognisedError,
    ddp,
    deepspeed,
    dtensor,
    fsdp2,
    megatron,
)

T = TypeVar("T")
# Where several declare the same fact about a parameter, the first counts.
ADAPTERS = megatron, deepspeed, fsdp2, ddp, dtensor
# What compiling, DDP, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(
    r"^((module|_forward_module)(\.|$))+|\b(_orig_mod|_(checkpoint|fsdp)_wrapped_module)(\.|$)"
)


def unwrapped_name(name: str) -> str:
    while name != (shorter := _WRAPPERS.sub("", name)):
        name = shorter
    return name.rstrip(".")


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
    declarations: list[Declaration] = field(default_factory=list)

    def tensor(self) -> Tensor | None:
        """The parameter that an optimizer would hold: under FSDP2, the shard."""
        for declaration in self.declarations:
            if declaration.held and (held := declaration.held()) is not None:
                return held
        module = self.place.module()
        return None if module is None else internals.own_parameters(module).get(self.attribute)

    def gathered(self) -> Tensor | None:
        return next((own.gathered() for own in self.declarations if own.gathered), None)


class Models:
    """It holds modules weakly. It holds no tensor weakly, since torch cannot swap such a one."""

    def __init__(self) -> None:
        self.unrecognised: dict[str, str] = {}  # the libraries in use whose adapter failed, and why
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

    def register(self, module: nn.Module) -> None:
        """A scan takes a tenth of a second, so a step gets one. Later modules stand alone."""
        if self._place(module) is None:
            self._scan()
        if self._place(module) is None:
            self._add(module)
            self.refresh()

    def name(self, module: nn.Module) -> str:
        self.register(module)
        return self._prefixed(self._places[id(module)], "") or _kind(module)

    def name_if_known(self, module: nn.Module) -> str | None:
        """A loss or a transform gets no name here, since it would take the first model's."""
        place = self._place(module)
        return self.name(module) if place and place.model.prefix is not None else None

    def slot(self, module: nn.Module, attribute: str) -> Slot | None:
        self.register(module)
        return self._slots.get((id(module), attribute))

    def slot_of(self, tensor: Tensor) -> Slot | None:
        slot = self._by_tensor.get(id(tensor))
        return slot if slot and (slot.tensor() is tensor or slot.gathered() is tensor) else None

    def search(self) -> None:
        """Some parameter is unknown: a model may be new, or may have been converted or sharded."""
        if not self._scan():
            self.refresh()

    def slot_name(self, slot: Slot) -> str:
        own = self._prefixed(slot.place, slot.attribute)
        return next((found.name for found in slot.declarations if found.name), own)

    def model_name(self, slot: Slot) -> str:
        return (slot.place.model.prefix or "").rstrip(".") or slot.place.model.kind

    def is_in_use(self, slot: Slot) -> bool:
        """Whether its model has run. Until one has been seen to run, any may have."""
        return slot.place.model.prefix is not None or not self._kinds

    def slots(self) -> Iterator[tuple[Slot, Tensor]]:
        """Each parameter once, in the order of its model."""
        seen = set()
        for slot in self._slots.values():
            tensor = slot.tensor()
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                yield slot, tensor

    def refresh(self) -> None:
        """Ask the adapters anew. FSDP2 makes a gathered parameter on its first use."""
        self._places = {key: p for key, p in self._places.items() if p.module() is not None}
        self._slots = {key: s for key, s in self._slots.items() if s.place.module() is not None}
        modules = [m for place in self._places.values() if (m := place.module()) is not None]
        for module in modules:
            for attribute in internals.own_parameters(module):
                slot = Slot(self._places[id(module)], attribute)
                self._slots.setdefault((id(module), attribute), slot).declarations = []
        for owner, attribute, found in self._declarations(modules):
            if (id(owner), attribute) in self._slots:
                self._slots[id(owner), attribute].declarations.append(found)
        self._by_tensor = {}
        for slot, tensor in self.slots():
            self._by_tensor[id(tensor)] = slot
            if (gathered := slot.gathered()) is not None:
                self._by_tensor[id(gathered)] = slot

    def _declarations(self, modules: list[nn.Module]) -> Declarations:
        for adapter, module in product(ADAPTERS, modules):
            try:
                yield from list(adapter.declarations(module))
            except UnrecognisedError as error:
                self.unrecognised[error.package] = str(error)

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
        self.refresh()
        found = [module for module in instances(nn.Module) if internals.is_built(module)]
        children = {id(child) for module in found for child in internals.children(module).values()}
        tops = [module for module in found if id(module) not in children]
        for top in sorted(tops, key=lambda top: -sum(1 for _ in top.modules())):
            self._add(top)
        self.refresh()
        return True

    def _add(self, top: nn.Module) -> None:
        named = [(unwrapped_name(path), module) for path, module in _numbered(top)]
        known = next(filter(None, (self._place(module) for _, module in named)), None)
        inner = [module for path, module in named if not path][-1]
        model = known.model if known else Model(_kind(inner))
        for path, module in named:
            if self._place(module) is None:
                self._places[id(module)] = Place(weakref.ref(module), model, path)


def _numbered(top: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but a layer of a pipeline has its number in the whole model."""
    paths = {"": ""}
    for path, module in top.named_modules():
        parent, _, last = path.rpartition(".")
        number = megatron.number_of(module) if last.isdecimal() else None
        paths[path] = f"{paths.get(parent, parent)}.{last if number is None else number}".strip(".")
        yield paths[path], module


def _kind(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")
