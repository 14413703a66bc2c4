"""Transformer Engine's low-precision all-gather: of one tensor, and in sequence-parallel layers."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformer_engine.pytorch.distributed import gather_along_first_dim

from bitproof.backends.protocol import Unsupported
from bitproof.backends.transformer_engine import recipes, support
from bitproof.backends.transformer_engine.layers import Linear
from bitproof.backends.transformer_engine.tensors import from_te
from bitproof.parallel.gather import Split, all_gather_rows, reduce_scatter_rows
from bitproof.quant import Quantized
from bitproof.quant.derivatives import first_order
from bitproof.recipes import Recipe, Spec

Style = Literal["column", "row"]


def all_gather(x: Tensor, spec: Spec, group: ProcessGroup, columnwise: bool) -> Quantized:
    _check_shard(spec, Split.of(x, group), x.shape[1])
    whole, _ = gather_along_first_dim(x, group, quantizer=recipes.quantizer(spec, x.device, group))
    return from_te(whole, spec, (len(x) * group.size(), x.shape[1]), columnwise)


def _check_shard(spec: Spec, split: Split, columns: int) -> None:
    """Transformer Engine would gather any other shard in high precision, with only a warning."""
    if len(set(split.rows)) > 1:
        raise Unsupported("Transformer Engine gathers only equal shards")
    if spec.tile == (128, 128):
        raise Unsupported("Transformer Engine gathers 128x128 tiles in high precision")
    support.check_sizes("shards", (split.rows[0], columns), spec.tile[1] or 1)


class ParallelLinear(nn.Module):
    """This rank's part of a layer. In high precision, torch gathers around an unsharded layer."""

    def __init__(
        self, linear: nn.Linear, recipe: Recipe, group: ProcessGroup, style: Style, as_codes: bool
    ) -> None:
        super().__init__()
        if "bias" in dict(linear.named_parameters()):
            raise Unsupported("this adapter splits only layers with no bias")
        self.group = group
        self.column = style == "column"
        self.as_codes = as_codes
        self.gathered = recipe.input if self.column else recipe.grad_output
        dim = 0 if self.column else 1
        support.check_sizes("split features", (linear.weight.shape[dim],), group.size())
        weight = linear.weight.detach().chunk(group.size(), dim)[group.rank()].contiguous()
        whole = linear.weight if as_codes else weight  # Transformer Engine divides the sizes itself
        part = nn.Linear(whole.shape[1], len(whole), bias=False, device="meta")
        part.weight = nn.Parameter(weight)
        options = {"parallel_mode": style, "sequence_parallel": True, "tp_group": group}
        self.layer = Linear(part, recipe, group, **(options if as_codes else {}))

    def forward(self, x: Tensor) -> Tensor:
        split = Split.of(x, self.group) if self.column else Split.chunks(len(x), self.group)
        if self.as_codes:
            _check_shard(self.gathered, split, self.layer.weight.shape[int(self.column)])
            return self.layer(x)
        if self.column:
            return self.layer(_Collective.apply(x, split, all_gather_rows, reduce_scatter_rows))
        return _Collective.apply(self.layer(x), split, reduce_scatter_rows, all_gather_rows)


class _Collective(torch.autograd.Function):
    """One collective on the way forward, and its transpose on the way back."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, split: Split, there: Callable[..., Tensor], back: Callable[..., Tensor]
    ) -> Tensor:
        ctx.split = split
        ctx.back = back
        return there(x, split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        return first_order(ctx.back(grad.contiguous(), ctx.split), grad), None, None, None
