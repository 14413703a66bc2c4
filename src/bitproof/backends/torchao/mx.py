"""torchao's prototype of MX formats: its quantizers, its GEMM and its layout of scales."""

from typing import Any

import torch
from torch import Tensor
from torchao.prototype.mx_formats import kernels
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization.quantize_.common import KernelPreference

from bitproof.backends.protocol import Unsupported
from bitproof.backends.torchao.support import (
    check_blocks,
    check_columns,
    is_native,
    runs_gpu_kernels,
)
from bitproof.formats import E2M1
from bitproof.quant import Quantized
from bitproof.quant.elements import FP8_DTYPES
from bitproof.recipes import MXScaling

BLOCK = 32
DTYPES = FP8_DTYPES | {E2M1: torch.float4_e2m1fn_x2}


def quantize(matrix: Tensor, spec: MXScaling) -> list[Tensor]:
    """The codes, and then the scales, from the quantizer in plain torch."""
    check_blocks(matrix, BLOCK)
    rule = ScaleCalculationMode(spec.rule)
    scale, codes = to_mx(matrix.contiguous(), DTYPES[spec.format], BLOCK, rule)
    return [codes, scale.view(torch.uint8)]


def trains_with_kernels(matrix: Tensor, spec: MXScaling) -> bool:
    """Whether torchao's training would hand this matrix to its Triton and CUDA quantizers."""
    on_blackwell = is_native(spec, matrix.device) and runs_gpu_kernels(matrix.device)
    whole = not any(size % BLOCK for size in matrix.shape)
    return on_blackwell and whole and spec.rule == "rceil" and matrix.dtype == torch.bfloat16


def quantize_with_kernels(matrix: Tensor, columnwise: bool) -> list[Tensor]:
    check_cast_kernels()
    if columnwise:
        _, codes, _, scale = kernels.mxfp8_quantize_cuda(
            matrix.contiguous(), rowwise=False, colwise=True, scaling_mode="rceil"
        )
        codes = codes.t()
    else:
        codes, scale = kernels.triton_to_mxfp8_dim0(matrix.contiguous(), BLOCK, "rceil")
    return [codes, scale.view(torch.uint8).reshape(len(codes), -1)]


def check_cast_kernels() -> None:
    """torchao imports even if its extension does not load, as beside another version of torch."""
    name = "torchao::mxfp8_quantize"
    defined = hasattr(torch.ops.torchao, "mxfp8_quantize")
    if not (defined and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")):
        raise Unsupported("torchao's MXFP8 training needs its CUDA extension, which did not load")


def dequantize(q: Quantized) -> Tensor:
    return _to_torchao(q, torch.float32).dequantize(torch.float32)


def gemm(left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
    native = all(is_native(q.spec, q.codes.device) for q in (left, right))
    if native:
        check_columns(right.matrix_shape[0])
        if dtype != torch.bfloat16:
            raise Unsupported("on tensor cores, torchao's MXFP8 GEMM gives only bfloat16")
    return torch.mm(_to_torchao(left, dtype, native), _to_torchao(right, dtype, native).t())


def swizzle(scales: Tensor) -> Tensor:
    return to_blocked(scales)


def _to_torchao(q: Quantized, dtype: torch.dtype, native: bool = False) -> Any:
    element = DTYPES[q.spec.format]
    data = q.codes if q.spec.format == E2M1 else q.codes.view(element)
    check_blocks(data, BLOCK // q.spec.format.codes_per_byte)
    scale = q.scales["scale_e8m0"].view(torch.float8_e8m0fnu)
    preference = KernelPreference.AUTO if native else KernelPreference.EMULATED
    return MXTensor(data, scale, element, BLOCK, dtype, preference, None, False)
