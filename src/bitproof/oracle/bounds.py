"""How far a correct stack may be from the exact result, derived from the operands.

These are worst cases, for short float32 sums. `limits` has the limits of a GEMM at any length.
docs/limits.md gives the derivations.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from bitproof.oracle.elements import Array
from bitproof.oracle.norm import Norm, row_mean
from bitproof.oracle.tensor import QuantizedArray

FLOAT32_BITS = 24
# The narrowest accumulator accepted of FP8 tensor cores. Ada's and Hopper's keep 14.
TENSOR_CORE_BITS = 13
UNIT = 2.0**-FLOAT32_BITS  # relative error of one float32 rounding
# Float32 roundings around a sum: up to three to form and apply each operand's scale, one for the
# product and one for the bias.
SCALING_ROUNDINGS = 8
# The chance that one statistical comparison fails a correct stack.
FALSE_ALARM = 1e-9
_EXPONENT_BITS = 0x7FF << 52  # of a float64


@dataclass(frozen=True)
class Estimate:
    """An exact float64 value, and how far from it each element may be."""

    value: Array
    slack: Array

    def rounded(self, dtype: DTypeLike) -> "Estimate":
        """The estimate after a rounding to `dtype`, which adds half a unit in the last place."""
        info = ml_dtypes.finfo(dtype)
        size = np.maximum(np.abs(self.value) + self.slack, float(info.smallest_normal))
        size = np.where(np.isfinite(size), size, 0.5).astype(np.float64, copy=False)
        power_of_two = (size.view(np.int64) & _EXPONENT_BITS).view(np.float64)
        return Estimate(self.value, self.slack + power_of_two * 2.0 ** -(info.nmant + 1))

    def plus(self, bias: Array) -> "Estimate":
        """The estimate after the bias is added in float32."""
        return Estimate(self.value + bias.astype(np.float64), self.slack).rounded(np.float32)


def summation_error(terms: int, accumulator_bits: int) -> float:
    """The most that a scaled sum in any order can err, relative to the sum of its terms' sizes.

    Each addition may lose a whole unit in the last place, since tensor cores truncate.
    """
    return terms * 2.0 ** (1 - accumulator_bits) + SCALING_ROUNDINGS * UNIT


def product(left: QuantizedArray, right: QuantizedArray, relative_error: float) -> Estimate:
    """left @ right^T, with a tolerance of `relative_error` times |left| @ |right|^T."""
    a, b = left.exact(), right.exact()
    return Estimate(a @ b.T, relative_error * (np.abs(a) @ np.abs(b).T))


def column_sum(x: Array) -> Estimate:
    """The sum of each column, with the tolerance of a float32 sum in any order."""
    x = x.astype(np.float64)
    return Estimate(x.sum(axis=0), summation_error(len(x), FLOAT32_BITS) * np.abs(x).sum(axis=0))


def hoeffding(squared_ranges: Array | float, comparisons: int) -> Array:
    """How far a sum of independent bounded terms may be from its mean, by Hoeffding's inequality.

    The chance that any of `comparisons` such sums is farther away is at most FALSE_ALARM.
    """
    return np.sqrt(np.asarray(squared_ranges) * math.log(2 * comparisons / FALSE_ALARM) / 2)


def _norm_terms(norm: Norm, x: Array) -> tuple[Array, Array, Array]:
    """Three terms from which a norm's tolerances are built.

    They are rstd, a bound on |standardized x| that also holds before x is centered, and the
    relative error of the standardized x.
    """
    x = x.astype(np.float64)
    rstd = norm.standardize(x)[1]
    size = (np.abs(x) + row_mean(np.abs(x))) * rstd
    # The second term admits a variance computed as E[x^2] - E[x]^2.
    error = summation_error(x.shape[1], FLOAT32_BITS) * (1 + row_mean(x**2) * rstd**2)
    return rstd, size, error


def _norm_output(norm: Norm, x: Array) -> Estimate:
    _, size, error = _norm_terms(norm, x)
    slack = error * size * np.abs(norm.gamma.astype(np.float64))
    return Estimate(norm.forward(x), slack).rounded(np.float32)


def _norm_gradients(norm: Norm, x: Array, grad: Estimate) -> dict[str, Estimate]:
    """The backward pass is linear in `grad`, so the same pass on magnitudes carries its slack."""
    rstd, size, error = _norm_terms(norm, x)
    # At most four inexact factors meet in one term: rstd, a row mean, and standardized x twice.
    loose = grad.slack + (4 * error + summation_error(len(x), FLOAT32_BITS)) * np.abs(grad.value)
    inner = loose * np.abs(norm.gamma.astype(np.float64))
    slack = {
        "dgrad": rstd * (inner + row_mean(inner) + size * row_mean(inner * size)),
        "gamma_grad": (loose * size).sum(axis=0),
        "beta_grad": loose.sum(axis=0),
    }
    return {name: Estimate(v, slack[name]) for name, v in norm.backward(x, grad.value).items()}


def through_norm(step: dict[str, Estimate], norm: Norm, x: Array) -> dict[str, Estimate]:
    """The step of a linear layer, extended to the norm that fed it."""
    around = {"ln_out": _norm_output(norm, x), **_norm_gradients(norm, x, step["dgrad"])}
    return step | {name: estimate.rounded(x.dtype) for name, estimate in around.items()}
