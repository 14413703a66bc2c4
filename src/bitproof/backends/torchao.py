"""The torchao package: float8 training, MXFP8 and its NVFP4 quantizer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao.float8 import CastConfig, Float8LinearConfig, convert_to_float8_training
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel
from torchao.float8.float8_training_tensor import (
    Float8TrainingTensor,
    GemmInputRole,
    LinearMMConfig,
    ScaledMMConfig,
)
from torchao.float8.float8_utils import EPS, to_fp8_saturated
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import config as mx_config
from torchao.prototype.mx_formats.kernels import f32_to_f4_unpacked
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization.quantize_.common import KernelPreference

from bitproof import parallel
from bitproof.backends.protocol import Unsupported
from bitproof.formats import E2M1, Format
from bitproof.parallel.gather import Split, all_gather_rows
from bitproof.quant import Quantized
from bitproof.quant.elements import FP8_DTYPES
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Recipe, Spec, Tile

_GRANULARITY: dict[Tile, Any] = {
    (None, None): ScalingGranularity.TENSORWISE,
    (1, None): ScalingGranularity.AXISWISE,
}
_NO_NVFP4_GEMM = "torchao's NVFP4 GEMM needs Blackwell, and this adapter does not drive it"


class TorchAO:
    rounds_before_bias = True

    def define(self, spec: Spec) -> Spec:
        match spec:
            case FloatScaling() if spec.tile in _GRANULARITY:
                return replace(spec, convention="torchao", epsilon=EPS)
            case FloatScaling():
                raise Unsupported(
                    "torchao's block scaling is Triton kernels, which this adapter does not drive"
                )
            case MXScaling():
                return replace(spec, on_inf="saturate")
            case NVFP4Scaling():
                return NVFP4Scaling(convention="torchao")
        raise Unsupported("torchao has no delayed scaling")

    def is_native(self, recipe: Recipe, device: torch.device) -> bool:
        return _is_native(recipe.input, device)

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        if x.numel() == 0:
            raise Unsupported("torchao takes no empty tensors")
        matrix = as_matrix(x).t() if columnwise else as_matrix(x)
        if isinstance(spec, FloatScaling):
            fp8 = hp_tensor_to_float8_dynamic(
                matrix,
                FP8_DTYPES[spec.format],
                LinearMMConfig(),
                scaling_granularity=_GRANULARITY[spec.tile],
                axiswise_dim=-1 if spec.tile[0] else None,
                round_scales_to_power_of_2=spec.pow2,
            )
            codes, scales = fp8._data, [fp8._scale.reshape(-1, 1)]
        elif isinstance(spec, MXScaling):
            _check_blocks(matrix, 32)
            scale, codes = to_mx(matrix.contiguous(), FP8_DTYPES[spec.format], 32, _rule(spec))
            scales = [scale.view(torch.uint8)]
        else:
            _check_blocks(matrix, 16)
            tensor_scale = per_tensor_amax_to_scale(matrix.abs().max())
            scale, codes = nvfp4_quantize(matrix.contiguous(), 16, tensor_scale)
            scales = [scale.view(torch.uint8), tensor_scale.reshape(1, 1)]
        named = dict(zip(spec.scale_names, scales, strict=True))
        return Quantized(codes.view(torch.uint8), named, spec, tuple(matrix.shape))

    def dequantize(self, q: Quantized) -> Tensor:
        theirs = _to_torchao(q, torch.float32, GemmInputRole.INPUT)
        is_float8 = isinstance(q.spec, FloatScaling)
        return theirs.to_original_precision() if is_float8 else theirs.dequantize(torch.float32)

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        if stochastic:
            raise Unsupported("torchao rounds stochastically only inside its GPU kernels")
        codes: Tensor = (
            f32_to_f4_unpacked(x.float()) if fmt == E2M1 else to_fp8_saturated(x, FP8_DTYPES[fmt])
        )
        return codes.view(torch.uint8)

    def swizzle(self, scales: Tensor) -> Tensor:
        return to_blocked(scales)

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        if isinstance(left.spec, NVFP4Scaling):
            raise Unsupported(_NO_NVFP4_GEMM)
        a = _to_torchao(left, dtype, GemmInputRole.INPUT)
        return torch.mm(a, _to_torchao(right, dtype, GemmInputRole.WEIGHT).t())

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        if isinstance(recipe.input, MXScaling):
            return _MXLinear(linear, recipe)
        if not isinstance(recipe.input, FloatScaling):
            raise Unsupported(_NO_NVFP4_GEMM)
        return convert_to_float8_training(linear, config=_config(recipe, linear.weight.device))

    def layernorm_linear(
        self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe
    ) -> nn.Module:
        return _NormThenLinear(norm, self.linear(linear, recipe))

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        """torchao shares the amax and casts, as in its FSDP2 hook. The adapter moves the bytes."""
        _check_gathers(spec)
        split = Split.of(x, mesh.get_group())
        if not all(split.rows):
            raise Unsupported("torchao takes no empty tensors")
        fp8 = hp_tensor_to_float8_dynamic(
            x, FP8_DTYPES[spec.format], LinearMMConfig(), reduce_amax=True, device_mesh=mesh
        )
        codes = all_gather_rows(fp8._data.view(torch.uint8), split)
        codes = codes.t().contiguous() if columnwise else codes
        return Quantized(codes, {"scale": fp8._scale.reshape(1, 1)}, spec, tuple(codes.shape))

    def parallel_linear(
        self,
        linear: nn.Linear,
        recipe: Recipe,
        mesh: DeviceMesh,
        style: Literal["column", "row"],
        quantized_gather: bool,
    ) -> nn.Module:
        _check_gathers(recipe.input)
        if any(size % mesh.size() for size in linear.weight.shape):
            raise Unsupported("torch's tensor-parallel styles take only even shards")
        config = _config(recipe, linear.weight.device, pad_inner_dim=False)
        if style == "column":
            column = Float8ColwiseParallel if quantized_gather else ColwiseParallel
            plan = column(input_layouts=Shard(0))
        else:
            row = Float8RowwiseParallel if quantized_gather else RowwiseParallel
            plan = row(output_layouts=Shard(0))
        return parallelize_module(convert_to_float8_training(linear, config=config), mesh, plan)

    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool
    ) -> None:
        if quantized_gather:
            _check_gathers(recipe.weight)
        if isinstance(recipe.input, FloatScaling):
            device = next(model.parameters()).device
            convert_to_float8_training(
                model,
                config=_config(recipe, device, enable_fsdp_float8_all_gather=quantized_gather),
                module_filter_fn=lambda _, name: name not in skip,
            )
            return
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear) and name not in skip:
                model.set_submodule(name, self.linear(module, recipe))

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        """`convert` has put torchao's own all-gather hooks on the weights."""
        options["quantized_gather"] = False
        parallel.shard(model, layers, **options)


