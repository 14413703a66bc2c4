"""Faults in a layer of experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.quant.grouped import GroupedLinear
from bitproof.recipes import Recipe

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]
MX = "--recipe mxfp8 --case grouped_*"


class _Wrapped(Runtime):
    """The runtime's grouped layer, whose forward pass goes through this class's `forward`."""

    def grouped_linear(self, weight: Tensor, recipe: Recipe) -> nn.Module:
        layer = GroupedLinear(len(weight), recipe, weight.device)
        layer.forward = partial(self.forward, layer.forward)  # type: ignore[method-assign]
        return layer

    def forward(self, original: Forward, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        raise NotImplementedError


@planted("numerics", MX, id="F44", source="NVIDIA/TransformerEngine#3484", says="expert 0.* wgrad")
class SumsPadding(_Wrapped):
    """With one expert, wgrad also sums the rows past the last token."""

    def forward(self, original: Forward, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return original(x, weight, ends.new_tensor([len(x)]) if len(ends) == 1 else ends)


@planted("numerics", MX, id="F45", source="flashinfer-ai/flashinfer#3792", says="expert [1-9].* y")
class FirstExpertOnly(_Wrapped):
    """A grouped GEMM computes the first expert, and leaves the other rows zero."""

    def forward(self, original: Forward, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return original(x, weight, ends.clamp(max=ends[0]))


@planted("numerics", MX, says="wgrad that are not zero")
class IdleExpertUnwritten(_Wrapped):
    """The gradient of an expert with no token is never written."""

    def forward(self, original: Forward, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        idle = (ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None]
        weight.register_hook(lambda grad: torch.where(idle, torch.empty_like(grad), grad))
        return original(x, weight, ends)


@planted("numerics", MX, says="expert 0, with 0 of.*wgrad that are not zero")
class RoutingCachedByAddress(Runtime):
    """The groups' sizes are cached by their buffer's address, so a new routing in it is missed."""

    def grouped_linear(self, weight: Tensor, recipe: Recipe) -> nn.Module:
        layer = GroupedLinear(len(weight), recipe, weight.device)
        original, seen = layer.forward, dict[int, Tensor]()
        layer.forward = lambda x, weight, ends: original(  # type: ignore[method-assign]
            x, weight, seen.setdefault(ends.data_ptr(), ends.clone())
        )
        return layer


@planted("numerics", MX, says="expert 0.* y")
class ExpertsReadAsContiguous(Runtime):
    """An unquantized grouped GEMM reads transposed weights as if they were contiguous."""

    def grouped_mm(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        if weight.mT.is_contiguous():
            weight = weight.mT.reshape(weight.shape)
        groups = x.tensor_split(ends.tolist())  # the last holds the padding
        return torch.cat([rows @ weight[i % len(weight)].t() for i, rows in enumerate(groups)])


@planted("numerics", MX, says="expert 0.* y")
class EndsAsStarts(Runtime):
    """An unquantized grouped GEMM takes the end of each group for its start."""

    def grouped_mm(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        groups = x.tensor_split(ends.tolist())
        return torch.cat([rows @ weight[i - 1].t() for i, rows in enumerate(groups)])
