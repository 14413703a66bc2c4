"""The tensors of one block, or of what lies outside the blocks, read from both models."""

from functools import cached_property

import torch
from torch import Tensor, nn

from bitproof.errors import CannotRun
from bitproof.exports.architecture import Architecture
from bitproof.exports.sites import Extras, Site, on_device
from bitproof.judge.check import Mismatch
from bitproof.stored.checkpoint.export import Export
from bitproof.stored.checkpoint.matching import Pair, pairs
from bitproof.stored.checkpoint.model import Model, canonical


class Part:
    def __init__(
        self,
        export: Export,
        architecture: Architecture,
        extras: Extras,
        keys: list[str],
        *,
        needs_all: bool,
    ) -> None:
        """`keys` are transformers' names. Unless it `needs_all`, one that is absent stays out."""
        self.export = export
        self.architecture = architecture
        self.extras = extras
        self._found: dict[str, list[Pair]] = {}
        for key in keys:
            if found := self._pairs(key, export.original):
                self._found[key] = found
            elif needs_all:
                raise CannotRun(f"the original has no {key} of the shape that its config gives")

    @cached_property
    def originals(self) -> dict[str, Tensor]:
        return {key: self._read(key, found) for key, found in self._found.items()}

    @cached_property
    def changed(self) -> dict[str, tuple[str, Tensor]]:
        """Of what is no linear map: each tensor that the export has changed, with its key there."""
        changed = {}
        for key in (key for key in self._found if not self._is_matrix(key)):
            found = self._pairs(key, self.export.model)
            views = [view for pair in found or () for view in pair.parts]
            if found and (moved := [v for v in views if not self.export.compare(v).is_plain]):
                try:
                    values = self._read(key, found)
                except Mismatch:  # its own case reports that
                    continue
                if values.isfinite().all():
                    changed[key] = moved[0].entry.stored.key, values
        return changed

    @property
    def vectors(self) -> dict[str, Tensor]:
        """What a block must hold of the export's. An embedding is judged apart."""
        return {
            key: values
            for key, (_, values) in self.changed.items()
            if not isinstance(self.architecture.owner(key), nn.Embedding)
        }

    @property
    def is_touched(self) -> bool:
        """Whether the export has done more to it than to copy it."""
        found = (pair for key in self._found for pair in self._pairs(key, self.export.model) or ())
        views = (view for pair in found for view in pair.parts)
        return any(v.entry.quantized or not self.export.compare(v).is_plain for v in views)

    def sites(self) -> dict[int, Site]:
        """By the address of their weights. One that the export lacks is left as it was."""
        sites = {}
        for key in filter(self._is_matrix, self._found):
            entry = self.architecture.layout.entries[canonical(key)]
            whole = self.originals[key].mT if entry.turned else self.originals[key]
            for pair in self._pairs(key, self.export.model) or ():
                weight = whole if pair.own.expert is None else whole[pair.own.expert]
                site = sites[weight.data_ptr()] = self.extras.site(weight, pair.parts)
                if bias := self.changed.get(key.removesuffix("weight") + "bias"):
                    site.bias_key = bias[0]
        return sites

    def _is_matrix(self, key: str) -> bool:
        shape, owner = self.architecture.state[key].shape, self.architecture.owner(key)
        if key.endswith("bias") or isinstance(owner, nn.Embedding):
            return False
        return len(shape) == 2 or (len(shape) == 3 and "experts" in key)

    def _pairs(self, key: str, model: Model) -> list[Pair] | None:
        """None unless the model has all of this tensor, in its shape."""
        layout = self.architecture.layout
        if canonical(key) not in layout.entries:
            return None
        found = pairs(canonical(key), layout, model, by_expert=self._is_matrix(key))
        return found if all(pair.parts and pair.shape == pair.own.shape for pair in found) else None

    def _read(self, key: str, found: list[Pair]) -> Tensor:
        """In the layout of transformers' parameter."""
        parts = [on_device(pair.values(), self.extras.device) for pair in found]
        whole = parts[0] if found[0].own.expert is None else torch.stack(parts)
        whole = whole.mT if found[0].own.entry.turned else whole
        like = self.architecture.state[key]
        return whole.contiguous() if like.is_floating_point() else whole.to(like.dtype)
