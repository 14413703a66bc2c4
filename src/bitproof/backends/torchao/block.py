"""torchao's prototype of blockwise FP8 training: its Triton quantizers, and its layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.prototype.blockwise_fp8_training import kernels
from torchao.prototype.blockwise_fp8_training.linear import fp8_blockwise_mm

from bitproof.backends.protocol import Unsupported
from bitproof.backends.torchao.support import as_bfloat16
from bitproof.quant import Quantized
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import FloatScaling

_BLOCK = 128


def quantize(matrix: Tensor, spec: FloatScaling, columnwise: bool) -> list[Tensor]:
    """The codes, and then the scales. The kernels write a weight's copies column-major."""
    if any(size % _BLOCK for size in matrix.shape):
        raise Unsupported(f"torchao's block scaling takes only whole tiles of {_BLOCK}")
    matrix = matrix.contiguous()
    if spec.tile[0] == 1:
        strips = (
            kernels.triton_fp8_blockwise_act_quant_transposed_lhs
            if columnwise
            else kernels.triton_fp8_blockwise_act_quant_lhs
        )
        return list(strips(matrix, _BLOCK))
    squares = (
        kernels.triton_fp8_blockwise_weight_quant_rhs
        if columnwise
        else kernels.triton_fp8_blockwise_weight_quant_transposed_rhs
    )
    return [part.t() for part in squares(matrix, _BLOCK)]


def dequantize(q: Quantized) -> Tensor:
    raise Unsupported("torchao's blockwise training decodes no tensor")


def gemm(left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
    raise Unsupported("torchao's blockwise GEMM is torch's scaled_mm: see the torch backend")


class BlockLinear(nn.Module):
    """The kernels take only whole tiles. Padding with zeros changes no scale and no sum."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows, weight = (as_bfloat16(t, "block scaling") for t in (as_matrix(x), self.weight))
        y = fp8_blockwise_mm.apply(_padded(rows), _padded(weight), _BLOCK, torch.bfloat16, False)
        y = y[: len(rows), : len(weight)].reshape(*x.shape[:-1], len(weight))
        return y if self.bias is None else y + self.bias.to(y.dtype)


def _padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % _BLOCK, 0, -len(matrix) % _BLOCK)).contiguous()
