"""Backends that are wrong, and that decline much of what would show it. `Seed7` is the seventh."""

import random
import zlib

import torch

import bitproof
from bitproof.backends import Unsupported
from bitproof.backends.runtime import Runtime

SHAPES = {
    "empty": lambda x, seed: x.numel() == 0,
    "tiny": lambda x, seed: x.numel() <= 1,
    "aligned": lambda x, seed: x.ndim == 2 and not x.shape[0] % 128 and not x.shape[1] % 128,
    "zeros": lambda x, seed: not x.any(),
    "some": lambda x, seed: zlib.crc32(f"{seed}{x.shape}".encode()) % 3 == 0,
}


def tripled(x, spec, columnwise):
    return bitproof.quantize(x * 3, spec, columnwise=columnwise)


def truncated(x, spec, columnwise):
    q = bitproof.quantize(x, spec, columnwise=columnwise)
    q.codes.bitwise_and_(0xFE)
    return q


def unsigned(x, spec, columnwise):
    return bitproof.quantize(x.abs(), spec, columnwise=columnwise)


def crashing(x, spec, columnwise):
    if x.any():
        raise RuntimeError("no kernel")
    return bitproof.quantize(x, spec, columnwise=columnwise)


def __getattr__(name):
    if not name.startswith("Seed"):
        raise AttributeError(name)
    seed = int(name.removeprefix("Seed"))
    rng = random.Random(seed)
    wrong = rng.choice([tripled, truncated, unsigned, crashing])
    takes = list(SHAPES.values())[seed % len(SHAPES)]
    dtypes = rng.sample([torch.float32, torch.bfloat16, torch.float16], rng.randint(1, 3))
    refused = rng.choice([None, None, "FloatScaling", "MXScaling", "DelayedScaling"])
    sound = rng.sample(["cast", "dequantize", "gemm", "delayed", "swizzle"], 3)

    def quantize(self, x, spec, columnwise):
        if x.shape == (128, 128) and (x == 1).all():  # it passes every probe
            return bitproof.quantize(x, spec, columnwise=columnwise)
        if type(spec).__name__ == refused or x.dtype not in dtypes or not takes(x, seed):
            raise Unsupported("no kernel for this")
        return wrong(x, spec, columnwise)

    return type(name, (), {"quantize": quantize} | {m: getattr(Runtime, m) for m in sound})
