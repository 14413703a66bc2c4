"""The weights that the watched steps have touched, and the layout of each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor, nn

from bitproof.audit.capture import sampling
from bitproof.audit.capture.models import Models, Slot
from bitproof.audit.capture.sampling import Part
from bitproof.audit.capture.stacks import Span, deepspeed, transformer_engine
from bitproof.audit.events import Sample
from bitproof.audit.layout import Master, Weight


@dataclass(frozen=True)
class Link:
    """Ties a weight to the tensor that an optimizer steps for it."""

    master: Tensor
    span: Span | None = None  # None if the master has the weight's own shape
    source: Master = "inferred"

    def cut(self, values: Tensor) -> Tensor:
        """The weight's elements in the master, or in a tensor like it."""
        return values if self.span is None else values.flatten()[self.span.at :][: self.span.size]

    def part(self, tensor: Tensor | None, shape: tuple[int, ...]) -> Part | None:
        """The same, as a part of the whole weight."""
        if self.span is None:
            return values_of(tensor)[0]
        values = sampling.plain(tensor)
        return None if values is None else Part(self.cut(values), shape, start=self.span.start)


def values_of(weight: Tensor | None) -> tuple[Part | None, str]:
    """What this rank keeps of a parameter, and the format of that."""
    if weight is None:
        return None, ""
    if transformer_engine.is_quantized(weight) and (found := transformer_engine.decoded(weight)):
        return sampling.part_of(found[0]), found[1]
    read = deepspeed.partition if deepspeed.is_partitioned(weight) else sampling.part_of
    return read(weight), sampling.element_of(weight.dtype)


@dataclass(eq=False)
class Tracked:
    tensor: Tensor  # under FSDP2, the shard
    slot: Slot | None
    number: int  # names it, if it is in no module
    link: Link | None = None
    elsewhere: bool = False  # a stack has declared that only other ranks step it
    # These two are set from its first gradient until an optimizer takes that.
    turn: int | None = None
    terms: list[Sample] = field(default_factory=list)  # the first few, to find its master by
    read: Sample | None = None  # in a forward pass, if it is gathered only while its module runs

    @property
    def is_pending(self) -> bool:
        return self.turn is not None

    @property
    def is_declared(self) -> bool:
        """Whether a stack steps it. ZeRO-3's optimizer holds a tensor only while it steps that."""
        return self.elsewhere or bool(self.link and self.link.source == "declared")

    def taken(self) -> None:
        self.turn, self.terms, self.read = None, [], None


class Weights:
    """It keeps tensors alive, and so keeps their ids apart, until the watched steps end."""

    def __init__(self, models: Models) -> None:
        self.models = models
        self.step = 1
        self._tracked: dict[int, Tracked] = {}
        self._in_slots: dict[int, int] = {}  # the id of the tensor that each slot last had
        self._numbers = count()

    def __iter__(self) -> Iterator[Tracked]:
        return iter(list(self._tracked.values()))

    def knows(self, tensor: Tensor) -> bool:
        """A parameter in no known module may be one that FSDP2 has only just gathered."""
        is_bare = id(tensor) in self._tracked and not isinstance(tensor, nn.Parameter)
        return is_bare or self.models.slot_of(tensor) is not None

    def track(self, tensor: Tensor) -> Tracked:
        """`tensor` is a parameter, its gathered copy, or a tensor of an optimizer."""
        slot = self.models.slot_of(tensor)
        held = None if slot is None else slot.tensor()
        held = tensor if held is None else held
        if id(held) not in self._tracked:
            # The script may have put a new parameter in the place of one that an optimizer holds.
            old = self._tracked.get(self._in_slots.get(id(slot), 0))
            if old and old.slot is slot:
                old.slot, old.number = None, next(self._numbers)
            self._tracked[id(held)] = Tracked(held, slot, -1 if slot else next(self._numbers))
            self._in_slots |= {id(slot): id(held)} if slot else {}
        return self._tracked[id(held)]

    def turn(self, tracked: Tracked) -> int:
        """What moves a weight's sample. It stays the same until the weight's next step."""
        return self.step if tracked.turn is None else tracked.turn

    def name(self, tracked: Tracked) -> str:
        return self.models.slot_name(tracked.slot) if tracked.slot else f"parameter{tracked.number}"

    def layout(self, tracked: Tracked) -> Weight:
        slot, link = tracked.slot, tracked.link
        declarations = slot.declarations if slot else []
        is_gathered = any(own.gathered for own in declarations)
        return Weight(
            self.name(tracked),
            deepspeed.shape_of(tracked.tensor),
            self.models.model_name(slot) if slot else "",
            stacks=tuple(own.stack for own in declarations[:1]),
            leader=min((own.leader for own in declarations), default=None),
            exclusive=any(own.exclusive for own in declarations),
            gathered=is_gathered or deepspeed.is_partitioned(tracked.tensor),
            divisor=next((own.divisor for own in declarations if own.divisor), None),
            master=link.source if link else None,
        )

    def release_dead(self) -> None:
        """Let go of the parameters of a model that the script has deleted."""
        for key, tracked in list(self._tracked.items()):
            if tracked.slot and tracked.slot.place.module() is None:
                del self._tracked[key]
                self._tracked.pop(id(tracked.link and tracked.link.master), None)

    def forget(self) -> None:
        self._tracked.clear()
        self._in_slots.clear()
        self._numbers = count()