def _config(recipe: Recipe, device: torch.device, **options: bool) -> Any:
    assert isinstance(recipe.input, FloatScaling)
    x, w, dy = (
        CastConfig(scaling_granularity=_GRANULARITY[s.tile], target_dtype=FP8_DTYPES[s.format])
        for s in recipe.specs
    )
    return Float8LinearConfig(
        cast_config_input=x,
        cast_config_weight=w,
        cast_config_grad_output=dy,
        round_scales_to_power_of_2=recipe.input.pow2,
        emulate=not _is_native(recipe.input, device),
        **{"pad_inner_dim": True} | options,
    )


def _check_gathers(spec: Spec) -> None:
    if spec.tile != (None, None):
        raise Unsupported("torchao gathers in low precision only under one scale for the tensor")


def _is_native(spec: Spec, device: torch.device) -> bool:
    return (
        isinstance(spec, FloatScaling)
        and device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 9)
    )


def _rule(spec: Spec) -> Any:
    assert isinstance(spec, MXScaling)
    return mx_config.ScaleCalculationMode(spec.rule)


def _check_blocks(x: Tensor, block: int) -> None:
    if x.dtype == torch.float16:
        raise Unsupported("torchao's MXFP8 and NVFP4 take no float16")
    if x.shape[-1] % block:
        raise Unsupported(f"torchao takes only whole blocks of {block}")


def _to_torchao(q: Quantized, dtype: torch.dtype, role: Any) -> Any:
    if isinstance(q.spec, NVFP4Scaling):
        scale = q.scales["scale_e4m3"].view(torch.float8_e4m3fn)
        return NVFP4Tensor(q.codes, scale, 16, dtype, q.scales["tensor_scale"].reshape(()))
    data = q.codes.view(FP8_DTYPES[q.spec.format])
    if isinstance(q.spec, MXScaling):
        _check_blocks(data, 32)
        scale = q.scales["scale_e8m0"].view(torch.float8_e8m0fnu)
        return MXTensor(data, scale, data.dtype, 32, dtype, KernelPreference.EMULATED, None, False)
    mm = ScaledMMConfig(emulate=not _is_native(q.spec, data.device), pad_inner_dim=True)
    scale, axis = (q.scales["scale"], -1) if q.spec.tile[0] else (q.scales["scale"][0, 0], None)
    return Float8TrainingTensor(data, scale, dtype, LinearMMConfig(mm, mm, mm), role, axis)


class _MXLinear(nn.Module):
    """torchao's MXFP8 autograd function, emulated. Its own module insists on GPU cast kernels."""

    def __init__(self, linear: nn.Linear, recipe: Recipe) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.arguments = (
            *(FP8_DTYPES[spec.format] for spec in recipe.specs),
            32,
            KernelPreference.EMULATED,
            mx_config.MXFP8Dim0CastKernelChoice.TORCH,
            mx_config.MXFP8Dim1CastKernelChoice.TORCH,
            _rule(recipe.input),
            False,  # wgrad_with_hp
        )

    def forward(self, x: Tensor) -> Tensor:
        for operand in (x, as_matrix(x).t(), self.weight.t()):
            _check_blocks(operand, 32)
        y: Tensor = mx_mm.apply(x.contiguous(), self.weight, *self.arguments)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _NormThenLinear(nn.Module):
    """torchao has no fused layer, so torch's norm goes before its linear layer.

    The norm runs in float32: given bf16, torch's CPU kernel also sums its gradients in bf16.
    """

    def __init__(self, norm: nn.Module, linear: nn.Module) -> None:
        super().__init__()
        self.norm, self.linear = norm, linear

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        widened = {name: value.float() for name, value in self.norm.named_parameters()}
        ln_out = torch.func.functional_call(self.norm, widened, x.float()).to(x.dtype)
        return self.linear(ln_out), ln_out
