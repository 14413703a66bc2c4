"""Faults in the rounding of single elements."""

from dataclasses import replace
from unittest.mock import patch

import torch
from torch import Tensor, nn

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.formats import E4M3, E5M2, Format
from bitproof.quant import Quantized, quantizers
from bitproof.quant.elements import decode, random_bytes
from bitproof.recipes import NVFP4Scaling, Recipe, Spec

FP8 = "--recipe delayed"
FP4 = "--recipe nvfp4"


@planted("numerics", FP8, id="F09", source="uxlfoundation/oneDNN#2903", says="share rounded away")
class RandomBitsTooLow(Runtime):
    """Stochastic rounding goes away from zero 256 times too rarely, as when its noise is added far
    below the last kept bit.
    """

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        codes = super().cast(x, fmt, stochastic)
        if not stochastic:
            return codes
        rounded_up = decode(codes, fmt).abs() > x.abs()
        return codes - (rounded_up & (torch.rand_like(x) > 2**-8)).byte()


@planted("numerics", FP8, id="F10", source="pytorch/pytorch#178817", says=r"448\), got .* \(nan")
class OverflowsToNaN(Runtime):
    """The cast from float32 to E4M3 turns a finite overflow into NaN. Other dtypes saturate."""

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        if fmt == E4M3 and x.dtype == torch.float32:
            # 464 is halfway from E4M3's largest value, 448, to the next step.
            x = x.masked_fill(x.isfinite() & (x.abs() > 464), torch.nan)
        return super().cast(x, fmt, stochastic)


@planted("numerics", FP8, says=r"57344\), got 0x7C \(inf")
class OverflowsToInf(Runtime):
    """The round-to-nearest cast to E5M2 does not saturate, so an overflow becomes infinity."""

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        if fmt == E5M2 and not stochastic:
            return x.to(torch.float8_e5m2).view(torch.uint8)
        return super().cast(x, fmt, stochastic)


@planted("numerics", FP8, says="codes: .* differ")
class CastThroughHalf(Runtime):
    """Float32 is rounded twice, by way of float16."""

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        return super().cast(x if stochastic else x.half(), fmt, stochastic)


@planted("numerics", FP4, says="share rounded away|mean dgrad")
class NeverStochastic(Runtime):
    """Gradients are rounded to nearest, whatever the recipe says."""

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        return super().quantize(x, _nearest(spec), columnwise)

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        return super().linear(linear, replace(recipe, grad_output=_nearest(recipe.grad_output)))


def _nearest(spec: Spec) -> Spec:
    return replace(spec, stochastic=False) if isinstance(spec, NVFP4Scaling) else spec


@planted("numerics", FP4, says="between two calls")
class SameSeedEachCall(Runtime):
    """The random generator is reset to the same seed on every call."""

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        torch.manual_seed(0)
        return super().quantize(x, spec, columnwise)


@planted("numerics", FP4, says="within the rowwise copy")
class SameBitsEachRow(Runtime):
    """Every row of a tensor is rounded with the same random bits."""

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        def one_row(like: Tensor) -> Tensor:
            return random_bytes(like[:1]).expand(like.shape).contiguous()

        with patch.object(quantizers, "random_bytes", one_row):
            return super().quantize(x, spec, columnwise)
