"""Keeps the ranks' collectives alike where a model calls only the experts that got a token.

FSDP2 reduces just the gradients that exist. If ranks have different idle experts, it hangs, or adds
one expert's gradient to another's. This concerns models with a module for each expert, as in
transformers 4 and in remote code. Fused experts always have a gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def expert_lists(model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Each list of experts, after the module that chooses among them."""
    return [
        (parent, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if "experts" in name and isinstance(child, nn.ModuleList | nn.ModuleDict)
    ]


def reduce_idle_experts(model: nn.Module) -> None:
    """Give an idle expert a gradient of zeros, as a fused one has."""
    for parent, experts in expert_lists(model):
        hook = partial(torch.compiler.disable(_after_forward), experts)
        parent.register_forward_hook(hook, prepend=True)


def _after_forward(experts: nn.Module, _: nn.Module, __: Any, output: Any) -> None:
    """This runs before FSDP2's own hook, which puts the shards back."""
    gathered = [weight for weight in experts.parameters() if weight.requires_grad]
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            leaf.register_hook(partial(_start_from_zeros, gathered))
            return


def _start_from_zeros(weights: list[nn.Parameter], _: Tensor) -> None:
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
