"""The methods of the backend. Each hands over to the module of the recipe at hand.

torchao moves its prototypes from release to release. Each of those modules is imported on its own,
so one that does not fit the installed torchao makes only its own cases skip. float8 is no
prototype: if it does not load, neither does the backend.
"""

from collections.abc import Collection, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import torch
import torchao
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from bitproof import parallel
from bitproof.backends.protocol import Unsupported
from bitproof.backends.torchao import float8, sources, support
from bitproof.errors import brief
from bitproof.formats import E2M1, E4M3, Format
from bitproof.quant import Quantized
from bitproof.quant.elements import FP8_DTYPES
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Recipe, Spec

_NO_FP4_GEMM = "torchao's FP4 GEMMs need Blackwell, and this adapter does not drive them"
# Each module of this package that imports a prototype, and what users know that prototype as.
_PARTS = {
    "mx": "MXFP8",
    "mx_layer": "MXFP8 training",
    "mx_experts": "MoE training",
    "nvfp4": "NVFP4",
    "block": "block scaling",
}
_PART_OF_SPEC = {MXScaling: "mx", NVFP4Scaling: "nvfp4"}


@cache
def _import(part: str) -> ModuleType | str:
    """The module, or why it cannot be imported."""
    try:
        return import_module(f"{__package__}.{part}")
    except Exception as error:
        return f"the {_PARTS[part]} of torchao {torchao.__version__} does not load: {brief(error)}"


_IMPORTED = {part: _import(part) for part in _PARTS if part != "block"}  # that one needs Triton


def _part(name: str) -> ModuleType:
    if isinstance(found := _IMPORTED.get(name) or _import(name), str):
        raise Unsupported(found)
    return found


def _part_for(spec: Spec) -> ModuleType:
    if support.is_block(spec):
        return _part("block")
    return float8 if isinstance(spec, FloatScaling) else _part(_PART_OF_SPEC[type(spec)])


class TorchAO:
    rounds_before_bias = True

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = torch.device(device)

    def define(self, spec: Spec) -> Spec:
        return support.define(spec, self._device)

    def is_native(self, recipe: Recipe, device: torch.device) -> bool:
        return support.is_native(recipe.input, device)

    def fast_accumulation(self, recipe: Recipe) -> Collection[str]:
        return float8.fast_accumulation() if isinstance(recipe.input, FloatScaling) else ()

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        if x.numel() == 0:
            raise Unsupported("torchao takes no empty tensors")
        part = _part_for(spec)
        given = as_matrix(x)
        matrix = given.t() if columnwise else given
        if support.is_block(spec):
            codes, *scales = part.quantize(given, spec, columnwise)
        elif isinstance(spec, MXScaling) and part.trains_with_kernels(given, spec):
            codes, *scales = part.quantize_with_kernels(given, columnwise)
        else:
            codes, *scales = part.quantize(matrix, spec)
        named = dict(zip(spec.scale_names, scales, strict=True))
        return Quantized(codes.view(torch.uint8), named, spec, tuple(matrix.shape))

    def source(self, spec: Spec) -> str:
        return sources.for_spec(spec)

    def dequantize(self, q: Quantized) -> Tensor:
        return _part_for(q.spec).dequantize(q)

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        if stochastic:
            raise Unsupported("torchao rounds stochastically only inside its GPU kernels")
        if fmt == E2M1:
            return _part("nvfp4").cast(x).view(torch.uint8)
        if fmt not in FP8_DTYPES:
            raise Unsupported(f"this adapter drives no cast of torchao's to {fmt}")
        return float8.cast(x, fmt).view(torch.uint8)

    def swizzle(self, scales: Tensor) -> Tensor:
        return _part("mx").swizzle(scales)

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        if left.spec.format == E2M1:
            raise Unsupported(_NO_FP4_GEMM)
        return _part_for(left.spec).gemm(left, right, dtype)

    def fast_gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return float8.gemm(left, right, dtype, fast=True)

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        if recipe.input.format == E2M1:
            raise Unsupported(_NO_FP4_GEMM)
        if isinstance(recipe.input, MXScaling):
            return _part("mx_layer").MXLinear(linear, recipe)
        if support.is_block(recipe.input):
            return _part("block").BlockLinear(linear)
        return float8.linear(linear, recipe)

    def layernorm_linear(
        self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe
    ) -> nn.Module:
        return _NormThenLinear(norm, self.linear(linear, recipe))

    def grouped_linear(self, weight: Tensor, recipe: Recipe) -> nn.Module:
        if not all(isinstance(spec, MXScaling) and spec.format == E4M3 for spec in recipe.specs):
            raise Unsupported("this adapter drives torchao's MoE training only in MXFP8")
        return _part("mx_experts").MXGroupedLinear(weight, recipe.input)

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        support.check_gathers(spec)
        return float8.all_gather(x, spec, mesh, columnwise)

    def parallel_linear(
        self,
        linear: nn.Linear,
        recipe: Recipe,
        mesh: DeviceMesh,
        style: Literal["column", "row"],
        quantized_gather: bool,
    ) -> nn.Module:
        support.check_gathers(recipe.input)
        return float8.parallel_linear(linear, recipe, mesh, style, quantized_gather)

    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool
    ) -> None:
        if quantized_gather:
            support.check_gathers(recipe.weight)
        if isinstance(recipe.input, FloatScaling) and not support.is_block(recipe.input):
            float8.convert(model, recipe, skip, quantized_gather)
            return
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear) and name not in skip:
                model.set_submodule(name, self.linear(module, recipe))

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        """`convert` has put torchao's own all-gather hooks on the weights, so ours stay off."""
        options["quantized_gather"] = False
        parallel.shard(model, layers, **options)


class _NormThenLinear(nn.Module):
    """torchao has no fused layer, so torch's norm goes before its linear layer.

    The norm runs in float32: given bf16, torch's CPU kernel also sums its gradients in bf16.
    """

    def __init__(self, norm: nn.Module, linear: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.linear = linear

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        widened = {name: value.float() for name, value in self.norm.named_parameters()}
        ln_out = torch.func.functional_call(self.norm, widened, x.float()).to(x.dtype)
        return self.linear(ln_out), ln_out
