"""Makes a second derivative an error, where autograd would otherwise take it to be zero.

A gradient that is computed from codes has no graph. torch's `once_differentiable` does not guard it
well enough: that decorator looks at the incoming gradient alone, and its error is not on the path
to any input, so `torch.autograd.grad` never reaches it. Here the error lies on every such path.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

_REFUSAL = (
    "cannot differentiate twice through a bitproof layer or gather: it defines first derivatives "
    "only. A Hessian, a jvp or a gradient penalty needs unconverted layers"
)
_COMPILED = f"{_REFUSAL}. Under torch.compile, create_graph=True is refused too"


def is_differentiated(x: Tensor) -> bool:
    """Whether autograd follows operations on x now, in reverse or in forward mode."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    in_forward_mode = forward_ad._current_level >= 0
    return in_forward_mode and forward_ad.unpack_dual(x).tangent is not None


def first_order(gradient: Tensor | None, *sources: Tensor | None) -> Tensor | None:
    """The same gradient, which raises if it is differentiated by what its `sources` depend on."""
    if gradient is None:
        return None
    if torch.compiler.is_compiling():
        _refuse_a_graph(gradient)
        return gradient
    followed = [source for source in sources if source is not None and is_differentiated(source)]
    return _FirstOrder.apply(gradient, *followed) if followed else gradient


@torch.library.custom_op("bitproof::refuse_a_graph", mutates_args=["gradient"])
def _refuse_a_graph(gradient: Tensor) -> None:
    """A traced backward pass cannot add a node, so it raises as soon as a graph is asked for.

    It changes nothing. It claims to, so that no compiler drops it.
    """
    # For `create_graph`, AOTAutograd runs the pass inside the forward of a Function. That turns off
    # both modes of autograd, and the engine then keeps the graph.
    is_wrapped = not torch._C._is_fwd_grad_enabled()
    is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
    if torch.is_grad_enabled() or forward_ad._current_level >= 0 or (is_wrapped and is_kept):
        raise RuntimeError(_COMPILED)


def first_order_output(y: Tensor) -> Tensor:
    """For `backend="eager"`, which turns grad mode off around a traced backward pass."""
    return torch.ops.bitproof.first_order_output(y) if torch.compiler.is_compiling() else y


def _hooked(y: Tensor) -> Tensor:
    def refuse(_: object) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(_COMPILED)

    if y.grad_fn is not None:
        y.grad_fn.register_prehook(refuse)
    return y


# An operator of this kind runs above autograd, and dynamo does not look inside it.
torch.library.define("bitproof::first_order_output", "(Tensor(a) y) -> Tensor(a)")
torch.library.impl("bitproof::first_order_output", "CompositeImplicitAutograd", _hooked)


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()  # autograd would forbid changing an alias in place

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError(_REFUSAL)

    jvp = backward
