"""left @ right^T on quantized operands, in the order of operations that each recipe defines."""

import numpy as np
from numpy.typing import DTypeLike

from bitproof.oracle.elements import Array
from bitproof.oracle.tensor import QuantizedArray
from bitproof.recipes import FloatScaling, NVFP4Scaling

f32, f64 = np.float32, np.float64


@np.errstate(all="ignore")
def gemm(
    left: QuantizedArray, right: QuantizedArray, bias: Array | None = None, dtype: DTypeLike = f32
) -> Array:
    """left @ right^T + bias. A sum whose order the recipe leaves open is taken in float64."""
    if isinstance(left.spec, NVFP4Scaling):
        product = _nvfp4(left, right)
    elif isinstance(left.spec, FloatScaling) and left.spec.tile[1] is not None:
        product = _blockwise(left, right, left.spec.tile[1])
    else:
        product = (left.exact() @ right.exact().T).astype(f32)
    return (product if bias is None else product + bias.astype(f32)).astype(dtype)


def _nvfp4(left: QuantizedArray, right: QuantizedArray) -> Array:
    """Add the exact sums of the blocks of 16 in float32, in order, then apply the tensor scales."""
    a, b = (q.values() * q.block_factors() for q in (left, right))
    total = np.zeros((len(a), len(b)), f32)
    for k in range(0, a.shape[1], 16):
        total += (a[:, k : k + 16] @ b[:, k : k + 16].T).astype(f32)
    scale = left.spec.scales[1]
    if scale == right.spec.scales[1]:
        # The stored values are multiplied first, and their unit is divided out afterwards.
        alpha = (left.scales[scale.name] * right.scales[scale.name]) / f32(scale.unit**2)
    else:
        alpha = f32(left.tensor_factor()) * f32(right.tensor_factor())
    return alpha * total


def _blockwise(left: QuantizedArray, right: QuantizedArray, width: int) -> Array:
    """Sum each block of K, scale that sum, and add it to the total with one fused multiply-add."""
    a, b = left.values().astype(f64), right.values().astype(f64)
    a_scales, b_scales = left.block_factors().astype(f32), right.block_factors().astype(f32)
    total = np.zeros((len(a), len(b)), f32)
    for k in range(0, a.shape[1], width):
        partial = (a[:, k : k + width] @ b[:, k : k + width].T).astype(f32)
        first, second = a_scales[:, k, None], b_scales[None, :, k]
        # The scale of a 1xN tile is applied before that of a square tile.
        if left.spec.tile[0] != 1 and right.spec.tile[0] == 1:
            first, second = second, first
        total = fma(partial * first, second, total)
    return total


@np.errstate(all="ignore")
def fma(a: Array, b: Array, c: Array) -> Array:
    """a * b + c on float32, rounded once.

    The product is exact in float64. The sum is rounded to odd, so that narrowing it cannot round
    a second time.
    """
    product = a.astype(f64) * b
    total = product + c
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    nudge = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(f32)
