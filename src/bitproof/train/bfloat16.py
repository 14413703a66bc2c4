"""bf16 linear layers for a CPU that has no bf16 instructions, where torch's are many times slower.

The arithmetic is that of any bf16 GEMM: exact products, summed in float32, and rounded once.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SLOW_CPU = not torch.cpu._is_avx512_bf16_supported()


def speed_up(model: nn.Module) -> None:
    if _SLOW_CPU:
        for layer in model.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_slow = _SLOW_CPU and x.is_cpu and x.dtype == weight.dtype == torch.bfloat16
    if is_slow and not torch.compiler.is_compiling():
        return _InFloat32.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _InFloat32(torch.autograd.Function):
    """Keeps the bf16 operands for the backward pass, and no float32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        wide = dy.reshape(-1, len(weight)).float()
        return (
            (wide @ weight.float()).to(x).view(x.shape) if needs_x else None,
            (wide.t() @ x.reshape(len(wide), -1).float()).to(x) if needs_weight else None,
            wide.sum(0).to(x) if needs_bias else None,
        )
