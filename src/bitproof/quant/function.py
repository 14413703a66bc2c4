"""The autograd function of a quantized linear layer: fprop, dgrad and wgrad."""

from typing import Any

import torch
from torch import Tensor

from bitproof.quant.delayed import DelayedState
from bitproof.quant.derivatives import first_order
from bitproof.quant.memory import has_memory
from bitproof.quant.ops import flatten, gemm, quantize, unflatten
from bitproof.quant.quantizers import amax_of
from bitproof.quant.tensor import Quantized
from bitproof.quant.weight import quantize_weight
from bitproof.recipes import Recipe, Spec, transposes

States = tuple[DelayedState, ...]  # of input, weight and grad_output; empty unless delayed


class QuantizedLinear(torch.autograd.Function):
    """Takes x as [M, K], and returns y and the link that `tied_to_operands` needs.

    Only the quantized columnwise copies are saved for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: Any,  # carries the recipe, which torch 2.9's compiler cannot pass as an argument
        states: States,
        dtype: torch.dtype,
        needs_dgrad: bool,
        needs_wgrad: bool,
    ) -> tuple[Tensor, Tensor]:
        recipe: Recipe = layer.recipe
        x_scale, w_scale = (state.scale for state in states[:2]) if states else (None, None)
        x_row = quantize(x, recipe.input, scale=x_scale)
        w_row = quantize_weight(weight, recipe.weight, scale=w_scale)
        w_col: list[Tensor] = []
        x_col: list[Tensor] = []
        if needs_dgrad:
            w_col = flatten(columnwise_copy(weight, recipe.weight, w_scale, w_row))
        if needs_wgrad:
            x_col = flatten(columnwise_copy(x, recipe.input, x_scale, x_row))
        amaxes = [amax_of(x), amax_of(weight)] if states else []
        link = x.new_empty(0)
        ctx.save_for_backward(link, *w_col, *x_col, *amaxes)
        ctx.counts = len(w_col), len(x_col)
        ctx.recipe = recipe
        ctx.states = states
        ctx.has_bias = bias is not None
        return gemm(x_row, w_row, bias, dtype), link

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        recipe = ctx.recipe
        states = ctx.states
        link, *saved = ctx.saved_tensors
        n_w, n_x = ctx.counts
        scale = states[2].scale if states else None
        dgrad = wgrad = bgrad = dy_row = None
        if n_w:
            dy_row = quantize(dy, recipe.grad_output, scale=scale)
            w_col = unflatten(saved[:n_w], recipe.weight, dy_row.shape[1])
            dgrad = gemm(dy_row, w_col, dtype=dy.dtype)
        if n_x:
            dy_col = columnwise_copy(dy, recipe.grad_output, scale, dy_row)
            x_col = unflatten(saved[n_w : n_w + n_x], recipe.input, dy_col.shape[1])
            wgrad = gemm(dy_col, x_col, dtype=dy.dtype)
        if ctx.has_bias:
            bgrad = dy.sum(dim=0, dtype=torch.float32).to(dy.dtype)
        if states:
            end_step(states, [*saved[-2:], amax_of(dy)])
        return *tied_to_operands(dgrad, wgrad, dy, link), bgrad, None, None, None, None, None


def tied_to_operands(
    dgrad: Tensor | None, wgrad: Tensor | None, dy: Tensor, link: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """dgrad and wgrad, which raise if they are differentiated.

    Each depends on dy, and on the operand that the other is the gradient of. `link` is an empty
    output of the forward pass: its graph leads to both operands, and keeps neither in memory.
    """
    operands = link if dgrad is not None and wgrad is not None else None
    return first_order(dgrad, dy, operands), first_order(wgrad, dy, operands)


def columnwise_copy(
    x: Tensor, spec: Spec, scale: Tensor | None, row: Quantized | None
) -> Quantized:
    """The columnwise copy of x. `row` is its rowwise copy, if there is one.

    Where both copies have the same codes, a CPU transposes those, which is faster than quantizing.
    """
    if row and transposes(spec) and x.is_cpu and has_memory(x):
        return row.transposed()
    return quantize_weight(x, spec, columnwise=True, scale=scale)


def end_step(states: States, amaxes: list[Tensor]) -> None:
    """Record each amax, and move the scales once this backward pass is over."""
    for state, amax in zip(states, amaxes, strict=True):
        state.record(amax)
        if torch.compiler.is_compiling():
            state.update()  # a compiled graph cannot queue a callback
        else:
            # Other uses of the layer in this pass still need the old scale. The first of their
            # callbacks ends the step, and the rest find nothing recorded.
            torch.autograd.Variable._execution_engine.queue_callback(state.update)
