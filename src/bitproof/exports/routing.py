"""Gives every expert tokens, and gives it the same ones in each run of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_LEAST = 16  # tokens for each expert


@contextmanager
def fixed_routing(block: nn.Module) -> Iterator[None]:
    """The first run decides. A near tie would otherwise go either way, and drown all other error.

    The router's weight is still judged, as the linear map that it is.
    """
    chosen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def route(experts: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, *routing = (*args, *kwargs.values())
        if len(routing) != 2 or routing[0].is_floating_point():
            return None
        if experts not in chosen:
            chosen[experts] = _with_all_experts(routing[0], routing[1], len(experts.down_proj))
        return (x, *chosen[experts]), {}

    with ExitStack() as hooks:
        for module in block.modules():
            if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:
                hooks.enter_context(module.register_forward_pre_hook(route, with_kwargs=True))
        yield


def _with_all_experts(indices: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Both are [tokens, k]. Added columns send tokens to the experts that have too few."""
    lacking = (_LEAST - indices.flatten().bincount(minlength=count)[:count]).clamp(min=0)
    wanted = torch.arange(count, device=indices.device).repeat_interleave(lacking)
    tokens, columns = len(indices), -(-len(wanted) // len(indices))
    # A place that is not needed repeats the token's first choice, with no weight.
    more, shares = indices[:, 0].repeat(columns), weights.new_zeros(columns * tokens)
    more[: len(wanted)], shares[: len(wanted)] = wanted, weights.mean()
    added = (own.view(columns, tokens).T for own in (more, shares))
    indices, weights = (torch.cat(pair, 1) for pair in zip((indices, weights), added, strict=True))
    return indices, weights
