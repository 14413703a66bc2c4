"""torchao's float8: the weights that it wraps for an FP8 all-gather, and those that it gathers."""

from dataclasses import replace

from torch import Tensor

from bitproof.audit.capture import internals, matrices, sampling
from bitproof.audit.capture.matrices import Matrix
from bitproof.audit.capture.placements import is_dtensor

UNTIES = "torchao-gather-unties"


def is_wrapped(weight: Tensor) -> bool:
    inner = internals.local_tensor(weight) if is_dtensor(weight) else weight
    return type(inner).__name__ == "WeightWithDynamicFloat8CastTensor"


def gathered(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """The codes of a gathered weight, and the one scale that encoded them."""
    if type(weight).__name__ != "Float8TrainingTensor":
        return None
    codes, scale = internals.float8_parts(weight)
    return (codes, scale) if scale.numel() == 1 and sampling.has_memory(codes) else None


def matrices_of(weight: Tensor) -> tuple[Matrix, Matrix] | None:
    """A gathered weight, and its transpose."""
    if (parts := gathered(weight)) is None:
        return None
    codes, factor = parts[0], parts[1].double().reciprocal().flatten()
    rowwise, columnwise = (matrices.of_tensor(side) for side in (codes, codes.t()))
    return replace(rowwise, scale=factor), replace(columnwise, scale=factor)
