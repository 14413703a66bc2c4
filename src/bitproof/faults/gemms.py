"""Faults in the product of two quantized operands."""

from dataclasses import replace

import torch
from torch import Tensor

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.quant import Quantized

FP8 = "--recipe delayed"


@planted("numerics", FP8, says="keeps 8 bits|product: ")
class NarrowAccumulator(Runtime):
    """The running sum is rounded to bf16 after every 32 products."""

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        a, b = left.dequantize(), right.dequantize()
        total = a.new_zeros(len(a), len(b), dtype=torch.bfloat16)
        for k in range(0, a.shape[1], 32):
            total = (total + a[:, k : k + 32] @ b[:, k : k + 32].t()).bfloat16()
        return total.to(dtype)


@planted("numerics", FP8, says="product: .* differ")
class SplitLosesItsTail(Runtime):
    """A sum of 1024 products or more is split into parts of 512, as in a split-K kernel, and the
    remainder is dropped.
    """

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        if (depth := left.shape[1]) < 1024:
            return super().gemm(left, right, dtype)
        a, b = (q.dequantize()[:, : depth - depth % 512] for q in (left, right))
        return (a @ b.t()).to(dtype)


@planted("numerics", "--recipe current", says="out of bounds")
class ScalesInHalf(Runtime):
    """Float32 scales are rounded to float16 on their way to the GEMM."""

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return super().gemm(_round_scales(left), _round_scales(right), dtype)


def _round_scales(q: Quantized) -> Quantized:
    scales = {
        name: scale.half().float() if scale.dtype == torch.float32 else scale
        for name, scale in q.scales.items()
    }
    return replace(q, scales=scales)


@planted("numerics", FP8, says="expected nan")
class SwallowsNaN(Runtime):
    """The GEMM's result is made finite, so that an overflow is never noticed."""

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return super().gemm(left, right, dtype).nan_to_num()
