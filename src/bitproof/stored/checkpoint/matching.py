"""Finds a tensor's counterpart in another model, which may fuse projections and experts."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from bitproof.oracle import Array
from bitproof.stored.checkpoint.model import Entry, Model

# Each fused projection, and its parts in the order of its rows.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_INTERLEAVED = "gpt_oss"  # its gate and up projections take turns, row by row
_LEAF = re.compile(r"(.*?)([^.]+)(\.bias)?$")
_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(.+)")


@dataclass(frozen=True)
class View:
    entry: Entry
    expert: int | None = None
    flipped: bool = False
    rows: tuple[int | None, ...] = (None,)  # the arguments of a slice

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.entry.shape[self.expert is not None :]
        shape = shape[::-1] if self.flipped else shape
        return (len(range(shape[0])[slice(*self.rows)]), *shape[1:]) if shape else ()

    @property
    def where(self) -> str:
        return "" if self.expert is None else f", expert {self.expert}"

    def values(self) -> Array:
        whole = self.entry.values(self.expert)
        return (whole.T if self.flipped else whole)[slice(*self.rows)] if whole.ndim else whole


@dataclass(frozen=True)
class Pair:
    """One tensor or expert of a model, and the parts of another that it should equal."""

    own: View
    parts: list[View]  # empty if there are none

    @property
    def shape(self) -> tuple[int, ...]:
        first, *rest = (part.shape for part in self.parts)
        alike = all(shape[1:] == first[1:] for shape in rest)
        return (sum(shape[0] for shape in (first, *rest)), *first[1:]) if rest and alike else first

    @property
    def where(self) -> str:
        return self.own.where

    def values(self) -> Array:
        parts = [part.values() for part in self.parts]
        return np.concatenate(parts) if parts[1:] else parts[0]


def pairs(name: str, model: Model, other: Model, *, by_expert: bool = False) -> list[Pair]:
    """For the entry of this canonical name."""
    entry = model.entries[name]
    twin = other.entries.get(name)
    by_expert = len(entry.shape) == 3 and (
        by_expert or entry.quantized or not twin or twin.quantized
    )
    views = [View(entry, e) for e in range(entry.shape[0])] if by_expert else [View(entry)]
    return [Pair(view, _parts(name, view, model, other)) for view in views]


def _parts(name: str, own: View, model: Model, other: Model) -> list[View]:
    def find(side: Model, wanted: str) -> View | None:
        view = _find(side, wanted, own.expert)
        if view and view.expert is not None and len(view.shape) == len(own.shape) == 2:
            # Not every family that stores its experts transposed is known.
            return replace(view, flipped=view.shape[1] != own.shape[1] == view.shape[0])
        return view

    if found := find(other, name):
        return [found]
    if name == "lm_head" and other.config.get("tie_word_embeddings", True):
        return [
            View(e)
            for key, e in other.entries.items()
            if key.endswith(("embed_tokens", "wte", "embed_in", "word_embeddings"))
        ][:1]
    prefix, leaf, suffix = _LEAF.findall(name)[0] if name else ("", "", "")
    if leaf in FUSED:
        parts = [find(other, prefix + part + suffix) for part in FUSED[leaf]]
        return [part for part in parts if part] if all(parts) else []
    for fused, leaves in FUSED.items():
        if leaf in leaves and (whole := find(other, prefix + fused + suffix)) and whole.shape:
            at = leaves.index(leaf)
            if other.family == _INTERLEAVED and len(leaves) == 2:
                return [replace(whole, rows=(at, None, 2))]
            before = [find(model, prefix + part + suffix) or own for part in leaves[:at]]
            start = sum(view.shape[0] for view in before)
            start = whole.shape[0] - own.shape[0] if leaf == leaves[-1] else start
            return [replace(whole, rows=(start, start + own.shape[0]))]
    return []


def _find(model: Model, name: str, expert: int | None) -> View | None:
    """Experts are one tensor, or each has a module of its own."""
    if entry := model.entries.get(name):
        exists = expert is None or (len(entry.shape) > 1 and expert < entry.shape[0])
        return View(entry, expert) if exists else None
    if expert is not None:
        entry = model.entries.get(name.replace("experts.", f"experts.{expert}.", 1))
        return View(entry) if entry else None
    if single := _EXPERT.fullmatch(name):
        stacked = f"{single[1]}.{single[3]}".replace(".bias", "_bias")
        return _find(model, stacked, int(single[2])) if stacked in model.entries else None
    return None


def elements(view: View) -> int:
    return math.prod(view.shape)
