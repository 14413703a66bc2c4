"""Transformer Engine's `GroupedLinear`, on one 3-D weight and on the ends of the groups."""

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from bitproof.backends.protocol import Unsupported
from bitproof.backends.transformer_engine import recipes, support
from bitproof.quant.layers import activation_dtype
from bitproof.recipes import DelayedScaling, NVFP4Scaling, Recipe


class GroupedLinear(nn.Module):
    def __init__(self, weight: Tensor, recipe: Recipe) -> None:
        super().__init__()
        self.spec = recipe.input
        if isinstance(self.spec, DelayedScaling):
            raise Unsupported("this adapter does not save the delayed scales of a GroupedLinear")
        support.use_device_of(weight)
        support.check_gpu(self.spec)
        experts, outputs, inputs = weight.shape
        support.check_sizes("features", (outputs, inputs), support.depth_unit(self.spec))
        self.recipe = recipes.recipe(recipe)
        self.unit = 128 if isinstance(self.spec, NVFP4Scaling) else support.depth_unit(self.spec)
        # In a tuple it is no child, so a model does not get its placeholders as parameters.
        self.inner = (te.GroupedLinear(experts, inputs, outputs, bias=False, device="meta"),)

    @_disable_dynamo
    def forward(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        """It takes the groups' sizes. Each is padded with zeros, which change no scale or sum."""
        x = x.to(activation_dtype(x))
        support.check_dtype(self.spec, x.dtype)
        *groups, padding = x.tensor_split(ends.tolist())
        padded = [F.pad(group, (0, 0, 0, -len(group) % self.unit)) for group in groups]
        sizes = [len(group) for group in padded]
        weights = {f"weight{i}": matrix for i, matrix in enumerate(weight.contiguous())}
        with te.autocast(recipe=self.recipe):
            y = torch.func.functional_call(self.inner[0], weights, (torch.cat(padded), sizes))
        rows = [part[: len(group)] for part, group in zip(y.split(sizes), groups, strict=True)]
        return F.pad(torch.cat(rows), (0, 0, 0, len(padding)))
