"""torchao's prototype of MoE training in MXFP8. It is emulated, except on a real Blackwell."""

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torchao.prototype.moe_training.mxfp8_grouped_mm import _to_mxfp8_then_scaled_grouped_mm
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.quantization.quantize_.common import KernelPreference

from bitproof.backends.protocol import Unsupported
from bitproof.backends.torchao.mx import BLOCK, check_cast_kernels
from bitproof.backends.torchao.support import check_blocks, is_native, runs_gpu_kernels
from bitproof.quant.layers import activation_dtype
from bitproof.recipes import MXScaling


class MXGroupedLinear(nn.Module):
    def __init__(self, weight: Tensor, spec: MXScaling) -> None:
        super().__init__()
        for operand in (weight, weight.transpose(1, 2)):
            check_blocks(operand, BLOCK)
        native = is_native(spec, weight.device)
        if native and not runs_gpu_kernels(weight.device):
            raise Unsupported("on Blackwell, torchao's grouped GEMM needs its own GPU kernels")
        if native:
            check_cast_kernels()
        self.kernels = KernelPreference.AUTO if native else KernelPreference.EMULATED
        self.rule = ScaleCalculationMode(spec.rule)

    @_disable_dynamo
    def forward(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        if activation_dtype(x) != torch.bfloat16:
            raise Unsupported("torchao's grouped GEMM trains only in bfloat16")
        return _to_mxfp8_then_scaled_grouped_mm(
            x.bfloat16().contiguous(),
            weight.bfloat16().contiguous().transpose(1, 2),
            ends,
            kernel_preference=self.kernels,
            scale_calculation_mode=self.rule,
            pad_token_groups_for_grouped_mm=bool((ends % BLOCK).any() or len(x) % BLOCK),
        )
