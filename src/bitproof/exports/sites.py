"""A linear map of the original, beside the tensors that the export stores for it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from bitproof.exports.rotations import Rotation
from bitproof.judge.check import Mismatch
from bitproof.judge.weights.coded import widened
from bitproof.oracle import Array
from bitproof.stored.checkpoint.config import Scheme
from bitproof.stored.checkpoint.export import Comparison, Export
from bitproof.stored.checkpoint.files import Stored
from bitproof.stored.checkpoint.matching import View


def on_device(values: Array, device: torch.device) -> Tensor:
    is_ready = values.dtype == np.float32 and values.flags.owndata
    return torch.from_numpy(values if is_ready else widened(np.asarray(values))).to(device)


@dataclass(frozen=True)
class Scale:
    """A static scale of activations."""

    key: str  # of its tensor, or of the one that is missing
    value: Tensor  # it decodes
    bits: int
    is_stored: bool = True


@dataclass(eq=False)
class Piece:
    """The rows of a site that one stored tensor holds, such as the gate half of a fused expert."""

    view: View
    rows: slice
    stored: Tensor | None  # decoded. None if the tensor is broken
    comparison: Comparison  # with the original's own values
    input_scale: Scale | None
    # What the tensor would be if it were not quantized, once `twin` has found that.
    twin: Tensor | None = None
    baseline: Tensor | None = None  # that, rounded plainly

    @property
    def key(self) -> str:
        return self.view.entry.stored.key

    @property
    def mark(self) -> str:
        return self.key + self.view.where

    @property
    def scheme(self) -> Scheme | None:
        return self.view.entry.scheme if self.view.entry.quantized else None


@dataclass(eq=False)
class Site:
    weight: Tensor  # the original's, as [N, K]
    pieces: list[Piece]
    bias_key: str | None = None  # the export's, if the bias has changed
    # What a server does to the input, in this order, and to the output.
    factors: Tensor | None = None
    before: Rotation | None = None
    after: Rotation | None = None
    calls: list[tuple[Tensor, Tensor | None, Tensor]] = field(default_factory=list)  # x, bias, y

    def prepared(self, x: Tensor) -> Tensor:
        x = x if self.factors is None else x * self.factors
        return self.before(x) if self.before else x

    def absorbed(self, weight: Tensor) -> Tensor:
        """The weight that gives the same output as this one, from a prepared input."""
        weight = weight if self.factors is None else weight / self.factors
        return self.before.reader(weight) if self.before else weight


class Extras:
    """Finds the tensors that an exporter adds for a module, and notes which have been used."""

    def __init__(self, export: Export, device: torch.device) -> None:
        self.used: set[str] = set()
        self.device = device
        self._export = export

    def site(self, weight: Tensor, views: list[View]) -> Site:
        pieces, start = [], 0
        for view in views:
            rows = slice(start, start := start + view.shape[0])
            try:
                stored = on_device(view.values(), self.device)
            except Mismatch:  # its own case reports that
                stored = None
            stored = stored if stored is not None and stored.isfinite().all() else None
            pieces.append(
                Piece(view, rows, stored, self._export.compare(view), self._input_scale(view))
            )
        module, site = views[0].entry.module, Site(weight, pieces)
        if found := self._export.model.beside(module, "pre_quant_scale"):
            site.factors = self._read(found).flatten()
            self.used |= {f"{view.entry.module}.pre_quant_scale" for view in views}
        if "router" not in module and not module.endswith(".gate"):  # those are no nn.Linear
            site.before = self.rotation(module, "input", weight.shape[1])
            site.after = self.rotation(module, "output", len(weight))
        return site

    def rotation(self, module: str, location: str, size: int) -> Rotation | None:
        """One that a server applies as it runs."""
        total = None
        for transform, stored in self._export.model.transforms_at(module, location, size):
            self.used |= {stored.key, permutation := stored.key.removesuffix("weight") + "perm"}
            matrix = self._read(stored)
            if transform.is_hadamard:
                if order := self._export.model.added.get(permutation):
                    matrix = matrix[(indices := self._read(order).long())][:, indices]
                matrix = (matrix.T if transform.inverse else matrix) / len(matrix) ** 0.5
            total = matrix if total is None else total @ matrix
        return None if total is None else Rotation.of(total)

    def cache_scale(self, attention: str, letter: str) -> Scale | None:
        """`letter` is q, k or v. Where a declared scale is missing, a server takes 1."""
        if found := self._export.model.cache_scale(attention, letter):
            is_fp8 = letter == "q" or self._export.quantization.static_cache
            return Scale(found.key, self._read(found).view(-1, 1, 1), 8) if is_fp8 else None
        if letter != "q" and self._export.quantization.static_cache:
            return Scale(
                f"{attention}.{letter}_scale", torch.ones((), device=self.device), 8, False
            )
        return None

    def _input_scale(self, view: View) -> Scale | None:
        scheme, found = view.entry.scheme, self._export.model.input_scale(view.entry)
        if not (found and scheme and scheme.input_bits and view.entry.quantized):
            return None
        value = self._read(found).flatten()
        if view.expert is not None and len(value) == view.entry.shape[0]:
            value = value[view.expert, None]
        if len(value) != 1:
            return None
        value = 1 / value if found.key.endswith("_global_scale") else value
        return Scale(found.key, value[0], scheme.input_bits)

    def _read(self, stored: Stored) -> Tensor:
        return stored.tensor().to(self.device, torch.float32, copy=True)
