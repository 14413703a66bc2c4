"""Carries directional derivatives beside a forward pass.

A tangent belongs to a storage, so views need no rule. It is never changed: a write in place makes a
new one, and so a reference keeps what a tensor's tangent once was.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bitproof.audit.capture import internals, sampling
from bitproof.audit.capture.laws import jvp
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.taps import Operation, tensors_in

T = TypeVar("T")
Directions = Sequence[Tensor | None]  # None for a direction in which the tensor is constant
_SMALL = 2**16  # elements. A tangent with fewer is never dropped to save memory
# Their results depend on the shape of their input, and not on its values.
_SHAPED = "_like", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"
# They overwrite their first argument without reading it.
OVERWRITING = {"aten::copy_", "aten::zero_", "aten::fill_", "aten::bernoulli_", "aten::normal_"}
OVERWRITING |= {"aten::uniform_"}


class Forgotten(NoDerivative):
    """A module kept a tensor that it did not return, and its tangent has been dropped."""


def inner(tensor: object) -> Tensor | None:
    """The plain tensor that operators will see for it. This waits for no collective."""
    if is_dtensor(tensor):
        return inner(internals.local_tensor(tensor))
    if hasattr(tensor, "trigger_wait"):
        return inner(tensor.elem)  # type: ignore[attr-defined]
    if not (isinstance(tensor, Tensor) and jvp.is_continuous(tensor)):
        return None
    return tensor if sampling.has_memory(tensor) else sampling.plain(tensor)


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in its storage, counted in real elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    is_complex: bool = False
    sign: int = 1  # -1 for a conjugated view

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        shape, strides, start = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        if not tensor.is_complex():
            return cls(shape, strides, start)
        doubled = (*(2 * stride for stride in strides), 1)
        return cls((*shape, 2), doubled, 2 * start, True, -1 if tensor.is_conj() else 1)

    @property
    def stop(self) -> int:
        spans = zip(self.shape, self.strides, strict=True)
        return self.start + 1 + sum((size - 1) * stride for size, stride in spans)

    def view(self, buffer: Tensor, origin: int) -> Tensor:
        start = int(buffer.storage_offset()) + self.start - origin
        view = buffer.as_strided(self.shape, self.strides, start)
        view = torch.view_as_complex(view) if self.is_complex else view
        return view if self.sign > 0 else view.conj()


@dataclass(eq=False)
class Tangent(Generic[T]):
    """Of the elements of a storage from `start` to `stop`."""

    start: int
    stop: int
    itemsize: int
    buffers: Callable[[], Directions] | None  # None once it has been dropped
    tag: T
    drawn: bool = False  # it is drawn anew from a seed, and so takes no memory
    read: bool = False  # an operator has used it


@dataclass(frozen=True)
class Held(Generic[T]):
    """The tangent that one tensor had when this was made."""

    tangent: Tangent[T]
    place: Place
    buffers: Callable[[], Directions] | None

    def views(self) -> Directions:
        if self.buffers is None:
            raise Forgotten("a module keeps a large tensor for later, and does not return it")
        origin = self.tangent.start
        return [None if b is None else self.place.view(b, origin) for b in self.buffers()]


@dataclass
class Tangents(Generic[T]):
    count: int  # of directions
    _stored: "WeakKeyDictionary[Any, list[Tangent[T]]]" = field(default_factory=WeakKeyDictionary)
    _recent: "list[WeakKeyDictionary[Any, Tangent[T]]]" = field(default_factory=list)

    def get(self, tensor: Tensor | None) -> Held[T] | None:
        if tensor is None or tensor.layout != torch.strided or not tensor.numel():
            return None
        if not (jvp.is_continuous(tensor) and (own := self._stored.get(tensor.untyped_storage()))):
            return None
        place, itemsize = Place.of(tensor), tensor.dtype.to_real().itemsize
        for tangent in own:
            if tangent.start <= place.start and place.stop <= tangent.stop:
                return (
                    Held(tangent, place, tangent.buffers) if tangent.itemsize == itemsize else None
                )
        return None

    def draw(self, tensor: Tensor, directions: Callable[[], Directions], tag: T) -> Held[T]:
        """`directions` gives the same each time. Other parts of a flat buffer keep theirs."""
        place = Place.of(tensor)

        def buffers() -> Directions:
            return [_laid_out(own, place, place.start, place.stop, None) for own in directions()]

        itemsize = tensor.dtype.to_real().itemsize
        tangent = Tangent(place.start, place.stop, itemsize, buffers, tag, drawn=True)
        own = self._stored.get(storage := tensor.untyped_storage(), [])
        others = [old for old in own if old.stop <= place.start or old.start >= place.stop]
        self._stored[storage] = [tangent, *others]
        return Held(tangent, place, buffers)

    def put(self, tensor: Tensor, directions: Directions, tag: T) -> None:
        """An operator has written this tensor, which may be a part of its storage."""
        if tensor.layout != torch.strided or not tensor.numel():
            return
        storage, place = tensor.untyped_storage(), Place.of(tensor)
        itemsize = tensor.dtype.to_real().itemsize
        size = storage.nbytes() // itemsize
        old: Directions = [None] * self.count
        start, stop = 0, size
        if not is_whole(tensor) and (held := self.get(tensor)):
            start, stop = held.tangent.start, held.tangent.stop
            old = Held(held.tangent, Place((stop - start,), (1,), start), held.buffers).views()
        buffers = [
            _laid_out(own, place, start, stop, was)
            for own, was in zip(directions, old, strict=True)
        ]
        if all(buffer is None for buffer in buffers):
            self._stored.pop(storage, None)
            return
        self._stored[storage] = [tangent := Tangent(start, stop, itemsize, lambda: buffers, tag)]
        if self._recent and size >= _SMALL:
            self._recent[-1][storage] = tangent

    def drop(self, tensor: Tensor) -> None:
        self._stored.pop(tensor.untyped_storage(), None)

    def enter(self) -> None:
        self._recent.append(WeakKeyDictionary())

    def leave(self, returned: Iterable[Tensor], *, forget: bool) -> None:
        """A module has returned. What else it made lives on for autograd alone."""
        made = self._recent.pop() if self._recent else WeakKeyDictionary()
        kept = {own.untyped_storage() for own in map(inner, returned) if own is not None}
        for storage, tangent in list(made.items()):
            if storage in kept and self._recent:
                self._recent[-1][storage] = tangent
            elif storage not in kept and forget:
                tangent.buffers = None

    def live(self, operation: Operation, is_live: Callable[[Tensor], bool]) -> dict[int, Held[T]]:
        """By their ids, the inputs whose tangents reach the operator's results."""
        if operation.is_view or operation.name.endswith(_SHAPED):
            return {}
        unread = [operation.given.get("out")]
        unread += [operation.given["self"]] if operation.name in OVERWRITING else []
        read = (t for t in operation.inputs if all(t is not other for other in unread))
        return {id(t): held for t in read if (held := self.get(t)) and is_live(t)}

    def carry(
        self, operation: Operation, live: dict[int, Held[T]], tag: T, *, straight_through: bool
    ) -> Callable[[Any], None]:
        """Returns what to do with the operator's result. Both may raise `NoDerivative`."""

        def compute(result: Any) -> list[list[Tensor | None]]:
            views = {key: held.views() for key, held in live.items()}
            found = []
            for k in range(self.count):
                given = {key: view for key, own in views.items() if (view := own[k]) is not None}
                own = given and jvp.of(operation, given, result, straight_through=straight_through)
                found.append(own or [])
            return found

        for held in live.values():
            held.tangent.read = True
        before = compute(None) if operation.written else None

        def then(result: Any) -> None:
            outputs = [*tensors_in(result), *operation.written]
            if not any(map(jvp.is_continuous, outputs)):
                return
            found = compute(result) if before is None else before
            for i, output in {id(t): (i, t) for i, t in enumerate(outputs)}.values():
                directions = [own[i] if i < len(own) else None for own in found]
                fitting = [
                    d if d is not None and d.shape == output.shape else None for d in directions
                ]
                if jvp.is_continuous(output):
                    self.put(output, fitting, tag)

        return then


