"""A quantized checkpoint beside the model that it was made from."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bitproof.errors import BadInput
from bitproof.files import real_path
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.weights.plain import check_copy
from bitproof.judge.weights.verdict import MISFITS, OFF, check_weight
from bitproof.stored.checkpoint.matching import Pair, View, elements, pairs
from bitproof.stored.checkpoint.model import Entry, Model, canonical

_SURVEYED = 24  # weights in which calibration is looked for
_SEARCHED = 1.5  # times the format's error, up to which scales that clip may have been chosen
_THROUGHOUT = 1 / 200  # of a weight's codes. Calibration moves more, and many faults fewer
# Loaders recompute these, or run without them.
_OPTIONAL = re.compile(r"inv_freq$|position_ids$|^mtp\.|\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class Comparison:
    """Of one tensor or expert with the original's own values."""

    check: Check
    is_plain: bool  # it is a copy of them, or a plain rounding
    is_moved_throughout: bool = False
    is_searched: bool = False  # its codes are the nearest ones, and some of its scales clip


class Export:
    def __init__(self, quantized: Path, original: Path) -> None:
        self.folder, self.original_folder = quantized, original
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
        self._quantized = stored
        self._comparisons: dict[tuple[str, int | None], Comparison] = {}
        if self.quantization.static_cache and not self.model.has_attention_extras:
            self.warnings.append("the KV cache is FP8 and has no scales, so a server will take 1")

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

    def check(self, check: Check, pair: Pair, *, explain: bool = True) -> None:
        """Raises unless it is a plain rounding of the original's tensor, or a copy of that."""
        entry, where = pair.own.entry, pair.where
        if entry.quantized:
            check_weight(check, pair.values(), entry.coded(pair.own.expert), where, explain=explain)
        else:
            check_copy(check, entry.stored.key, pair.own.values(), pair.values(), where)

    def compare(self, view: View) -> Comparison:
        """What `check` finds for the tensor or expert that this is a part of. It is kept."""
        some = self.pairs[canonical(view.entry.name)]
        pair = some[view.expert if view.expert is not None and some[1:] else 0]
        key = pair.own.entry.stored.key, pair.own.expert
        if key not in self._comparisons:
            self._comparisons[key] = self._compare(pair)
        return self._comparisons[key]

    def _compare(self, pair: Pair) -> Comparison:
        check = Check()
        is_matrix = not pair.own.entry.quantized or len(pair.own.shape) == 2
        if not (pair.parts and pair.shape == pair.own.shape and is_matrix):
            return Comparison(check, is_plain=False)
        try:
            self.check(check, pair, explain=False)
        except Mismatch:
            counts = {name: measure.error or 0 for name, measure in check.measures.items()}
            errors = check.figures.get("error", math.inf), check.figures.get("expected", 0)
            # A search, as AutoRound's, finds scales that clip what matters least.
            is_searched = bool(counts.get(MISFITS)) and errors[0] < _SEARCHED * errors[1]
            is_moved = counts.get(OFF, 0) >= _THROUGHOUT * elements(pair.own)
            return Comparison(check, False, is_moved or is_searched, is_searched)
        return Comparison(check, is_plain=True)

    @cached_property
    def has_moved_weights(self) -> bool:
        """Whether several of a sample are no plain roundings. No file's claim counts."""
        places = np.linspace(0, len(self._quantized) - 1, _SURVEYED) if self._quantized else ()
        names = {self._quantized[int(place)] for place in places}
        return sum(self.compare(self.pairs[n][0].own).is_moved_throughout for n in names) >= 2

    @cached_property
    def has_changed_inputs(self) -> bool:
        """Whether a weight could have been given another input: by a norm, or by the server."""
        vectors = (some[0] for some in self.pairs.values() if len(some[0].own.shape) == 1)
        return (
            bool(self.quantization.transforms)
            or any(key.endswith("pre_quant_scale") for key in self.model.added)
            or any(pair.parts and not self.compare(pair.own).is_plain for pair in vectors)
        )

    @property
    def needs_running(self) -> bool:
        """Whether the tensors alone cannot settle it."""
        of_activations = re.compile(r"(input|activation|output|\b(q|k|v|kv))_(global_)?scale$")
        added = (key for key in self.model.added if key not in self.original.tensors)
        has_scales = self.quantization.static_cache or any(map(of_activations.search, added))
        return has_scales or self.has_changed_inputs or self.has_moved_weights
