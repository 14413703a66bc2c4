"""The autograd function of a quantized linear layer: fprop, dgrad and wgrad."""

from typing import Any

import torch
from torch import Tensor

from bitproof.quant.delayed import DelayedState
from bitproof.quant.ops import flatten, gemm, quantize, unflatten
from bitproof.quant.quantizers import amax_of
from bitproof.quant.weight import quantize_weight
from bitproof.recipes import Recipe

States = tuple[DelayedState, ...]  # of input, weight and grad_output; empty unless delayed


class QuantizedLinear(torch.autograd.Function):
    """Takes x as [M, K]. For the backward pass it keeps only the quantized columnwise copies."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: Any,  # for its recipe, which the compiler of torch 2.9 cannot pass on its own
        states: States,
        dtype: torch.dtype,
        needs_dgrad: bool,
        needs_wgrad: bool,
    ) -> Tensor:
        recipe: Recipe = layer.recipe
        x_scale, w_scale = (state.scale for state in states[:2]) if states else (None, None)
        w_col, x_col = [], []
        if needs_dgrad:
            w_col = flatten(quantize_weight(weight, recipe.weight, columnwise=True, scale=w_scale))
        if needs_wgrad:
            x_col = flatten(quantize(x, recipe.input, columnwise=True, scale=x_scale))
        amaxes = [amax_of(x), amax_of(weight)] if states else []
        ctx.save_for_backward(*w_col, *x_col, *amaxes)
        ctx.counts = len(w_col), len(x_col)
        ctx.recipe, ctx.states, ctx.has_bias = recipe, states, bias is not None
        x_row = quantize(x, recipe.input, scale=x_scale)
        w_row = quantize_weight(weight, recipe.weight, scale=w_scale)
        return gemm(x_row, w_row, bias, dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        recipe, states, saved = ctx.recipe, ctx.states, list(ctx.saved_tensors)
        n_w, n_x = ctx.counts
        scale = states[2].scale if states else None
        dgrad = wgrad = bgrad = None
        if n_w:
            dy_row = quantize(dy, recipe.grad_output, scale=scale)
            w_col = unflatten(saved[:n_w], recipe.weight, dy_row.shape[1])
            dgrad = gemm(dy_row, w_col, dtype=dy.dtype)
        if n_x:
            dy_col = quantize(dy, recipe.grad_output, columnwise=True, scale=scale)
            x_col = unflatten(saved[n_w : n_w + n_x], recipe.input, dy_col.shape[1])
            wgrad = gemm(dy_col, x_col, dtype=dy.dtype)
        if ctx.has_bias:
            bgrad = dy.sum(dim=0, dtype=torch.float32).to(dy.dtype)
        if states:
            end_step(states, [*saved[-2:], amax_of(dy)])
        return dgrad, wgrad, bgrad, None, None, None, None, None


def end_step(states: States, amaxes: list[Tensor]) -> None:
    for state, amax in zip(states, amaxes, strict=True):
        state.record(amax)
        if torch.compiler.is_compiling():
            state.update()  # a compiled graph cannot queue a callback
        else:
            # Other uses of the layer in this pass still need the old scale. The first of their
            # callbacks ends the step, and the rest find nothing recorded.
            torch.autograd.Variable._execution_engine.queue_callback(state.update)
