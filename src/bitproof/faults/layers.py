"""Faults in a linear layer, and in what it keeps between calls."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.quant.delayed import DelayedState
from bitproof.quant.quantizers import amax_of
from bitproof.recipes import Recipe

Forward = Callable[[Tensor], Tensor]
DELAYED = "--recipe delayed"
CURRENT = "--recipe current"


class _Wrapped(Runtime):
    """The runtime's layer, with its forward pass replaced by this class's `forward`.

    That method gets the layer's own forward pass as `original`, and may keep state in `layer.kept`.
    """

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        layer: Any = super().linear(linear, recipe)
        layer.kept = {}
        layer.forward = partial(self.forward, layer, layer.forward)
        return layer

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        raise NotImplementedError


def _plain(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _with_cached_weight(layer: Any, original: Forward, x: Tensor, key: object) -> Tensor:
    """Run the layer with the weight that it had when `key` was first seen."""
    live = layer.weight.data
    layer.weight.data = layer.kept.setdefault(key, live.clone())
    try:
        return original(x)
    finally:
        layer.weight.data = live


def _scaling(layer: nn.Module) -> list[DelayedState]:
    """The delayed-scaling states of the input, the weight and the gradient, in that order."""
    return [module for module in layer.children() if isinstance(module, DelayedState)]


@planted("numerics", CURRENT, id="F13", source="NVIDIA-NeMo/Automodel#3606", says="step 2: y")
class StaleWeights(_Wrapped):
    """A weight cache trusts the version counter, which a fused optimizer does not increment."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        return _with_cached_weight(layer, original, x, layer.weight._version)


@planted("numerics", DELAYED, id="F14", source="NVIDIA/TransformerEngine#1723", says="differ")
class ReplayUpdatesScales(_Wrapped):
    """A forward pass that is replayed for recompute updates the input's delayed scale again."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        # The graph task id is -1 outside a backward pass.
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            for state in _scaling(layer)[:1]:
                state.record(amax_of(x))
                state.update()
        return original(x)


@planted("numerics", DELAYED, id="F42", source="NVIDIA/TransformerEngine#1047", says="step 1: y")
class CachedCodesUnderNewScale(_Wrapped):
    """A weight's codes are kept between micro-batches, and decoded with a scale that has moved."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not (states := _scaling(layer)):
            return original(x)
        scale = states[1].scale.clone()
        if "weight" not in layer.kept or not torch.equal(layer.kept["weight"], layer.weight):
            layer.kept.update(weight=layer.weight.detach().clone(), scale=scale)
        live = layer.weight.data
        # Under today's scale, this weight gets the codes that the earlier scale gave.
        layer.weight.data = live * (layer.kept["scale"] / scale)
        try:
            return original(x)
        finally:
            layer.weight.data = live


@planted("numerics", DELAYED, says="too close")
class Unquantized(Runtime):
    """The layer is left in high precision."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        return linear


@planted("numerics", DELAYED, says="too close")
class PlainUnderAutocast(_Wrapped):
    """Under autocast, the layer falls back to high precision."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        return _plain(layer, x) if torch.is_autocast_enabled(x.device.type) else original(x)


@planted("numerics", DELAYED, says="too close")
class PlainWhenCompiled(_Wrapped):
    """Under torch.compile, the layer falls back to high precision."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        return _plain(layer, x) if torch.compiler.is_compiling() else original(x)


@planted("numerics", DELAYED, says="y: .* differ")
class StaleWeightsInEval(_Wrapped):
    """Eval mode caches the weight on first use, and training never clears that cache."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        return original(x) if layer.training else _with_cached_weight(layer, original, x, "eval")


@planted("numerics", DELAYED, says="step 0: dgrad")
class WrongGradientFormat(Runtime):
    """Gradients are cast to E4M3 where the recipe has E5M2."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        return super().linear(linear, replace(recipe, grad_output=recipe.input))


@planted("numerics", "--recipe block", says="bgrad: ")
class ZeroBiasGradient(Runtime):
    """The bias gradient is all zeros."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        if linear.bias is not None:
            linear.bias.register_hook(torch.zeros_like)
        return super().linear(linear, recipe)


