"""Backends with one fault each, to show that the checks can fail."""

import os
import signal
import time
from dataclasses import replace

import torch

import bitproof
from bitproof.backends import Unsupported
from bitproof.backends.runtime import Runtime
from bitproof.quant.elements import FP8_DTYPES
from bitproof.recipes import FloatScaling, is_stochastic


class TruncatingCast(Runtime):
    def cast(self, x, fmt, stochastic):
        return super().cast(x, fmt, stochastic) & 0xFE


class CastThroughHalf(Runtime):
    def cast(self, x, fmt, stochastic):
        return super().cast(x.half(), fmt, stochastic)


class NeverStochastic(Runtime):
    def cast(self, x, fmt, stochastic):
        return super().cast(x, fmt, False)

    def quantize(self, x, spec, columnwise):
        spec = replace(spec, stochastic=False) if is_stochastic(spec) else spec
        return super().quantize(x, spec, columnwise)

    def linear(self, linear, recipe):
        return super().linear(linear, replace(recipe, grad_output=recipe.input))


class SameSeedEachCall(Runtime):
    def quantize(self, x, spec, columnwise):
        torch.manual_seed(0)
        return super().quantize(x, spec, columnwise)


class SameBitsEachRow(Runtime):
    def quantize(self, x, spec, columnwise):
        draw = torch.randint
        torch.randint = lambda high, shape, **options: draw(high, shape[1:], **options)
        try:
            return super().quantize(x, spec, columnwise)
        finally:
            torch.randint = draw


class SignedAmax(Runtime):
    def quantize(self, x, spec, columnwise):
        return super().quantize(x.clamp(min=-x.max().abs()), spec, columnwise)


class ProductRoundedToBf16(Runtime):
    def quantize(self, x, spec, columnwise):
        q = super().quantize(x, spec, columnwise)
        scaled = (x.t() if columnwise else x).float() * (spec.format.max / x.abs().max().float())
        return replace(q, codes=bitproof.cast(scaled.bfloat16(), spec.format))


class SkipsNaN(Runtime):
    def quantize(self, x, spec, columnwise):
        return super().quantize(x.nan_to_num(0), spec, columnwise)


class IgnoresStrides(Runtime):
    def quantize(self, x, spec, columnwise):
        as_stored = x.as_strided(x.shape, torch.empty(x.shape).stride())
        return super().quantize(as_stored, spec, columnwise)


class WrongPastOneWave(Runtime):
    def quantize(self, x, spec, columnwise):
        q = super().quantize(x, spec, columnwise)
        q.codes[2048:] = 0
        return q


class ScaleByBareShift(Runtime):
    def dequantize(self, q):
        stored = q.scales["scale_e8m0"]
        return q.values() * q.spread((stored.int() << 23).view(torch.float32))


class IgnoresMargin(Runtime):
    def delayed(self, steps, spec):
        return super().delayed(steps, replace(spec, margin=0))


class UninitialisedPadding(Runtime):
    def swizzle(self, scales):
        rows, columns = scales.shape
        padded = torch.empty(rows + -rows % 128, columns + -columns % 4, dtype=torch.uint8)
        padded[:rows, :columns] = scales
        return super().swizzle(padded)


class ReshapedScales(Runtime):
    def transpose_scales(self, scales):
        return super().transpose_scales(scales.reshape(scales.shape[::-1]).t())


class NarrowAccumulator(Runtime):
    def gemm(self, left, right, dtype):
        a, b = left.dequantize(), right.dequantize()
        total = torch.zeros(len(a), len(b), dtype=torch.bfloat16)
        for k in range(0, a.shape[1], 32):
            total = (total + a[:, k : k + 32] @ b[:, k : k + 32].t()).bfloat16()
        return total.to(dtype)


class FourteenBitTensorCores(Runtime):
    """No fault: it says that it is native, and keeps what Hopper is reported to keep."""

    def is_native(self, recipe, device):
        return True

    def gemm(self, left, right, dtype):
        a, b = left.dequantize(), right.dequantize()
        total = torch.zeros(len(a), len(b))
        for k in range(0, a.shape[1], 32):
            total += a[:, k : k + 32] @ b[:, k : k + 32].t()
            total = (total.view(torch.int32) & -(1 << 10)).view(torch.float32)
        return total.to(dtype)


class Unquantized(Runtime):
    def linear(self, linear, recipe):
        return linear


class WrongGradientFormat(Runtime):
    def linear(self, linear, recipe):
        return super().linear(linear, replace(recipe, grad_output=FloatScaling()))


class _Hooked(Runtime):
    def linear(self, linear, recipe):
        layer = super().linear(linear, recipe)
        self.plant(layer)
        return layer


class StaleWeights(_Hooked):
    """A cache that trusts the version counter."""

    def plant(self, layer):
        cache, forward = {}, layer.forward

        def cached(x):
            live = layer.weight.data
            layer.weight.data = cache.setdefault(layer.weight._version, live.clone())
            y = forward(x)
            layer.weight.data = live
            return y

        layer.forward = cached


class GradientCountedTwice(_Hooked):
    def plant(self, layer):
        layer.weight.register_hook(lambda grad: 2 * grad)


class ZeroGradient(_Hooked):
    def plant(self, layer):
        layer.bias.register_hook(torch.zeros_like)


class OverwritesGradients(_Hooked):
    def plant(self, layer):
        layer.register_forward_pre_hook(lambda *_: layer.zero_grad())


class UpdatesOnEveryForward(_Hooked):
    def plant(self, layer):
        def update(module, args):
            layer.input_scaling.record(args[0].detach().abs().max().float())
            layer.input_scaling.update()

        layer.register_forward_pre_hook(update)


class ScaleNotSaved(_Hooked):
    def plant(self, layer):
        layer.input_scaling._non_persistent_buffers_set.add("scale")


class QuantizesEachSequenceApart(_Hooked):
    def plant(self, layer):
        forward = layer.forward
        layer.forward = lambda x: torch.stack([forward(part) for part in x])


class PlainUnderAutocast(_Hooked):
    def plant(self, layer):
        quantized, plain = layer.forward, torch.nn.Linear.forward.__get__(layer)
        layer.forward = lambda x: plain(x) if torch.is_autocast_enabled("cpu") else quantized(x)


class PlainWhenCompiled(_Hooked):
    def plant(self, layer):
        quantized, plain = layer.forward, torch.nn.Linear.forward.__get__(layer)
        layer.forward = lambda x: plain(x) if torch.compiler.is_compiling() else quantized(x)


class WrongNormEpsilon(Runtime):
    def layernorm_linear(self, norm, linear, recipe):
        norm.eps = 1e-6
        return super().layernorm_linear(norm, linear, recipe)


class BareCast(Runtime):
    def cast(self, x, fmt, stochastic):
        return x.to(FP8_DTYPES[fmt])


# The rest break the run itself, in the first cast.


class Segfaults(Runtime):
    def cast(self, x, fmt, stochastic):
        os.kill(os.getpid(), signal.SIGSEGV)


class Exits(Runtime):
    def cast(self, x, fmt, stochastic):
        os._exit(0)


class Hangs(Runtime):
    def cast(self, x, fmt, stochastic):
        time.sleep(120)


class Shouts(Runtime):
    def cast(self, x, fmt, stochastic):
        raise RuntimeError("<b>[red]]]>&\x00\x1b[31m\ud800" + "x" * 10**7)


class OffersNothing:
    def quantize(self, x, spec, columnwise):
        raise Unsupported("not on this device")
