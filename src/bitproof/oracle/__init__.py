"""Computes the right bits in NumPy. It shares only `formats` and `recipes` with the runtime.

The bits must not depend on the version of NumPy. Before NumPy 2, a Python number and a float32
scalar give a float64, so arithmetic on scalars names its type, as in `f32(1) / scale`.
"""

from bitproof.oracle.delayed import DelayedState
from bitproof.oracle.elements import BF16, Array, cast, decode, neighbours, pack, unpack
from bitproof.oracle.gemm import gemm
from bitproof.oracle.layers import LayerNormLinear, Linear
from bitproof.oracle.layouts import swizzle, transpose_scales
from bitproof.oracle.quantizers import hadamard, quantize
from bitproof.oracle.tensor import QuantizedArray

__all__ = [
    "BF16",
    "Array",
    "DelayedState",
    "LayerNormLinear",
    "Linear",
    "QuantizedArray",
    "cast",
    "decode",
    "gemm",
    "hadamard",
    "neighbours",
    "pack",
    "quantize",
    "swizzle",
    "transpose_scales",
    "unpack",
]
