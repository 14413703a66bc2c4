"""`unfrozen_parameters`: which weights train. This module loads no torch."""

import re
from typing import TYPE_CHECKING

from bitproof.errors import BadInput

if TYPE_CHECKING:
    from torch import nn


def compiled(pattern: str) -> re.Pattern[str]:
    """As in axolotl, a pattern matches from the start of a name, and only `.+` is a wildcard."""
    if re.search(r"\[\d*(:\d*)?\]$", pattern):
        raise BadInput(f"{pattern!r} ends in a range of rows, and bitproof freezes whole weights")
    try:
        return re.compile(re.sub(r"(?<!\\)\.(?!\+)", r"\\.", pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"{pattern!r} is not a regular expression: {error}") from None


def freeze_all_but(model: "nn.Module", patterns: list[str]) -> None:
    expressions = [compiled(pattern) for pattern in patterns]
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        weight.requires_grad_(any(expression.match(name) for expression in expressions))
    if not any(weight.requires_grad for weight in weights.values()):
        raise BadInput(
            f"unfrozen_parameters: no pattern matches the start of a weight's name, "
            f"such as {next(iter(weights))}"
        )


def describe(model: "nn.Module", patterns: list[str]) -> str:
    weights = dict(model.named_parameters())
    trained = sum(weight.requires_grad for weight in weights.values())
    idle = [pattern for pattern in patterns if not any(map(compiled(pattern).match, weights))]
    said = f"unfrozen_parameters: {trained} of {len(weights)} weights train"
    return f"{said}, and no name starts with {', '.join(idle)}" if idle else said
