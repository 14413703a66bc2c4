"""What one training step of a layer must give: its output and each of its gradients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bitproof.oracle import bounds
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.elements import Array
from bitproof.oracle.layers import Linear
from bitproof.oracle.norm import Norm
from bitproof.oracle.tensor import QuantizedArray


class Parameters(NamedTuple):
    """The parameters of a linear layer, and of the norm before it if there is one."""

    weight: Array
    bias: Array | None = None
    norm: Norm | None = None


def expected_step(
    reference: Linear,
    x: Array,
    parameters: Parameters,
    dy: Array,
    ln_out: Array | None,
    product: Callable[[QuantizedArray, QuantizedArray], Estimate],
) -> dict[str, Estimate]:
    """Each result of the quantized step, with its tolerance. This advances delayed scaling.

    `product` gives a GEMM with the tolerance of its float32 sum. If there is a norm, its output
    `ln_out` is taken as given, and feeds the GEMMs.
    """
    weight, bias, norm = parameters
    operands = reference.operands(x if ln_out is None else ln_out, weight, dy)
    step = {name: product(left, right) for name, (left, right) in operands.items()}
    if bias is not None:
        step |= {"y": step["y"].plus(bias), "bgrad": bounds.column_sum(dy)}
    step = {name: estimate.rounded(dy.dtype) for name, estimate in step.items()}
    return bounds.through_norm(step, norm, x) if norm else step


def unquantized_step(x: Array, parameters: Parameters, dy: Array) -> dict[str, Array]:
    """The same step with no quantization, in float64."""
    weight, bias, norm = parameters
    ln_out = norm.forward(x).astype(x.dtype) if norm else x
    a, w, grad = (array.astype(np.float64) for array in (ln_out, weight, dy))
    step = {"y": a @ w.T, "dgrad": grad @ w, "wgrad": grad.T @ a}
    if bias is not None:
        step["y"] += bias.astype(np.float64)
        step["bgrad"] = grad.sum(axis=0)
    if norm:
        step |= {"ln_out": a, **norm.backward(x, step["dgrad"])}
    return step


def distance(value: Array, unquantized: Array) -> float:
    """How far a result is from the unquantized one, relative to the norm of the latter."""
    gap = value.astype(np.float64) - unquantized
    return float(np.linalg.norm(gap) / np.linalg.norm(unquantized))
