"""Column- and row-parallel `Linear`, with sequence parallelism along dimension 0.

A column-parallel layer gathers its input, and a row-parallel one the gradient of its output. Every
other operand is quantized with its local amax, and partial products are summed after rounding.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from bitproof.errors import BadInput
from bitproof.parallel.gather import QuantizedShard, Split, all_gather_rows, reduce_scatter_rows
from bitproof.parallel.grad_norm import to_local_if_dtensor
from bitproof.parallel.weights import with_local
from bitproof.quant import Linear, Quantized, gemm, quantize
from bitproof.quant.delayed import DelayedState
from bitproof.quant.derivatives import first_order
from bitproof.quant.elements import check_devices, check_input
from bitproof.quant.function import States, end_step, tied_to_operands
from bitproof.quant.layers import activation_dtype
from bitproof.quant.ops import flatten, unflatten
from bitproof.quant.quantizers import amax_of
from bitproof.quant.tiles import as_matrix
from bitproof.quant.weight import quantize_weight
from bitproof.recipes import Recipe, Spec, transposes


def column_parallel(layer: Linear, mesh: DeviceMesh, *, quantized_gather: bool = True) -> Linear:
    """Split the output features in place. The layer takes this rank's rows and returns all rows."""
    return _parallelize(layer, mesh, True, quantized_gather)


def row_parallel(layer: Linear, mesh: DeviceMesh, *, quantized_gather: bool = True) -> Linear:
    """Split the input features in place. The layer takes all rows and returns this rank's rows."""
    return _parallelize(layer, mesh, False, quantized_gather)


def _parallelize(layer: Linear, mesh: DeviceMesh, column: bool, as_codes: bool) -> Linear:
    if type(layer) is not Linear:
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise BadInput(f"tensor parallelism takes an unsharded bitproof.Linear, not {kind}")
    if mesh.ndim != 1:
        raise BadInput(f"tensor parallelism takes a 1D mesh, such as mesh['tp'], not {mesh.ndim}D")
    placements = {
        "weight": dtensor.Shard(0 if column else 1),
        "bias": dtensor.Shard(0) if column else dtensor.Replicate(),
    }
    for name, parameter in list(layer.named_parameters(recurse=False)):
        split = dtensor.distribute_tensor(parameter.detach(), mesh, [placements[name]])
        setattr(layer, name, nn.Parameter(split, parameter.requires_grad))
    for state in layer.children():
        if isinstance(state, DelayedState):
            state.groups += (mesh.get_group(),)
    layer.__class__ = ParallelLinear
    assert isinstance(layer, ParallelLinear)
    layer.mesh = mesh
    layer.column = column
    layer.as_codes = as_codes
    return layer