def is_whole(tensor: Tensor) -> bool:
    """Whether it has each element of its storage once."""
    spans = zip(tensor.shape, tensor.stride(), strict=True)
    repeats = any(size > 1 and not stride for size, stride in spans)
    return not repeats and tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()


def _laid_out(
    direction: Tensor | None, place: Place, start: int, stop: int, old: Tensor | None
) -> Tensor | None:
    """A flat buffer that has `direction` where the storage has its tensor, and `old` elsewhere."""
    like = old if direction is None else direction
    if like is None:
        return None
    if direction is not None and direction.numel() == stop - start and not place.is_complex:
        same = direction.dtype == torch.float32 and direction.stride() == place.strides
        if same and direction.is_contiguous():
            return direction.view(-1)
    zeros = torch.zeros(stop - start, dtype=torch.float32, device=like.device)
    buffer = zeros if old is None else old.clone()
    view = place.view(buffer, start)
    view.zero_() if direction is None else view.copy_(direction)
    return buffer


def noise(like: Tensor, seed: int, count: int) -> Callable[[], Directions]:
    """Random directions for an activation. Each row moves in proportion to its own size."""
    values = torch.view_as_real(like.detach()) if like.is_complex() else like.detach()
    sizes = values.float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9).square()
    sizes = (sizes.mean(-1, keepdim=True) if values.ndim else sizes).sqrt()
    shape, device, is_complex = values.shape, like.device, like.is_complex()

    def draw() -> Directions:
        generator = torch.Generator(device).manual_seed(seed)
        drawn = torch.rand((count, *shape), generator=generator, device=device, dtype=torch.float32)
        drawn = drawn.sub_(0.5).mul_(sizes * 12**0.5)
        return list(torch.view_as_complex(drawn) if is_complex else drawn)

    return draw


def products(gradient: Tensor, directions: Directions) -> Tensor:
    """[2, directions]: each inner product with the gradient, and the sum of its terms' squares."""
    found = torch.zeros(2, len(directions), dtype=torch.float32, device=gradient.device)
    for k, direction in enumerate(directions):
        if direction is not None:
            terms = direction.conj() * gradient.detach().to(direction.device, direction.dtype)
            terms = terms.real if terms.is_complex() else terms
            found[0, k], found[1, k] = terms.sum(), torch.linalg.vector_norm(terms).square()
    return found
