"""torchao's prototype of MXFP8 training.

Its own module insists on GPU cast kernels, so this one calls the function behind it. On Blackwell
that gets the module's arguments. Elsewhere the casts are plain torch, and the GEMM is emulated
unless Blackwell is simulated.
"""

from torch import Tensor, nn
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import config
from torchao.quantization.quantize_.common import KernelPreference

from bitproof.backends.torchao.mx import BLOCK, check_cast_kernels
from bitproof.backends.torchao.support import as_bfloat16, check_blocks, is_native, runs_gpu_kernels
from bitproof.quant.elements import FP8_DTYPES
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import MXScaling, Recipe


class MXLinear(nn.Module):
    def __init__(self, linear: nn.Linear, recipe: Recipe) -> None:
        super().__init__()
        assert isinstance(recipe.input, MXScaling)
        self.weight, self.bias = linear.weight, linear.bias
        device = linear.weight.device
        self.native = all(is_native(spec, device) for spec in recipe.specs)
        with_kernels = self.native and runs_gpu_kernels(device) and recipe.input.rule == "rceil"
        if with_kernels:
            check_cast_kernels()
        self.arguments = (
            *(FP8_DTYPES[spec.format] for spec in recipe.specs),
            BLOCK,
            KernelPreference.AUTO if self.native else KernelPreference.EMULATED,
            config.MXFP8Dim0CastKernelChoice["TRITON" if with_kernels else "TORCH"],
            config.MXFP8Dim1CastKernelChoice["CUDA" if with_kernels else "TORCH"],
            config.ScaleCalculationMode(recipe.input.rule),
            False,  # wgrad_with_hp
        )

    def forward(self, x: Tensor) -> Tensor:
        for operand in (x, as_matrix(x).t(), self.weight.t()):
            check_blocks(operand, BLOCK)
        weight: Tensor = self.weight
        if self.native:
            x, weight = (as_bfloat16(t, "MXFP8") for t in (x, weight))
        y: Tensor = mx_mm.apply(x.contiguous(), weight, *self.arguments)
        return y if self.bias is None else y + self.bias.to(y.dtype)
