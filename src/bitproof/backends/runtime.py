"""bitproof's own runtime as a backend. `protocol` says what each method must do."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from glob import escape
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from bitproof import parallel, quant
from bitproof.backends.protocol import Unsupported
from bitproof.errors import BadInput
from bitproof.formats import Format
from bitproof.parallel import grad_norm
from bitproof.parallel.xla_fsdp import XLAFSDPStrategy
from bitproof.quant import Quantized, layouts, native, quantizers
from bitproof.quant.delayed import DelayedState
from bitproof.quant.experts import has_experts
from bitproof.quant.quantizers import amax_of, why_not_computed
from bitproof.recipes import DelayedScaling, Recipe, Spec


class Runtime:
    """It also serves as a base class, for a backend that replaces only some of the methods."""

    rounds_before_bias = False

    def define(self, spec: Spec) -> Spec:
        return spec

    def is_native(self, recipe: Recipe, device: torch.device) -> bool:
        return native.supports_recipe(recipe, device)

    def fast_accumulation(self, recipe: Recipe) -> Collection[str]:
        return ()

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        _require_computed(spec)
        return quant.quantize(x, spec, columnwise=columnwise)

    def dequantize(self, q: Quantized) -> Tensor:
        return q.dequantize()

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        return quant.cast(x, fmt, stochastic=stochastic)

    def hadamard(self, x: Tensor) -> Tensor:
        return quantizers.hadamard(x)

    def swizzle(self, scales: Tensor) -> Tensor:
        return layouts.swizzle(scales)

    def transpose_scales(self, scales: Tensor) -> Tensor:
        return layouts.transpose_scales(scales)

    def delayed(
        self, steps: Iterable[Tensor], spec: DelayedScaling
    ) -> Iterator[tuple[Quantized, Tensor, Tensor]]:
        state = DelayedState(spec)
        for x in steps:
            q = quant.quantize(x, spec, scale=state.to(x.device).scale)
            state.record(amax_of(x))
            state.update()
            yield q, state.scale, state.amax_history

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return quant.gemm(left, right, dtype=dtype)

    def fast_gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        if not native.supports(left.spec, right.spec, left.codes.device):
            raise Unsupported("only tensor cores have fast accumulation")
        return native.gemm(left, right, None, dtype, fast=True)

    def gemm_to_fp8(self, left: Quantized, right: Quantized, fmt: Format, scale: Tensor) -> Tensor:
        return quant.cast(self.gemm(left, right, torch.float32) * scale, fmt)

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        _require_computed(*recipe.specs)
        quant.convert(linear, recipe)
        return linear

    def layernorm_linear(
        self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe
    ) -> nn.Module:
        _require_computed(*recipe.specs)
        layer = quant.LayerNormLinear(
            linear.in_features,
            linear.out_features,
            device=linear.weight.device,
            recipe=recipe,
            normalization="LayerNorm" if isinstance(norm, nn.LayerNorm) else "RMSNorm",
            eps=norm.eps or 0.0,
            return_layernorm_output=True,
        )
        layer.weight, layer.bias = linear.weight, linear.bias
        layer.layer_norm_weight, layer.layer_norm_bias = norm.weight, getattr(norm, "bias", None)
        return layer

    def grouped_linear(self, weight: Tensor, recipe: Recipe) -> nn.Module:
        _require_computed(*recipe.specs)
        if weight.device.type == "xla":
            raise Unsupported("XLA would compile anew for each size of a group")
        return quant.GroupedLinear(len(weight), recipe, weight.device)

    clip_grad_norm = staticmethod(grad_norm.clip_grad_norm_)
    fsdp2_clip_grad_norm = staticmethod(grad_norm.fsdp2_clip_grad_norm)
    xla_strategy: type[XLAFSDPStrategy] = XLAFSDPStrategy

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        try:
            return parallel.all_gather_quantized(x, spec, mesh.get_group(), columnwise=columnwise)
        except BadInput as refusal:
            raise Unsupported(str(refusal)) from None

    def parallel_linear(
        self,
        linear: nn.Linear,
        recipe: Recipe,
        mesh: DeviceMesh,
        style: Literal["column", "row"],
        quantized_gather: bool,
    ) -> nn.Module:
        _require_computed(*recipe.specs)
        split = parallel.column_parallel if style == "column" else parallel.row_parallel
        quant.convert(linear, recipe)
        assert isinstance(linear, quant.Linear)
        return split(linear, mesh, quantized_gather=quantized_gather)

    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool
    ) -> None:
        if quantized_gather and isinstance(recipe.weight, DelayedScaling):
            raise Unsupported("under delayed scaling, FSDP2 gathers weights in high precision")
        _require_computed(*recipe.specs)
        # The caller converts experts, through `grouped_linear`.
        experts = [name for name, module in model.named_modules() if has_experts(module)]
        quant.convert(model, recipe, skip=map(escape, [*skip, *experts]), routers=True)

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        parallel.shard(model, layers, **options)


def _require_computed(*specs: Spec) -> None:
    """A subclass may define its own quantizer in a way that these layers cannot follow."""
    if reason := next(filter(None, map(why_not_computed, specs)), None):
        raise Unsupported(reason)
