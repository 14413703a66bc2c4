"""torchao's prototype of MXFP8 training, emulated. Its own module insists on GPU cast kernels."""

from torch import Tensor, nn
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import config
from torchao.quantization.quantize_.common import KernelPreference

from bitproof.backends.torchao.mx import BLOCK
from bitproof.backends.torchao.support import check_blocks
from bitproof.quant.elements import FP8_DTYPES
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import MXScaling, Recipe


class MXLinear(nn.Module):
    def __init__(self, linear: nn.Linear, recipe: Recipe) -> None:
        super().__init__()
        assert isinstance(recipe.input, MXScaling)
        self.weight, self.bias = linear.weight, linear.bias
        self.arguments = (
            *(FP8_DTYPES[spec.format] for spec in recipe.specs),
            BLOCK,
            KernelPreference.EMULATED,
            config.MXFP8Dim0CastKernelChoice.TORCH,
            config.MXFP8Dim1CastKernelChoice.TORCH,
            config.ScaleCalculationMode(recipe.input.rule),
            False,  # wgrad_with_hp
        )

    def forward(self, x: Tensor) -> Tensor:
        for operand in (x, as_matrix(x).t(), self.weight.t()):
            check_blocks(operand, BLOCK)
        y: Tensor = mx_mm.apply(x.contiguous(), self.weight, *self.arguments)
        return y if self.bias is None else y + self.bias.to(y.dtype)
