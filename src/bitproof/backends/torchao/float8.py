"""torchao.float8: the `current` and `rowwise` recipes."""

from collections.abc import Sequence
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
from torchao.float8.float8_utils import to_fp8_saturated

from bitproof.backends.protocol import Unsupported
from bitproof.backends.torchao.support import PER_ROW, PER_TENSOR, check_columns, is_native
from bitproof.formats import Format
from bitproof.parallel.gather import Split, all_gather_rows
from bitproof.quant import Quantized
from bitproof.quant.elements import FP8_DTYPES
from bitproof.recipes import FloatScaling, Recipe, Spec, Tile

_GRANULARITY: dict[Tile, Any] = {
    PER_TENSOR: ScalingGranularity.TENSORWISE,
    PER_ROW: ScalingGranularity.AXISWISE,
}


def cast(x: Tensor, fmt: Format) -> Tensor:
    return to_fp8_saturated(x, FP8_DTYPES[fmt])


def quantize(matrix: Tensor, spec: FloatScaling) -> list[Tensor]:
    """The codes, and then the scale."""
    fp8 = hp_tensor_to_float8_dynamic(
        matrix,
        FP8_DTYPES[spec.format],
        LinearMMConfig(),
        scaling_granularity=_GRANULARITY[spec.tile],
        axiswise_dim=-1 if spec.tile == PER_ROW else None,
        round_scales_to_power_of_2=spec.pow2,
    )
    return [fp8._data, fp8._scale.reshape(-1, 1)]


def dequantize(q: Quantized) -> Tensor:
    return _to_torchao(q, torch.float32, GemmInputRole.INPUT).to_original_precision()


def gemm(left: Quantized, right: Quantized, dtype: torch.dtype, fast: bool = False) -> Tensor:
    if is_native(left.spec, left.codes.device):
        check_columns(right.matrix_shape[0])
    a = _to_torchao(left, dtype, GemmInputRole.INPUT, fast)
    b = _to_torchao(right, dtype, GemmInputRole.WEIGHT, fast)
    return torch.mm(a, b.t())


def fast_accumulation() -> list[str]:
    """The adapter leaves this to torchao's default config."""
    config = Float8LinearConfig()
    gemms = {
        "fprop": config.gemm_config_output,
        "dgrad": config.gemm_config_grad_input,
        "wgrad": config.gemm_config_grad_weight,
    }
    return [name for name, its in gemms.items() if its.use_fast_accum]


def linear(plain: nn.Linear, recipe: Recipe) -> nn.Module:
    _check_features(plain, recipe)
    return convert_to_float8_training(plain, config=_config(recipe, plain.weight.device))


def all_gather(x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
    """torchao shares the amax and casts, as in its FSDP2 hook. The adapter moves the bytes."""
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
    plain: nn.Linear,
    recipe: Recipe,
    mesh: DeviceMesh,
    style: Literal["column", "row"],
    quantized_gather: bool,
) -> nn.Module:
    if any(size % mesh.size() for size in plain.weight.shape):
        raise Unsupported("torch's tensor-parallel styles take only even shards")
    _check_features(plain, recipe, *((mesh.size(), 1) if style == "column" else (1, mesh.size())))
    config = _config(recipe, plain.weight.device, pad_inner_dim=False)
    if style == "column":
        column = Float8ColwiseParallel if quantized_gather else ColwiseParallel
        plan = column(input_layouts=Shard(0))
    else:
        row = Float8RowwiseParallel if quantized_gather else RowwiseParallel
        plan = row(output_layouts=Shard(0))
    return parallelize_module(convert_to_float8_training(plain, config=config), mesh, plan)


def convert(model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool) -> None:
    device = next(model.parameters()).device
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name not in skip:
            _check_features(module, recipe)
    convert_to_float8_training(
        model,
        config=_config(recipe, device, enable_fsdp_float8_all_gather=quantized_gather),
        module_filter_fn=lambda _, name: name not in skip,
    )


def _check_features(plain: nn.Linear, recipe: Recipe, down: int = 1, across: int = 1) -> None:
    """`down` and `across` count the ranks over which the weight's two sides are split."""
    if is_native(recipe.input, plain.weight.device):
        check_columns(plain.out_features // down, plain.in_features // across)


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
        emulate=not is_native(recipe.input, device),
        **{"pad_inner_dim": True} | options,
    )


def _to_torchao(q: Quantized, dtype: torch.dtype, role: Any, fast: bool = False) -> Any:
    data = q.codes.view(FP8_DTYPES[q.spec.format])
    emulate = not is_native(q.spec, data.device)
    mm = ScaledMMConfig(emulate=emulate, use_fast_accum=fast, pad_inner_dim=True)
    per_row = q.spec.tile == PER_ROW
    scale = q.scales["scale"] if per_row else q.scales["scale"][0, 0]
    axis = -1 if per_row else None
    return Float8TrainingTensor(data, scale, dtype, LinearMMConfig(mm, mm, mm), role, axis)
