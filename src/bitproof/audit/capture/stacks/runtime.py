"""bitproof's own runtime: the weights that it gathers as codes."""

import sys
from typing import Any

from bitproof.audit.capture import matrices, sampling
from bitproof.audit.capture.matrices import Matrix


def gathered(module: Any, weight: Any) -> tuple[Matrix, Matrix] | None:
    """The rowwise copy of a gathered weight, and its columnwise one."""
    home = sys.modules.get("bitproof.quant.weight")
    if home is None or not isinstance(weight, home.QuantizedWeight):
        return None
    parts, spec, (rows, columns) = weight.parts(), module.recipe.weight, weight.shape
    if not all(map(sampling.has_memory, parts)):
        return None
    half = len(parts) // 2
    rowwise = matrices.of_runtime(parts[:half], spec, columns)
    return rowwise, matrices.of_runtime(parts[half:], spec, rows)
