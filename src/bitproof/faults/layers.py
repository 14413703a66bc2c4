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
DELAYED, CURRENT = "--recipe delayed", "--recipe current"


class _Wrapped(Runtime):
    """The sound layer, with `forward` around its own."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        layer: Any = super().linear(linear, recipe)
        layer.kept = {}
        layer.forward = partial(self.forward, layer, layer.forward)
        return layer

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        raise NotImplementedError


def _plain(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _with_cached_weight(layer: Any, sound: Forward, x: Tensor, key: object) -> Tensor:
    live = layer.weight.data
    layer.weight.data = layer.kept.setdefault(key, live.clone())
    try:
        return sound(x)
    finally:
        layer.weight.data = live


def _scaling(layer: nn.Module) -> list[DelayedState]:
    """Of the input, the weight and the gradient, under delayed scaling."""
    return [module for module in layer.children() if isinstance(module, DelayedState)]


@planted("numerics", CURRENT, id="F13", source="NVIDIA-NeMo/Automodel#3606", says="step 2: y")
class StaleWeights(_Wrapped):
    """A weight cache trusts the version counter, which a fused optimizer does not move."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        return _with_cached_weight(layer, sound, x, layer.weight._version)


@planted("numerics", DELAYED, id="F14", source="NVIDIA/TransformerEngine#1723", says="differ")
class ReplayUpdatesScales(_Wrapped):
    """A forward pass that is replayed for recompute counts as a step of delayed scaling."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            for state in _scaling(layer)[:1]:
                state.record(amax_of(x))
                state.update()
        return sound(x)


@planted("numerics", DELAYED, says="too close")
class Unquantized(Runtime):
    """The layer is left in high precision."""

    def linear(self, linear: nn.Linear, recipe: Recipe) -> nn.Module:
        return linear


@planted("numerics", DELAYED, says="too close")
class PlainUnderAutocast(_Wrapped):
    """Under autocast, the layer falls back to high precision."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        return _plain(layer, x) if torch.is_autocast_enabled(x.device.type) else sound(x)


@planted("numerics", DELAYED, says="too close")
class PlainWhenCompiled(_Wrapped):
    """Under torch.compile, the layer falls back to high precision."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        return _plain(layer, x) if torch.compiler.is_compiling() else sound(x)


@planted("numerics", DELAYED, says="y: .* differ")
class StaleWeightsInEval(_Wrapped):
    """In eval mode the weight is quantized once, and training never clears that copy."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        return sound(x) if layer.training else _with_cached_weight(layer, sound, x, "eval")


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
    """A micro-batch replaces the gradients where it should add to them."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        layer.weight.grad = None
        return sound(x)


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

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        return torch.stack([sound(part) for part in x]) if x.ndim > 2 else sound(x)


@planted("numerics", DELAYED, says="step 0: dgrad")
class IgnoresGradientStrides(_Wrapped):
    """The incoming gradient is read as if it were contiguous."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        if (y := sound(x)).requires_grad and not torch.compiler.is_compiling():
            y.register_hook(lambda dy: dy.as_strided(y.shape, y.stride()))
        return y


@planted("numerics", CURRENT, says="step 0: dgrad")
class GradientThroughHalf(_Wrapped):
    """A bf16 gradient passes through float16, which flushes the small ones."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        y = sound(x)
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

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        if not x.numel():
            layer.weight.register_hook(torch.empty_like)
        return sound(x)


@planted("numerics", DELAYED, says="step 1: y")
class FirstLayerKeepsItsScales(_Wrapped):
    """Scales are updated along with the input's gradient, so never where there is none."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and not x.requires_grad:
            for state in _scaling(layer):
                state.reset_parameters()
        return sound(x)


@planted("numerics", DELAYED, says="wgrad: .* differ")
class SavesInOneWorkspace(_Wrapped):
    """What the backward pass needs is kept in the layer, where the next call overwrites it."""

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        def keep(saved: Tensor) -> Tensor:
            if saved.shape != x.shape[::-1]:
                return saved
            return layer.kept.setdefault(saved.shape, saved.data).copy_(saved)

        if torch.compiler.is_compiling():
            return sound(x)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
            return sound(x)


@planted("numerics", DELAYED, says="y: .* differ")
class KeepsTheLastAmax(Runtime):
    """Of several uses in one step, delayed scaling records the last amax and not the largest."""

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

    def forward(self, layer: Any, sound: Forward, x: Tensor) -> Tensor:
        y = sound(x)
        if not torch.compiler.is_compiling():
            x.data.abs_()
        return y


@planted("numerics", DELAYED, says="step 2: ")
class WrongNormEpsilon(Runtime):
    """The fused norm has its own epsilon, not the model's."""

    def layernorm_linear(
        self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe
    ) -> nn.Module:
        norm.eps = 1e-6
        return super().layernorm_linear(norm, linear, recipe)
