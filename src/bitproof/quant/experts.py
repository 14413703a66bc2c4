"""Runs the experts of transformers' MoE models on grouped layers.

Those models share one interface, which `use_experts_implementation` gives them. This reads its
attributes, and imports nothing of transformers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.quant.elements import INPUT_DTYPES

_LAYER = "_gemm"  # the suffix under which a weight's grouped layer lies beside it


def has_experts(module: nn.Module) -> bool:
    interface = "has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj"
    return all(hasattr(module, name) for name in interface)


def projections(experts: nn.Module) -> tuple[str, str]:
    """The names of its two weights."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def layer_of(experts: nn.Module, projection: str) -> nn.Module | None:
    return getattr(experts, projection + _LAYER, None)


def obstacle(experts: nn.Module) -> str | None:
    """Why these experts cannot be converted, or None if they can."""
    if layer_of(experts, "down_proj"):
        return "already quantized"
    if "forward" in vars(experts):
        return "its forward method has been replaced"
    if getattr(experts, "_is_expert_parallel", False):
        return "its experts are spread over ranks"
    weight = getattr(experts, projections(experts)[0])
    return None if weight.dtype in INPUT_DTYPES else f"its weight is {weight.dtype}"


def convert_experts(experts: nn.Module, layer_for: Callable[[Tensor], nn.Module]) -> None:
    """`layer_for` makes the grouped layer of a weight [experts, N, K]."""
    layers = {name: layer_for(_weight(experts, name)) for name in projections(experts)}
    for name, layer in layers.items():
        experts.add_module(name + _LAYER, layer.train(experts.training))
    experts.forward = partial(_forward, experts)


def is_router(name: str, model: nn.Module) -> bool:
    """Whether the module of this name helps to choose the experts beside it."""
    parts = name.split(".")
    for depth, part in enumerate(parts):
        if part in ("gate", "router") or part.endswith("expert_gate"):
            parent = model.get_submodule(".".join(parts[:depth]))
            if part == "router" or any("experts" in other for other, _ in parent.named_children()):
                return True
    return False


def _weight(experts: nn.Module, projection: str) -> Tensor:
    weight = getattr(experts, projection)
    return weight.transpose(1, 2) if experts.is_transposed else weight


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    tokens, choices = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(len(experts.down_proj), device=chosen.device)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)

    def project(name: str, x: Tensor) -> Tensor:
        y = getattr(experts, name + _LAYER)(x, _weight(experts, name), ends)
        if experts.has_bias:
            y = y + getattr(experts, f"{name}_bias").index_select(0, chosen).to(y.dtype)
        return y

    up, down = projections(experts)
    # Rows are repeated and then permuted, so that the backward pass sums in a fixed order.
    x = project(up, hidden_states[:, None].expand(-1, choices, -1).flatten(0, 1)[order])
    y = project(down, experts._apply_gate(x) if experts.has_gate else experts.act_fn(x))
    if getattr(experts, "has_post_expert_norm", False):
        y = experts._apply_post_expert_norm(y, chosen)
    y = y[order.argsort()].unflatten(0, (tokens, choices))
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
