"""Makes a second derivative an error, where autograd would otherwise take it to be zero.

A gradient that is computed from codes has no graph. torch's `once_differentiable` does not guard it
well enough: that decorator looks at the incoming gradient alone, and its error is not on the path
to any input, so `torch.autograd.grad` never reaches it. Here the error lies on every such path.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_differentiated(x: Tensor) -> bool:
    """Whether autograd follows operations on x now, in reverse or in forward mode."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    in_forward_mode = forward_ad._current_level >= 0
    return in_forward_mode and forward_ad.unpack_dual(x).tangent is not None


def first_order(gradient: Tensor | None, *sources: Tensor | None) -> Tensor | None:
    """The same gradient, which raises if it is differentiated by what its `sources` depend on."""
    if gradient is None or torch.compiler.is_compiling():  # a traced backward pass has no graph
        return gradient
    followed = [source for source in sources if source is not None and is_differentiated(source)]
    return _FirstOrder.apply(gradient, *followed) if followed else gradient


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()  # autograd would forbid changing an alias in place

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError(
            "cannot differentiate twice through a bitproof layer or gather: it defines first "
            "derivatives only. A Hessian, a jvp or a gradient penalty needs unconverted layers"
        )

    jvp = backward
