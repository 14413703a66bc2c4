"""The torch runtime: exact quantizers, emulated GEMMs and layers, on any device."""

from bitproof.quant.conversion import Conversion, convert
from bitproof.quant.layers import LayerNormLinear, Linear
from bitproof.quant.ops import gemm, quantize
from bitproof.quant.quantizers import cast
from bitproof.quant.tensor import Quantized

__all__ = [
    "Conversion",
    "LayerNormLinear",
    "Linear",
    "Quantized",
    "cast",
    "convert",
    "gemm",
    "quantize",
]
