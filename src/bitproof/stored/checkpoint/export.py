"""A quantized checkpoint beside the model that it was made from."""

import math
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from bitproof.errors import BadInput
from bitproof.files import real_path
from bitproof.judge.check import Mismatch
from bitproof.judge.weights.calibration import Calibration, signs_of
from bitproof.oracle import Array
from bitproof.stored.checkpoint.matching import FUSED, elements, pairs
from bitproof.stored.checkpoint.model import Entry, Model, canonical

_SURVEYED = 12  # weights in which calibration is looked for
# Loaders recompute these, or run without them.
_OPTIONAL = re.compile(r"inv_freq$|position_ids$|^mtp\.")
_NOT_JUDGED: dict[Calibration, str] = {
    "compensated": "Its weights are moved on purpose, so each is held only to its size and to "
    "three times the format's error. A wrong code, or a wrong scale of a small tile, would pass",
    "rescaled": "Its rows and columns are scaled on purpose, so each weight is compared up to such "
    "factors. A wrong scale of a row or a tensor would pass, and so would a changed bias",
    "rotated": "Its weights are rotated, so no value can be compared with the original",
}


class Export:
    def __init__(self, quantized: Path, original: Path) -> None:
        self.folder = quantized
        self.model, self.original = Model.read(quantized), Model.read(original)
        if real_path(quantized) == real_path(original):
            raise BadInput("--quantized and --original are the same folder")
        stored = [name for name, entry in self.model.entries.items() if entry.quantized]
        if not (self.model.quantization or stored):
            hint = ". Are the two swapped?" if self.original.quantization else ""
            raise BadInput(
                f"{quantized} has no quantization config, and no FP8 or FP4 weight{hint}"
            )
        if not self.model.quantization:
            raise BadInput(f"{quantized} has quantized weights, and no config that says how")
        self.quantization = self.model.quantization
        self.pairs = {n: pairs(n, self.model, self.original) for n in self.model.entries}
        if not any(pair.parts for some in self.pairs.values() for pair in some):
            raise BadInput(f"{quantized} and {original} have no tensor in common")
        self.warnings: list[str] = []
        self.missing = self._missing()
        self.calibration = self._calibration(stored)
        self._compare_fused_scales()

    def _missing(self) -> list[Entry]:
        """The original's entries that the export lacks, whole or in part."""
        used: Counter[str] = Counter()
        for name, some in self.pairs.items():
            for part in (part for pair in some for part in pair.parts):
                is_tie = name == "lm_head" != canonical(part.entry.name)
                used[part.entry.name] += 0 if is_tie else elements(part)
        lacking = {
            name: entry
            for name, entry in self.original.entries.items()
            if used[entry.name] < math.prod(entry.shape)
            and not (
                name == "lm_head" and False not in (self.model.ties_head, self.original.ties_head)
            )
        }
        if optional := [entry.name for name, entry in lacking.items() if _OPTIONAL.search(name)]:
            self.warnings.append(f"{len(optional)} optional tensors are left out, as {optional[0]}")
        return [entry for entry in lacking.values() if entry.name not in optional]

    def _calibration(self, stored: list[str]) -> Calibration | None:
        kind, why = self.quantization.calibration, self.quantization.calibrated_by
        if not kind and any(key.endswith("pre_quant_scale") for key in self.model.added):
            kind, why = "rescaled", "it has pre_quant_scale"
        if kind in (None, "compensated") and stored:
            # A fault is in a few weights, or is one that has a name. Calibration is in most.
            chosen = np.unique(np.linspace(0, len(stored) - 1, _SURVEYED).astype(int))
            signs = Counter(self._signs(stored[i]) for i in chosen)
            if kind and signs["rescaled"] >= 2:
                kind, why = "rescaled", f"{why}, and its columns are scaled"
            elif not kind and len(chosen) - signs[None] >= max(len(chosen) / 2, 2):
                kind = "rescaled" if signs["rescaled"] else "compensated"
                why = "most weights look so, though no file says so. If it is not, it is broken"
        if kind:
            self.warnings.append(f"the export is taken as calibrated: {why}. {_NOT_JUDGED[kind]}")
        return kind

    def _signs(self, name: str) -> Calibration | None:
        for pair in self.pairs[name][:1]:
            if pair.parts and pair.shape == pair.own.shape and len(pair.shape) == 2:
                with suppress(Mismatch):  # its own case reports that
                    return signs_of(pair.values(), pair.own.entry.coded(pair.own.expert))
        return None

    def feeding_norms(self, name: str) -> list[tuple[Array, Array]] | None:
        """The vectors of a weight's layer, before and after. None unless a norm must feed it."""
        layer = re.match(r".*?\d+\.(?=.*\b([qkv]|qkv|gate|up|gate_up)_proj$)", name)
        if not layer or any(key.endswith("pre_quant_scale") for key in self.model.added):
            return None
        width = self.model.entries[name].shape[-1:]
        # Families name their norms in many ways. Of these two, each feeds only its own half.
        attention, mlp = (f"{layer[0]}{at}_layernorm" for at in ("input", "post_attention"))
        others = {other for other in self.pairs if other.startswith(layer[0])}
        if {attention, mlp} <= others:
            others.remove(attention if layer[1] in ("gate", "up", "gate_up") else mlp)
        found = (p for other in others for p in self.pairs[other])
        return [
            (p.values(), p.own.values())
            for p in found
            if p.parts and p.shape == p.own.shape == width
        ]

    def _compare_fused_scales(self) -> None:
        """A server such as vLLM fuses these projections, and keeps one of their tensor scales."""
        groups: dict[tuple[str, str], set[bytes]] = {}
        for name, entry in self.model.entries.items():
            parent, _, leaf = name.rpartition(".")
            for fused in (f for f, leaves in FUSED.items() if leaf in leaves):
                if entry.factor:
                    groups.setdefault((parent, fused), set()).add(entry.factor.read().tobytes())
        if unequal := [".".join(key) for key, found in groups.items() if len(found) > 1]:
            self.warnings.append(
                f"the parts of {len(unequal)} projections, such as {unequal[0]}, have different "
                "tensor scales. A server that fuses them under one scale will decode them wrongly"
            )
