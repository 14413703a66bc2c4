"""Linear layers whose three GEMMs are quantized."""

from contextlib import nullcontext
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitproof.errors import BadInput, unknown
from bitproof.quant.delayed import DelayedState
from bitproof.quant.derivatives import first_order_output
from bitproof.quant.elements import check_devices, check_input
from bitproof.quant.function import QuantizedLinear, States
from bitproof.quant.quantizers import amax_of
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import DelayedScaling, Recipe, as_recipe

Normalization = Literal["LayerNorm", "RMSNorm"]
_ROLES = ("input", "weight", "grad_output")


class Linear(nn.Linear):
    """`torch.nn.Linear` under a recipe. Weights are quantized anew on every call."""

    recipe: Recipe

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "current",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(as_recipe(recipe))

    def _adopt(self, recipe: Recipe) -> None:
        self.recipe = recipe
        for role, spec in zip(_ROLES, recipe.specs, strict=True):
            if isinstance(spec, DelayedScaling):
                self.add_module(f"{role}_scaling", DelayedState(spec, self.weight.device))

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        dtype = activation_dtype(input)
        return self._linear(input.to(dtype), dtype)

    def _check(self, x: Tensor) -> None:
        check_input(x)
        check_devices(input=x, weight=self.weight, bias=self.bias)
        if x.shape[-1:] != self.weight.shape[1:]:
            raise BadInput(f"expected {self.in_features} features, not shape {tuple(x.shape)}")

    def _states(self) -> States:
        delayed = isinstance(self.recipe.input, DelayedScaling)
        return tuple(getattr(self, f"{role}_scaling") for role in _ROLES) if delayed else ()

    def _linear(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        states = self._states()
        needs_dgrad, needs_wgrad, needs_bgrad = (
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in (x, self.weight, self.bias)
        )
        frozen = not (needs_dgrad or needs_wgrad or needs_bgrad)
        if states and frozen and self.training and torch.is_grad_enabled():
            step_without_backward(states, x, self.weight)
        y, _ = QuantizedLinear.apply(
            as_matrix(x),
            self.weight,
            self.bias,
            self,
            states,
            dtype,
            needs_dgrad,
            needs_wgrad,
        )
        y = first_order_output(y)
        return y if x.ndim == 2 else y.reshape(*x.shape[:-1], y.shape[1])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"


def activation_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device):  # `meta` has no autocast
        return x.dtype
    return torch.get_autocast_dtype(device)


def step_without_backward(states: States, x: Tensor, weight: Tensor) -> None:
    """End the last step here, since no backward pass reaches a frozen first layer.

    A forward pass that activation checkpointing replays is not a new step.
    """
    replayed = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
    if not replayed:
        for state, tensor in zip(states, (x, weight), strict=False):
            state.update()
            state.record(amax_of(tensor))


class LayerNormLinear(Linear):
    """LayerNorm or RMSNorm in float32, then `Linear`. Names follow Transformer Engine."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "current",
        normalization: Normalization = "LayerNorm",
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
    ) -> None:
        if normalization not in get_args(Normalization):
            raise unknown("normalization", normalization, get_args(Normalization))
        super().__init__(in_features, out_features, bias, device, dtype, recipe=recipe)
        self.normalization = normalization
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output
        self.layer_norm_weight = nn.Parameter(self.weight.new_empty(in_features))
        beta = nn.Parameter(self.weight.new_empty(in_features))
        self.layer_norm_bias = beta if normalization == "LayerNorm" else None
        self._reset_norm()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "layer_norm_weight"):  # nn.Linear calls this before the norm exists
            self._reset_norm()

    def _reset_norm(self) -> None:
        nn.init.constant_(self.layer_norm_weight, 0 if self.zero_centered_gamma else 1)
        if self.layer_norm_bias is not None:
            nn.init.zeros_(self.layer_norm_bias)

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]:  # type: ignore[override]
        self._check(input)
        check_devices(
            input=input,
            layer_norm_weight=self.layer_norm_weight,
            layer_norm_bias=self.layer_norm_bias,
        )
        dtype = activation_dtype(input)
        x = input.float()
        gamma = self.layer_norm_weight.float()
        if self.zero_centered_gamma:
            gamma = gamma + 1
        with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
            if self.layer_norm_bias is None:
                ln = F.rms_norm(x, gamma.shape, gamma, self.eps)
            else:
                ln = F.layer_norm(x, gamma.shape, gamma, self.layer_norm_bias.float(), self.eps)
        if self.return_layernorm_output or not self.recipe.fused_norm:
            ln = ln.to(dtype)
        y = self._linear(ln, dtype)
        return (y, ln) if self.return_layernorm_output else y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, normalization={self.normalization}"
