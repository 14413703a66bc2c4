"""Counts a model's weights by the precision in which they are multiplied."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from torch import nn

_LARGE = 0.001  # the share of all parameters from which a weight that was left is listed


def count_weights(
    model: nn.Module, quantized: Mapping[str, str], reasons: Mapping[str, str], usual: str = ""
) -> tuple[dict[str, int], dict[str, str]]:
    """The elements in each precision, and each large weight that is not quantized, with why.

    `quantized` has the recipe of each weight that is, and `reasons` goes by the name of a weight or
    of its module. The others count under `usual`, or else under their dtype.
    """
    aliases: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        aliases[weight].append(name)
    total = sum(weight.numel() for weight in aliases)
    counts: Counter[str] = Counter()
    left = {}
    for weight, names in aliases.items():
        recipe = next((quantized[name] for name in names if name in quantized), None)
        counts[recipe or usual or str(weight.dtype).removeprefix("torch.")] += weight.numel()
        if not recipe and weight.ndim > 1 and weight.numel() >= _LARGE * total:
            left[names[0]] = _reason(model, names[0], reasons)
    return dict(counts.most_common()), left


def _reason(model: nn.Module, name: str, reasons: Mapping[str, str]) -> str:
    owner = name.rpartition(".")[0]
    module = model.get_submodule(owner)
    if isinstance(module, nn.Embedding):
        return "it is an embedding"
    other = f"{type(module).__name__} is no nn.Linear, and lacks transformers' interface of experts"
    return reasons.get(name) or reasons.get(owner) or other


def describe(counts: Mapping[str, int], left: Mapping[str, str]) -> Iterator[str]:
    """A line for the shares, and one for each kind of weight that was left."""
    if total := sum(counts.values()):
        yield "weights: " + ", ".join(f"{n / total:.1%} in {name}" for name, n in counts.items())
    kinds = defaultdict(list)
    for name, why in left.items():
        kinds[re.sub(r"\.\d+\.", ".*.", name), why].append(name)
    for (kind, why), names in kinds.items():
        yield f"  not quantized: {kind if names[1:] else names[0]}: {why}"
