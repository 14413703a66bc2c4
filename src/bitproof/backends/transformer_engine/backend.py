"""The methods of the backend. `bitproof.backends.protocol` says what each must do."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex  # loaded by the import above
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformer_engine.pytorch.cpp_extensions import general_gemm

from bitproof import parallel
from bitproof.backends.protocol import Unsupported
from bitproof.backends.transformer_engine import gather, grouped, layers, recipes, support
from bitproof.backends.transformer_engine.tensors import from_te, to_te
from bitproof.quant import Quantized
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import DelayedScaling, Recipe, Spec


class TransformerEngine:
    define = staticmethod(support.define)

    def is_native(self, recipe: Recipe, device: torch.device) -> bool:
        """It emulates nothing: a recipe runs on tensor cores, or is unavailable."""
        return device.type == "cuda"

    def fast_accumulation(self, recipe: Recipe) -> Collection[str]:
        """Its default under delayed and current scaling, which the adapter does not change."""
        return ["fprop"] if recipe.input.tile == (None, None) else []

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        matrix = as_matrix(x)
        rows, columns = matrix.shape
        _check_input(matrix, spec)
        support.check_sizes("rows and columns", (rows, columns), support.block_unit(spec))
        q = from_te(recipes.quantizer(spec, x.device)(matrix), spec, (rows, columns), columnwise)
        if columnwise:
            return q
        return replace(q, codes=q.codes.reshape(*x.shape[:-1], -1), shape=tuple(x.shape))

    def dequantize(self, q: Quantized) -> Tensor:
        support.use_device_of(q.codes)
        return to_te(q).dequantize(dtype=torch.float32)

    def delayed(
        self, steps: Iterable[Tensor], spec: DelayedScaling
    ) -> Iterator[tuple[Quantized, Tensor, Tensor]]:
        """The scale moves by the fused update that Transformer Engine uses in training."""
        dtype = recipes.DTYPES[spec.format]
        scale = None
        history = torch.zeros(spec.history_len, 1)
        for x in steps:
            _check_input(x, spec)
            if scale is None:
                scale = torch.ones(1, device=x.device)
                history = history.to(x.device)
            rows, columns = as_matrix(x).shape
            q = te.Float8Quantizer(scale, history[0], dtype)(as_matrix(x))
            tex.fused_amax_and_scale_update_after_reduction(
                history[0].clone(), [history], [scale], spec.algo, dtype, spec.margin
            )
            yield from_te(q, spec, (rows, columns), False), scale, history[:, 0]

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return _gemm(left, right, dtype, promote=True)

    def fast_gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return _gemm(left, right, dtype, promote=False)

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        return layers.Linear(linear, recipe)

    def layernorm_linear(
        self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe
    ) -> nn.Module:
        return layers.LayerNormLinear(norm, linear, recipe)

    def grouped_linear(self, weight: Tensor, recipe: Recipe) -> nn.Module:
        return grouped.GroupedLinear(weight, recipe)

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        _check_input(x, spec)
        return gather.all_gather(x, spec, mesh.get_group(), columnwise)

    def parallel_linear(
        self,
        linear: nn.Linear,
        recipe: Recipe,
        mesh: DeviceMesh,
        style: gather.Style,
        quantized_gather: bool,
    ) -> nn.Module:
        return gather.ParallelLinear(linear, recipe, mesh.get_group(), style, quantized_gather)

    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool
    ) -> None:
        if quantized_gather:
            raise Unsupported(
                "under FSDP2, Transformer Engine gathers codes only if the parameters themselves "
                "are quantized, and this adapter keeps them in high precision"
            )
        support.use_device_of(next(model.parameters()))
        support.check_gpu(recipe.input)
        made: dict[nn.Module, nn.Module] = {}  # a layer may go by several names
        names = dict(model.named_modules(remove_duplicate=False))
        left = {names[name] for name in skip}
        chosen = {n: m for n, m in names.items() if isinstance(m, nn.Linear) and m not in left}
        for name, module in chosen.items():
            if type(module) is not nn.Linear:
                raise Unsupported(f"{name} is a {type(module).__name__}, not a plain nn.Linear")
            try:
                made[module] = made.get(module) or self.linear(module, recipe)
            except Unsupported as reason:
                raise Unsupported(f"cannot convert {name}: {reason}") from None
        for name, module in chosen.items():
            model.set_submodule(name, made[module].train(module.training))

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        parallel.shard(model, layers, **options)


def _gemm(left: Quantized, right: Quantized, dtype: torch.dtype, promote: bool) -> Tensor:
    support.use_device_of(left.codes)
    support.check_gpu(left.spec)
    (m, depth), (n, _) = left.matrix_shape, right.matrix_shape
    support.check_sizes("the rows of a GEMM's operands", (m, n), 16)
    support.check_sizes("the length of a sum", (depth,), support.depth_unit(left.spec))
    # cuBLAS is column-major, so it takes the operands in the other order.
    product, *_ = general_gemm(
        to_te(right), to_te(left), out_dtype=dtype, layout="TN", use_split_accumulator=promote
    )
    return product


def _check_input(x: Tensor, spec: Spec) -> None:
    support.use_device_of(x)
    support.check_gpu(spec)
    support.check_dtype(spec, x.dtype)
