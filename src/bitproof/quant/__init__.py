"""The torch runtime: exact quantizers, GEMMs and layers, on any device.

Each module calls the ones to its right:

    conversion -> layers -> function -> ops       a model, a layer, its autograd, the two operators
    conversion -> experts -> grouped -> ops       the same for experts, or else -> native_grouped
    ops -> quantizers -> scales, kernels          `quantize`: find amax, compute scales, encode
    ops -> native -> layouts                      `gemm` on tensor cores
    ops -> matmul -> cpu.matmul                   `gemm` emulated, in torch or by a CPU kernel
    kernels -> cpu.quantizers, cuda or plain      three versions of each pass over a matrix
    plain -> elements                             rounding and packing, for any format

`tensor` holds the result, `Quantized`. `delayed` holds a layer's scaling state, and `weight` a
weight that was gathered as codes. `tiles` has the geometry, and `xla` keeps float32 exact on XLA.

Four modules are guards. `memory` says which tensors a kernel may read, `derivatives` refuses a
second derivative, `subnormals` warns of a CPU that flushes them, and `forking` makes a fork safe.
"""

from bitproof.quant.conversion import Conversion, convert
from bitproof.quant.grouped import GroupedLinear
from bitproof.quant.layers import LayerNormLinear, Linear
from bitproof.quant.ops import gemm, quantize
from bitproof.quant.quantizers import cast
from bitproof.quant.tensor import Quantized

__all__ = [
    "Conversion",
    "GroupedLinear",
    "LayerNormLinear",
    "Linear",
    "Quantized",
    "cast",
    "convert",
    "gemm",
    "quantize",
]
