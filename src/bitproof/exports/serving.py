"""What a server makes of an export: which modules it builds as quantized, and which it fuses."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from torch import nn

from bitproof.exports.architecture import Architecture
from bitproof.judge.claims import times
from bitproof.judge.weights.causes import Blame
from bitproof.judge.weights.coded import widened
from bitproof.stored.checkpoint.export import Export
from bitproof.stored.checkpoint.matching import FUSED
from bitproof.stored.checkpoint.model import Entry, Model

_NOT_LINEAR = re.compile(r"embed|\b(wte|wpe|router|gate|shared_expert_gate|conv\w*)$")
_UNEQUAL = 2.0**-7  # by which tensor scales may differ, since an exporter may keep them in bf16


def expects_codes(
    export: Export, name: str, architecture: Callable[[], Architecture | None]
) -> bool:
    """For an unquantized tensor: whether the config has a loader build its module as quantized."""
    entry = export.model.entries[name]
    is_expert = "experts" in name and len(entry.shape) == 3
    is_weight = is_expert or (len(entry.shape) == 2 and entry.name.endswith(".weight"))
    if not (entry.scheme and is_weight) or entry.name.endswith("bias"):
        return False
    if name == "lm_head":
        by_class = export.quantization.method in ("compressed-tensors", "modelopt")
        return by_class and not export.model.ties_head
    if _NOT_LINEAR.search(name):
        return False
    # A config names classes, which files do not show. A module that transformers lacks, such as a
    # draft layer, is taken for a linear one.
    known = architecture()
    if known is None or is_expert or name not in known.layout.entries:
        return True
    return isinstance(known.owner(known.layout.entries[name].name), nn.Linear)


def fusing_problems(model: Model) -> dict[str, Blame]:
    """By the name of an entry. A server such as vLLM fuses q, k and v, and gate and up."""
    groups: dict[tuple[str, str], dict[str, Entry]] = defaultdict(dict)
    for name, entry in model.entries.items():
        parent, _, leaf = name.rpartition(".")
        for fused in (fused for fused, leaves in FUSED.items() if leaf in leaves):
            groups[parent, fused][name] = entry
    problems = {}
    for parts in groups.values():
        first = next(iter(parts.values()))
        for name, entry in parts.items():
            if entry.quantized and first.quantized and entry.factor and first.factor:
                own, theirs = (
                    widened(np.atleast_1d(e.read())).ravel() for e in (entry.factor, first.factor)
                )
                if own.shape == theirs.shape and not np.allclose(own, theirs, _UNEQUAL, 0):
                    cause = "a server fuses it with another weight, under one tensor scale"
                    ratio = float((own / theirs)[np.abs(own - theirs).argmax()])
                    detail = f"beside {first.factor.key}, it is {times(ratio)}"
                    problems[name] = Blame(entry.factor.key, cause, detail)
            elif entry.quantized != first.quantized and bool(entry.scheme) != bool(first.scheme):
                cause = "a server fuses it with another weight, and only one is quantized"
                problems[name] = Blame(entry.stored.key, cause, first.stored.key)
    return problems
