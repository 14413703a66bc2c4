"""A user's backends, written against the docs of release 0.1.0. They must run unchanged."""

from dataclasses import replace

import torch

import bitproof
import bitproof.parallel
from bitproof import Quantized
from bitproof.backends import Unsupported
from bitproof.backends.runtime import Runtime
from bitproof.recipes import MXScaling


class Plain:
    """Its own names for the parameters, helpers beside the methods, and a definition of its own."""

    rounds_before_bias = False

    def define(self, s):
        if not isinstance(s, MXScaling):
            raise Unsupported("only MXFP8")
        return replace(s, rule="floor")

    def is_native(self, r, d):
        return False

    def quantize(self, tensor, s, transposed):
        q = self.quantize_rows(tensor, s, transposed)
        return Quantized(q.codes, {"scale_e8m0": q.scales["scale_e8m0"]}, s, q.shape)

    def quantize_rows(self, tensor, s, transposed):
        return bitproof.quantize(tensor, s, columnwise=transposed)

    def dequantize(self, quantized):
        return quantized.dequantize()

    def cast(self, tensor, to, random):
        return bitproof.cast(tensor, to, stochastic=random)

    def gemm(self, a, b, out):
        return (a.dequantize().double() @ b.dequantize().double().t()).to(out)

    def linear(self, module, r):
        bitproof.convert(module, r)
        return module


class Derived(Runtime):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def quantize(self, x, spec, columnwise):
        self.calls += 1
        return super().quantize(x, spec=spec, columnwise=columnwise)


def clip(parameters, max_norm, norm_type=2.0):
    return torch.tensor(bitproof.parallel.clip_grad_norm_(parameters, max_norm, norm_type))
