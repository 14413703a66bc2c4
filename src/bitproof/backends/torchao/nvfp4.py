"""torchao's prototype of NVFP4: the quantizer with 1x16 tiles."""

import torch
from torch import Tensor
from torchao.prototype.mx_formats.kernels import f32_to_f4_unpacked
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)

from bitproof.backends.torchao.support import check_blocks
from bitproof.quant import Quantized
from bitproof.recipes import NVFP4Scaling

_BLOCK = 16


def cast(x: Tensor) -> Tensor:
    return f32_to_f4_unpacked(x.float())


def quantize(matrix: Tensor, spec: NVFP4Scaling) -> list[Tensor]:
    """The codes, the scales of the blocks, and the scale of the tensor."""
    check_blocks(matrix, _BLOCK)
    tensor_scale = per_tensor_amax_to_scale(matrix.abs().max())
    scale, codes = nvfp4_quantize(matrix.contiguous(), _BLOCK, tensor_scale)
    return [codes, scale.view(torch.uint8), tensor_scale.reshape(1, 1)]


def dequantize(q: Quantized) -> Tensor:
    scale = q.scales["scale_e4m3"].view(torch.float8_e4m3fn)
    tensor_scale = q.scales["tensor_scale"].reshape(())
    theirs = NVFP4Tensor(q.codes, scale, _BLOCK, torch.float32, tensor_scale)
    return theirs.dequantize(torch.float32)
