"""torchao's prototype of MXFP8: its quantizer, its emulated GEMM and its layout of scales."""

from typing import Any

import torch
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization.quantize_.common import KernelPreference

from bitproof.backends.torchao.support import check_blocks
from bitproof.quant import Quantized
from bitproof.quant.elements import FP8_DTYPES
from bitproof.recipes import MXScaling

BLOCK = 32


def quantize(matrix: Tensor, spec: MXScaling) -> list[Tensor]:
    """The codes, and then the scales."""
    check_blocks(matrix, BLOCK)
    rule = ScaleCalculationMode(spec.rule)
    scale, codes = to_mx(matrix.contiguous(), FP8_DTYPES[spec.format], BLOCK, rule)
    return [codes, scale.view(torch.uint8)]


def dequantize(q: Quantized) -> Tensor:
    return _to_torchao(q, torch.float32).dequantize(torch.float32)


def gemm(left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
    return torch.mm(_to_torchao(left, dtype), _to_torchao(right, dtype).t())


def swizzle(scales: Tensor) -> Tensor:
    return to_blocked(scales)


def _to_torchao(q: Quantized, dtype: torch.dtype) -> Any:
    data = q.codes.view(FP8_DTYPES[q.spec.format])
    check_blocks(data, BLOCK)
    scale = q.scales["scale_e8m0"].view(torch.float8_e8m0fnu)
    return MXTensor(data, scale, data.dtype, BLOCK, dtype, KernelPreference.EMULATED, None, False)
