"""Quantization-aware training: linear layers multiply rounded operands in high precision.

The rounding is torchao's, as in axolotl. The weights stay float32, and are saved unrounded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.errors import BadInput
from bitproof.train import bfloat16
from bitproof.train.config.schema import Qat

Rounding = Callable[[Tensor], Tensor]


class FakeQuantizedLinear(nn.Linear):
    """torchao's own layer for NVFP4 needs a Blackwell GPU, so one layer here serves every dtype."""

    round_input: Rounding
    round_weight: Rounding
    enabled: bool

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return bfloat16.linear(x, self.weight, self.bias)
        return bfloat16.linear(self.round_input(x), self.round_weight(self.weight), self.bias)


def convert(model: nn.Module, settings: Qat) -> dict[str, FakeQuantizedLinear]:
    """Converts every plain linear layer in place, the first and the last too, and returns them."""
    layers = {}
    grouped = settings.weight_dtype != "float8_e4m3fn"
    for name, layer in list(model.named_modules()):
        if type(layer) is not nn.Linear:
            continue
        if grouped and layer.in_features % settings.group_size:
            raise BadInput(
                f"qat.group_size: {settings.group_size} does not divide the {layer.in_features} "
                f"inputs of {name}"
            )
        layer.__class__ = FakeQuantizedLinear
        assert isinstance(layer, FakeQuantizedLinear)
        layer.round_input, layer.round_weight = _roundings(settings)
        layer.enabled = not settings.fake_quant_after_n_steps
        layers[name] = layer
    if not layers:
        raise BadInput("qat: the model has no plain nn.Linear")
    return layers


def describe(settings: Qat) -> str:
    inputs = _input_dtype(settings)
    said = f"qat rounds its weight to {settings.weight_dtype}"
    return f"{said}, and its input to {inputs}" if inputs else said


def _input_dtype(settings: Qat) -> str | None:
    """As in axolotl, MXFP4 rounds the inputs whether or not the config asks for it."""
    return "mxfp4" if settings.weight_dtype == "mxfp4" else settings.activation_dtype


def _roundings(settings: Qat) -> tuple[Rounding, Rounding]:
    """The rounding of a layer's input, and that of its weight."""
    from torchao.quantization.qat import FakeQuantizerBase
    from torchao.quantization.qat import fake_quantize_config as configs

    def rounding(dtype: str | None) -> Rounding:
        config: Any
        match dtype:
            case None:
                return nn.Identity()
            case "nvfp4" | "mxfp4":
                through = _through_nvfp4 if dtype == "nvfp4" else _through_mxfp4
                return lambda x: _StraightThrough.apply(x, through)
            case "int8":
                config = configs.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
            case "int4":
                # This picks the grid: asymmetric beside int8 inputs, and otherwise symmetric.
                beside_int8 = settings.activation_dtype == "int8"
                inputs = torch.bfloat16 if beside_int8 else torch.float8_e4m3fn
                config = configs.Int4WeightFakeQuantizeConfig(settings.group_size, inputs)
            case _:
                config = configs.Float8FakeQuantizeConfig(torch.float8_e4m3fn)
        return FakeQuantizerBase.from_config(config)

    return rounding(_input_dtype(settings)), rounding(settings.weight_dtype)


class _StraightThrough(torch.autograd.Function):
    """Rounds a tensor, and passes its gradient back unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, through: Rounding) -> Tensor:
        return through(x.flatten(0, -2).contiguous()).reshape(x.shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def _through_nvfp4(x: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    amax = x.abs().max()
    scale = per_tensor_amax_to_scale(torch.where(amax > 0, amax, 1))  # a scale of 0 would give NaN
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)


def _through_mxfp4(x: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    codes = MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
    return codes.dequantize(x.dtype)
