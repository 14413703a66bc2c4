"""A linear layer for each expert, on tokens that are sorted by expert.

Each expert is quantized as a layer of its own would be, so no scale or tile spans two of them.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from bitproof.errors import BadInput
from bitproof.quant import native_grouped
from bitproof.quant.delayed import DelayedState
from bitproof.quant.elements import check_devices, check_input
from bitproof.quant.function import States, columnwise_copy, end_step, tied_to_operands
from bitproof.quant.layers import activation_dtype, step_without_backward
from bitproof.quant.ops import flatten, gemm, quantize, unflatten
from bitproof.quant.quantizers import amax_of
from bitproof.quant.tensor import Quantized
from bitproof.quant.weight import experts_of, quantize_weight
from bitproof.recipes import DelayedScaling, Recipe, Spec, as_recipe


class GroupedLinear(nn.Module):
    """It holds no parameter, so that a model's own stay where they are. It holds delayed scales."""

    def __init__(
        self, experts: int, recipe: Recipe | str, device: torch.device | str | None = None
    ) -> None:
        super().__init__()
        self.recipe = as_recipe(recipe)
        self.experts = experts
        specs = [spec for spec in self.recipe.specs if isinstance(spec, DelayedScaling)]
        self.scaling = nn.ModuleList(
            DelayedState(spec, device) for _ in range(experts) for spec in specs
        )

    @_disable_dynamo  # the size of each group is data
    def forward(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        """x is [tokens, K] and weight [experts, N, K]. `ends` has where each expert's rows end.

        Rows past the last end are padding. They are not read, and their results are zero.
        """
        spans = self._spans(x, weight, ends)
        flat: list[Any] = list(self.scaling)
        states = [tuple(flat[3 * expert : 3 * expert + 3]) for expert in range(self.experts)]
        x = x.to(activation_dtype(x))
        needed = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight)]
        if flat and not any(needed) and self.training and torch.is_grad_enabled():
            for own, span, matrix in zip(states, spans, weight, strict=True):
                step_without_backward(own, x[span], matrix)
        return _Grouped.apply(x, weight, spans, self.recipe, states, *needed)[0]

    def _spans(self, x: Tensor, weight: Tensor, ends: Tensor) -> list[slice]:
        check_input(x)
        check_devices(input=x, weight=weight)
        if (x.ndim, weight.ndim, *weight.shape[::2]) != (2, 3, self.experts, *x.shape[1:]):
            shapes = f"{list(x.shape)} and {list(weight.shape)}"
            raise BadInput(f"expected [tokens, K] and [{self.experts}, N, K], not {shapes}")
        edges = [0, *ends.flatten().tolist()]
        if len(edges) != self.experts + 1 or edges != sorted(edges) or edges[-1] > len(x):
            raise BadInput(f"expected {self.experts} rising ends up to {len(x)}, not {edges[1:]}")
        return [slice(*pair) for pair in pairwise(edges)]

    def extra_repr(self) -> str:
        return f"experts={self.experts}, recipe={self.recipe.name}"


class _Grouped(torch.autograd.Function):
    """As `QuantizedLinear`, for each expert that has tokens."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        spans: list[slice],
        recipe: Recipe,
        states: list[States],
        needs_dgrad: bool,
        needs_wgrad: bool,
    ) -> tuple[Tensor, Tensor]:
        matrices = experts_of(weight)
        busy = [expert for expert, span in enumerate(spans) if span.stop > span.start]
        x_rows, w_rows = [], []
        w_cols: list[Tensor] = []
        x_cols: list[Tensor] = []
        for expert in busy:
            tokens, matrix, own = x[spans[expert]], matrices[expert], states[expert]
            x_scale, w_scale = (state.scale for state in own[:2]) if own else (None, None)
            x_rows.append(quantize(tokens, recipe.input, scale=x_scale))
            w_rows.append(quantize_weight(matrix, recipe.weight, scale=w_scale))
            if needs_dgrad:
                w_cols += flatten(columnwise_copy(matrix, recipe.weight, w_scale, w_rows[-1]))
            if needs_wgrad:
                x_cols += flatten(columnwise_copy(tokens, recipe.input, x_scale, x_rows[-1]))
        link = x.new_empty(0)
        ctx.save_for_backward(link, *w_cols, *x_cols)
        ctx.amaxes = [
            [amax_of(x[span]), amax_of(matrix)] if own else []
            for own, span, matrix in zip(states, spans, matrices, strict=True)
        ]
        ctx.kept = spans, busy, recipe, states, len(w_cols), weight.shape
        return _along_rows(x_rows, w_rows, x, weight.shape[1]), link

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        spans, busy, recipe, states, count, shape = ctx.kept
        link, *saved = ctx.saved_tensors
        needs_dgrad, needs_wgrad = ctx.needs_input_grad[:2]
        dy_rows, dy_cols = [], []
        for expert in busy:
            part, row = dy[spans[expert]], None
            scale = states[expert][2].scale if states[expert] else None
            if needs_dgrad:
                dy_rows.append(row := quantize(part, recipe.grad_output, scale=scale))
            if needs_wgrad:
                dy_cols.append(columnwise_copy(part, recipe.grad_output, scale, row))
        dgrad = wgrad = None
        if needs_dgrad:
            w_cols = _unflattened(saved[:count], recipe.weight, dy_rows)
            dgrad = _along_rows(dy_rows, w_cols, dy, shape[2])
        if needs_wgrad:
            x_cols = _unflattened(saved[count:], recipe.input, dy_cols)
            wgrad = dy.new_zeros(shape)
            products = _products(dy_cols, x_cols, dy.dtype, along_depth=True)
            for expert, product in zip(busy, products, strict=True):
                wgrad[expert] = product
        # An idle expert takes its step too, since another rank may have had tokens for it.
        for own, span, amaxes in zip(states, spans, ctx.amaxes, strict=True):
            if own:
                end_step(own, [*amaxes, amax_of(dy[span])])
        return *tied_to_operands(dgrad, wgrad, dy, link), None, None, None, None, None


def _unflattened(parts: list[Tensor], spec: Spec, lefts: list[Quantized]) -> list[Quantized]:
    """The saved right operand of each of these left ones."""
    size = 1 + len(spec.scales)
    return [
        unflatten(parts[i * size : (i + 1) * size], spec, left.shape[1])
        for i, left in enumerate(lefts)
    ]


def _along_rows(
    lefts: list[Quantized], rights: list[Quantized], like: Tensor, columns: int
) -> Tensor:
    products = _products(lefts, rights, like.dtype, along_depth=False)
    joined = torch.cat(products) if products else like.new_empty(0, columns)
    return joined if len(joined) == len(like) else F.pad(joined, (0, 0, 0, len(like) - len(joined)))


def _products(
    lefts: Sequence[Quantized],
    rights: Sequence[Quantized],
    dtype: torch.dtype,
    *,
    along_depth: bool,
) -> list[Tensor]:
    """Each left @ right^T. The groups differ in their rows, or else in the length of their sums."""
    if lefts and native_grouped.supports(lefts[0].spec, rights[0].spec, dtype, lefts[0].device):
        return native_grouped.gemm(lefts, rights, along_depth=along_depth)
    return [gemm(left, right, dtype=dtype) for left, right in zip(lefts, rights, strict=True)]