@planted("numerics", DELAYED, says="wgrad: .* differ")
class OverwritesGradients(_Wrapped):
    """Each forward pass clears the weight's gradient, so micro-batches do not accumulate."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        layer.weight.grad = None
        return original(x)


@planted("numerics", DELAYED, says="step 0: y")
class ScaleNotSaved(Runtime):
    """The input's delayed scale is missing from the state dict."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        layer = super().linear(linear, recipe)
        for state in _scaling(layer)[:1]:
            state._non_persistent_buffers_set.add("scale")
        return layer


@planted("numerics", CURRENT, says="step 0: ")
class QuantizesEachSequenceApart(_Wrapped):
    """Each sequence of a batch gets a per-tensor scale of its own."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        return torch.stack([original(part) for part in x]) if x.ndim > 2 else original(x)


@planted("numerics", DELAYED, says="step 0: dgrad")
class IgnoresGradientStrides(_Wrapped):
    """The incoming gradient is read as if it were contiguous."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        if (y := original(x)).requires_grad and not torch.compiler.is_compiling():
            y.register_hook(lambda dy: dy.as_strided(y.shape, y.stride()))
        return y


@planted("numerics", CURRENT, says="step 0: dgrad")
class GradientThroughHalf(_Wrapped):
    """A bf16 gradient passes through float16, which flushes the small ones."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        y = original(x)
        return _RoundsGradient.apply(y) if y.dtype == torch.bfloat16 else y


class _RoundsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy.half().to(dy.dtype)


@planted("numerics", DELAYED, says="wgrad: .* got nan")
class EmptyBatchLeavesGarbage(_Wrapped):
    """With no rows the wgrad GEMM is not launched, and its output is never written."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        if not x.numel():
            layer.weight.register_hook(torch.empty_like)
        return original(x)


@planted("numerics", DELAYED, says="step 1: y")
class FirstLayerKeepsItsScales(_Wrapped):
    """A layer whose input needs no gradient starts every step from its initial delayed scales, as
    if only the dgrad pass updated them.
    """

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and not x.requires_grad:
            for state in _scaling(layer):
                state.reset_parameters()
        return original(x)


@planted("numerics", DELAYED, says="wgrad: .* differ")
class SavesInOneWorkspace(_Wrapped):
    """The transposed input is saved for backward in one buffer, which the next call overwrites."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        def keep(saved: Tensor) -> Tensor:
            if saved.shape != x.shape[::-1]:
                return saved
            return layer.kept.setdefault(saved.shape, saved.data).copy_(saved)

        if torch.compiler.is_compiling():
            return original(x)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
            return original(x)


@planted("numerics", DELAYED, says="y: .* differ")
class KeepsTheLastAmax(Runtime):
    """If a layer runs twice in a step, delayed scaling records the last amax, not the largest."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        layer = super().linear(linear, recipe)
        for state in _scaling(layer):
            state.record = partial(_overwrite, state)  # type: ignore[method-assign]
        return layer


def _overwrite(state: DelayedState, amax: Tensor) -> None:
    state.amax_history[:1].copy_(amax)


@planted("numerics", DELAYED, says="changed x")
class ChangesItsInput(_Wrapped):
    """The input is used as scratch space."""

    def forward(self, layer: Any, original: Forward, x: Tensor) -> Tensor:
        y = original(x)
        if not torch.compiler.is_compiling():
            x.data.abs_()
        return y


@planted("numerics", DELAYED, says="step 2: ")
class WrongNormEpsilon(Runtime):
    """The fused norm uses an epsilon of 1e-6, whatever the model's is."""

    def layernorm_linear(
        self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe
    ) -> nn.Module:
        norm.eps = 1e-6
        return super().layernorm_linear(norm, linear, recipe)