class ParallelLinear(Linear):
    mesh: DeviceMesh
    column: bool  # column-parallel, or else row-parallel
    as_codes: bool  # whether the gather moves codes and scales, or else the activation dtype

    def forward(self, input: Tensor) -> Tensor:
        # The sizes of other ranks' shards are data, which a compiled graph cannot branch on.
        return torch.compiler.disable(self._forward)(input)

    def _forward(self, input: Tensor) -> Tensor:
        check_input(input)
        weight = _Local.apply(self.weight)
        bias = None if self.bias is None else to_local_if_dtensor(self.bias)
        check_devices(input=input, weight=weight, bias=bias)
        group = self.mesh.get_group()
        if input.ndim < 2 or input.shape[-1] != weight.shape[1]:
            raise BadInput(f"expected rows of {weight.shape[1]} features, not {tuple(input.shape)}")
        x = as_matrix(input.to(activation_dtype(input)))
        between = input.shape[1:-1]  # the dimensions between the sequence and the features
        if self.column:
            split = Split.of(x, group)
        else:
            split = Split.chunks(len(input), group, unit=math.prod(between))
        plan = _Plan(self.recipe, self._states(), split, self.column, self.as_codes)
        y, _ = _Function.apply(x, weight, bias, plan)
        return y.reshape(len(y) // math.prod(between), *between, y.shape[1])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, parallel={'column' if self.column else 'row'}"


class _Local(torch.autograd.Function):
    """`to_local`, with a gradient that has the weight's own strides.

    In torch 2.9 that of an uneven split has others, and is then gathered whole on every rank.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return to_local_if_dtensor(weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return with_local(ctx.weight, grad)


@dataclass(frozen=True)
class _Plan:
    recipe: Recipe
    states: States
    split: Split  # how the rows of the sequence are divided among the ranks
    column: bool
    as_codes: bool

    def scales(self) -> list[Tensor | None]:
        return [state.scale for state in self.states] or [None] * 3

    def copies(
        self, x: Tensor, spec: Spec, scale: Tensor | None, wanted: list[bool], *, gather: bool
    ) -> dict[bool, Quantized]:
        """Quantize x, or with `gather` the x of all ranks, for each `columnwise` in `wanted`."""
        if not (gather and self.as_codes):
            whole = all_gather_rows(x, self.split) if gather and wanted else x
            return {c: quantize(whole, spec, columnwise=c, scale=scale) for c in wanted}
        if len(wanted) == 2 and transposes(spec):
            row = QuantizedShard(x, spec, False, self.split, scale).gather()
            return {False: row, True: row.transposed()}
        return {c: QuantizedShard(x, spec, c, self.split, scale).gather() for c in wanted}


class _Function(torch.autograd.Function):
    """Saves only this rank's input. A column-parallel layer gathers it again for wgrad."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan
    ) -> tuple[Tensor, Tensor]:
        recipe = plan.recipe
        x_scale, w_scale, _ = plan.scales()
        w_col = quantize_weight(weight, recipe.weight, columnwise=True, scale=w_scale)
        link = x.new_empty(0)  # see `tied_to_operands`
        ctx.save_for_backward(link, x, *flatten(w_col))
        ctx.plan = plan
        ctx.w_amax = amax_of(weight) if plan.states else None
        x_row = plan.copies(x, recipe.input, x_scale, [False], gather=plan.column)[False]
        w_row = quantize_weight(weight, recipe.weight, scale=w_scale)
        if plan.column:
            return gemm(x_row, w_row, bias, x.dtype), link
        y = reduce_scatter_rows(gemm(x_row, w_row, dtype=x.dtype), plan.split)
        y = y.clone() if bias is None else (y.float() + bias.float()).to(x.dtype)
        return y, link

    @staticmethod
    def backward(ctx: Any, given: Tensor, _link: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        recipe = plan.recipe
        link, x, *w_col = ctx.saved_tensors
        x = x.detach()
        dy = given.detach()
        x_scale, _, dy_scale = plan.scales()
        needs_dgrad, needs_wgrad, needs_bgrad = ctx.needs_input_grad[:3]
        wanted = [False] * needs_dgrad + [True] * needs_wgrad
        dys = plan.copies(dy, recipe.grad_output, dy_scale, wanted, gather=not plan.column)
        dgrad = wgrad = bgrad = None
        if needs_dgrad:
            dgrad = gemm(dys[False], unflatten(w_col, recipe.weight, dy.shape[1]), dtype=dy.dtype)
            dgrad = reduce_scatter_rows(dgrad, plan.split) if plan.column else dgrad
        if needs_wgrad:
            x_col = plan.copies(x, recipe.input, x_scale, [True], gather=plan.column)[True]
            wgrad = gemm(dys[True], x_col, dtype=dy.dtype)
        if needs_bgrad:
            bgrad = dy.sum(dim=0, dtype=torch.float32)
            if not plan.column:
                dist.all_reduce(bgrad, group=plan.split.group)
            bgrad = bgrad.to(dy.dtype)
        if plan.states:
            end_step(plan.states, [amax_of(x), ctx.w_amax, amax_of(dy)])
        return *tied_to_operands(dgrad, wgrad, given, link), first_order(bgrad, given), None
