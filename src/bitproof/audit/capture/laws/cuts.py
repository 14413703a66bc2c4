"""The segments that `segments` cuts a graph into, and the directions that start at their edges."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bitproof.audit.capture import host, internals, sampling
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.laws.tangents import Directions, Held
from bitproof.audit.capture.sampling import Part

DIRECTIONS = 2


@dataclass(eq=False)
class Segment:
    path: list[str] | None = None  # of the module that holds all of its operators
    beside: list[str] = field(default_factory=list)  # where it began, in case it has none
    order: int = 0  # of its last operator
    unit: float = 0.0
    terms: list[Tensor] = field(default_factory=list)
    signs: list[int] = field(default_factory=list)
    lost: str | None = None  # why it cannot be judged
    incomplete: str | None = None  # why terms may be missing, so that only a balance shows anything
    began: "tuple[Tensor, Held[Segment]] | None" = None  # a sample of its last cut, and that
    merged: "Segment | None" = None

    @property
    def whole(self) -> "Segment":
        own = self
        while own.merged:
            own = own.merged
        self.merged = own if own is not self else None
        return own

    def absorb(self, other: "Segment") -> None:
        if other is not self:
            self.ran_in(other.path)
            self.unit, self.began = max(self.unit, other.unit), self.began or other.began
            self.terms, self.signs = self.terms + other.terms, self.signs + other.signs
            self.lost, self.incomplete = (
                self.lost or other.lost,
                self.incomplete or other.incomplete,
            )
            other.merged, other.terms, other.began = self, [], None

    def ran_in(self, path: list[str] | None) -> None:
        if path is not None:
            own = path if self.path is None else self.path
            pairs = zip(own, path, strict=False)
            self.path = own[: next((i for i, (a, b) in enumerate(pairs) if a != b), len(path))]


@dataclass(frozen=True)
class Leaf:
    tensor: Tensor
    directions: Callable[[Part | None], Directions]  # for a part of it
    segment: Segment


class Kept:
    """A tangent that waits for its gradient. The graph may outlive its use by a whole step."""

    def __init__(self, held: Held[Segment] | None) -> None:
        self.segment = held.tangent.tag if held else None
        self._held = held

    def take(self) -> Directions:
        held, self._held = self._held, self._held if internals.keeps_graph() else None
        if held is None:
            raise NoDerivative("its graph is used again")
        return held.views()


def spots_of(values: Tensor) -> Tensor:
    return torch.take(values.detach(), sampling.lines_on(values.device, values.numel(), 64))


def digest_of(values: Tensor) -> int:
    spots = spots_of(values)
    spots = torch.view_as_real(spots) if spots.is_complex() else spots
    total = values.detach().sum(dtype=torch.complex64 if values.is_complex() else torch.float32)
    found = host.download(spots), host.download(total)
    host.wait()
    return zlib.crc32(b"".join(own.tobytes() for own in found))


def signs_for(
    shape: tuple[int, ...], device: torch.device, step: int, part: Part | None
) -> Directions:
    """Directions of rank one for a weight. They depend on its shape alone, so all ranks agree."""
    length, width = sampling.as_matrix(shape)
    rows, columns = (sampling.signs(n, 2 * step + i, device) for i, n in enumerate((length, width)))
    size = (width if len(shape) > 1 else 8) ** -0.5
    found = [torch.outer(rows[:, k] * size, columns[:, k]).view(shape) for k in range(DIRECTIONS)]
    for dim, held in enumerate(part.indices or () if part else ()):
        if held is not None:
            index = torch.tensor(list(held), dtype=torch.long, device=device)
            found = [own.index_select(dim, index) for own in found]
    return found
