"""The state of delayed scaling.

A step ends with its backward pass. Until then no scale moves, so a forward pass that is replayed
for activation checkpointing gives the same bits and leaves no second entry in the history.
"""

from collections.abc import Callable
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bitproof.quant.elements import FLOAT32_MAX
from bitproof.quant.scales import divide
from bitproof.quant.xla import ieee
from bitproof.recipes import DelayedScaling


class DelayedState(nn.Module):
    """One tensor's scale and amax history. Slot 0 is this step; the rest are oldest first."""

    scale: Tensor
    amax_history: Tensor
    groups: tuple[dist.ProcessGroup, ...] = ()  # their ranks share one amax, and so one scale

    def __init__(self, spec: DelayedScaling, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("scale", torch.ones((), dtype=torch.float32, device=device))
        self.register_buffer("amax_history", self.scale.new_zeros(spec.history_len))

    def reset_parameters(self) -> None:
        self.scale.fill_(1)
        self.amax_history.zero_()

    @property
    def device(self) -> torch.device:
        return self.scale.device

    @ieee
    def record(self, amax: Tensor) -> None:
        self.amax_history[:1].clamp_(min=amax)

    @ieee
    def update(self) -> None:
        """End the step. If it recorded nothing above zero, the state stays as it was."""
        history = self.amax_history
        spec = self.spec
        for group in self.groups:
            shared = history[:1].clone()
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
            history[:1] = shared
        active = history[0] > 0
        amax = history.max() if spec.algo == "max" else history[0]
        scale = divide(spec.format.max * 2.0**-spec.margin, amax, like=amax).clamp(max=FLOAT32_MAX)
        self.scale.copy_(torch.where(active & amax.isfinite(), scale, self.scale))
        rotated = torch.cat((history.new_zeros(1), history.roll(-1)[1:]))
        history.copy_(torch.where(active, rotated, history))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `model.bfloat16()` may move the state but must not round it.
        def keep_float32(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        super()._apply(keep_float32, recurse)
        return self
