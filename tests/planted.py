"""Backends that only these tests need. The suites' own are in bitproof.faults."""

import os
import signal
import time

import torch

import bitproof
from bitproof.backends import Unsupported
from bitproof.backends.runtime import Runtime
from bitproof.judge.backend import from_backend
from bitproof.oracle.operand import Operand
from bitproof.oracle.schedules import multiply, usual_schedule


class LeftEager(Runtime):
    """Its layers hide from torch.compile, as Transformer Engine's do."""

    def linear(self, linear, recipe):
        layer = super().linear(linear, recipe)
        layer.forward = torch.compiler.disable(layer.forward)
        return layer


class TruncatingCast(Runtime):
    def cast(self, x, fmt, stochastic):
        return super().cast(x, fmt, stochastic) & 0xFE


class WrongPastOneWave(Runtime):
    def quantize(self, x, spec, columnwise):
        q = super().quantize(x, spec, columnwise)
        q.codes[2048:] = 0
        return q


class FourteenBitTensorCores(Runtime):
    """No fault: it says that it is native, declares no mode, and sums as Hopper's fast one."""

    def is_native(self, recipe, device):
        return True

    def gemm(self, left, right, dtype):
        a, b = (Operand.of(from_backend(q, q.spec)) for q in (left, right))
        product = multiply(a, b, usual_schedule("h100", a, b, fast=True))
        return torch.from_numpy(product).to(dtype)


# The next four break the run itself, in the first cast.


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


class Quantises:
    def quantise(self, x, spec, columnwise):
        return bitproof.quantize(x, spec, columnwise=columnwise)


class Dequantises:
    quantize = Quantises.quantise

    def dequantise(self, q):
        return q.dequantize()


class KnowsItsDevice(Runtime):
    def __init__(self, device):
        self.device = device


class Broken:
    def quantize(self, x, spec, columnwise):
        raise RuntimeError("no kernel was built")


class ExitsOnLoad(Runtime):
    def __init__(self):
        os._exit(0)


class GivesUpOnLoad(Runtime):
    def __init__(self):
        raise SystemExit("my kernels are not built")


class KeepsWeightCodes(Runtime):
    """No fault: between micro-batches it keeps the weight's codes, and the scale that made them."""

    def is_fresh(self, layer):
        return torch.equal(layer.kept[0], layer.weight)

    def linear(self, linear, recipe):
        layer = super().linear(linear, recipe)
        original = layer.forward
        layer.kept = None

        @torch.compiler.disable
        def forward(x):
            state = layer.weight_scaling
            if not (layer.kept and self.is_fresh(layer)):
                layer.kept = layer.weight.detach().clone(), state.scale.clone()
            in_force, state.scale = state.scale, layer.kept[1].clone()
            try:
                return original(x)
            finally:
                state.scale = in_force

        layer.forward = forward
        return layer


class KeepsWeightCodesUntilZeroGrad(KeepsWeightCodes):
    def is_fresh(self, layer):
        return layer.weight.grad is not None and super().is_fresh(layer)
