"""Faults in the product of two quantized operands."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.formats import Format
from bitproof.quant import Quantized
from bitproof.recipes import Recipe

FP8 = "--recipe delayed"
HOPPER = "--recipe current --simulate h100"
_LONG = 4096  # terms in a sum
_Gemm = Callable[[Quantized, Quantized, torch.dtype], Tensor]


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


@planted(
    "numerics", "--recipe block", says="out of bounds", id="F41", source="sgl-project/sglang#39193"
)
class DropsScaleMantissas(Runtime):
    """A GEMM that needs powers of two is given any float32 block scales, and keeps only their
    exponents.
    """

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return super().gemm(_exponents_only(left), _exponents_only(right), dtype)


def _exponents_only(q: Quantized) -> Quantized:
    if q.spec.tile[1] != 128:
        return q
    scales = {
        name: (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
        for name, scale in q.scales.items()
    }
    return replace(q, scales=scales)


@planted(
    "numerics",
    "--recipe current",
    says="output scale was not applied",
    id="F43",
    source="pytorch/pytorch#190449",
)
class IgnoresOutputScale(Runtime):
    """The scale of an FP8 result is accepted, and never applied."""

    def gemm_to_fp8(self, left: Quantized, right: Quantized, fmt: Format, scale: Tensor) -> Tensor:
        return super().gemm_to_fp8(left, right, fmt, torch.ones_like(scale))


@planted("numerics", FP8, says="expected nan")
class SwallowsNaN(Runtime):
    """The GEMM's result is made finite, so that an overflow is never noticed."""

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return super().gemm(left, right, dtype).nan_to_num()


class _InLongSums(Runtime):
    """In both modes, a long sum is `spoilt`."""

    def fast_accumulation(self, recipe: Recipe) -> Collection[str]:
        return ()

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return self._run(super().gemm, left, right, dtype)

    def fast_gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return self._run(super().fast_gemm, left, right, dtype)

    def _run(self, sound: _Gemm, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        if left.shape[1] < _LONG:
            return sound(left, right, dtype)
        return self.spoilt(sound, left, right).to(dtype)

    def spoilt(self, sound: _Gemm, left: Quantized, right: Quantized) -> Tensor:
        raise NotImplementedError


@planted("numerics", HOPPER, says="out of bounds")
class LongSumsGiveZeros(_InLongSums):
    """A sum of 4096 products or more comes out as zero."""

    def spoilt(self, sound: _Gemm, left: Quantized, right: Quantized) -> Tensor:
        return torch.zeros_like(sound(left, right, torch.float32))


@planted("numerics", HOPPER, says="out of bounds")
class LongSumsTooLarge(_InLongSums):
    """A sum of 4096 products or more comes out 1% too large."""

    def spoilt(self, sound: _Gemm, left: Quantized, right: Quantized) -> Tensor:
        return 1.01 * sound(left, right, torch.float32)


@planted("numerics", HOPPER, says="out of bounds")
class LongSumsLoseTheirTail(_InLongSums):
    """A sum of 4096 products or more leaves out the last 16."""

    def spoilt(self, sound: _Gemm, left: Quantized, right: Quantized) -> Tensor:
        codes = left.codes.clone()
        codes[:, -16:] = 0
        return sound(replace(left, codes=codes), right, torch.float32)


@planted("numerics", HOPPER, says="too close")
class WideLayersUnquantized(Runtime):
    """A layer with 4096 inputs or more is left in high precision."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        return linear if linear.in_features >= _LONG else super().linear(linear, recipe)


@planted("numerics", HOPPER, says="should promote|out of bounds", source="NVIDIA/cutlass#1641")
class NeverPromotes(Runtime):
    """A kernel that should promote its narrow sums to float32 keeps one accumulator throughout."""

    def fast_accumulation(self, recipe: Recipe) -> Collection[str]:
        return ()

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return self.fast_gemm(left, right, dtype)


@planted("numerics", HOPPER, says="out of bounds")
class FastKernelDropsAScale(Runtime):
    """With fast accumulation, the right operand's scale is not applied."""

    def fast_gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        ones = {name: torch.ones_like(scale) for name, scale in right.scales.items()}
        return super().fast_gemm(left, replace(right, scales=ones), dtype)
