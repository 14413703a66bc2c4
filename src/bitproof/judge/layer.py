"""A backend's layer, called with NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from bitproof.backends.protocol import SupportsLayerNormLinear, SupportsLinear
from bitproof.judge.arrays import to_numpy
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.check import Mismatch
from bitproof.oracle import Array
from bitproof.oracle.norm import Norm
from bitproof.oracle.steps import Parameters
from bitproof.recipes import Recipe


class Layer:
    """`Linear`, or `LayerNormLinear` where there is a norm."""

    def __init__(
        self,
        backend: BackendUnderTest,
        recipe: Recipe,
        w: Array,
        bias: Array | None = None,
        norm: Norm | None = None,
    ) -> None:
        self.backend = backend
        # Each parameter is keyed by the name of its gradient.
        arrays = {"wgrad": w, "bgrad": bias}
        if norm:
            arrays |= {"gamma_grad": norm.gamma, "beta_grad": norm.beta}
        self.parameters = {
            name: nn.Parameter(backend.tensor(array))
            for name, array in arrays.items()
            if array is not None
        }
        linear: Any = nn.Linear(w.shape[1], w.shape[0], device="meta")
        linear.weight, linear.bias = self.parameters["wgrad"], self.parameters.get("bgrad")
        if norm is None:
            self.module: nn.Module = backend.require(SupportsLinear).linear(linear, recipe)
        else:
            kind = nn.RMSNorm if norm.beta is None else nn.LayerNorm
            torch_norm = kind(w.shape[1], eps=norm.eps)
            torch_norm.weight = self.parameters["gamma_grad"]
            if norm.beta is not None:
                torch_norm.bias = self.parameters["beta_grad"]
            adapter = backend.require(SupportsLayerNormLinear)
            self.module = adapter.layernorm_linear(torch_norm, linear, recipe)
        self.call: Callable[..., Any] = self.module  # a check may wrap this

    def current(self) -> Parameters:
        """The weight, the bias and the norm, as they are now."""
        now = {name: to_numpy(parameter) for name, parameter in self.parameters.items()}
        norm = Norm(now["gamma_grad"], now.get("beta_grad")) if "gamma_grad" in now else None
        return Parameters(now["wgrad"], now.get("bgrad"), norm)

    def step(self, x: Array, dy: Array, *, accumulate: bool = False) -> dict[str, Array]:
        """Run forward and backward, and return the outputs and every gradient."""
        if not accumulate:
            self.module.zero_grad()
        return self.forward(x).backward(dy)

    def forward(self, x: Array, *, needs_dgrad: bool = True) -> "ForwardPass":
        tensor = self.backend.tensor(x).requires_grad_(needs_dgrad)
        result = self.call(tensor)
        outputs = {"y": result}
        if "gamma_grad" in self.parameters:
            outputs = dict(zip(("y", "ln_out"), result, strict=True))
        return ForwardPass(self, x, tensor, outputs)


@dataclass
class ForwardPass:
    """A forward pass, whose backward pass is still to come."""

    layer: Layer
    x: Array
    tensor: Tensor
    outputs: dict[str, Tensor]

    def backward(self, dy: Array) -> dict[str, Array]:
        """Return the outputs as they are after the backward pass, and every gradient."""
        y = self.outputs["y"]
        grad = self.layer.backend.tensor(dy)
        if (y.shape, y.dtype) != (grad.shape, grad.dtype):
            raise Mismatch(
                f"y is {y.dtype} {list(y.shape)}, expected {grad.dtype} {list(grad.shape)}"
            )
        y.backward(grad)
        for name, tensor, given in (("x", self.tensor, self.x), ("dy", grad, dy)):
            if to_numpy(tensor).tobytes() != given.tobytes():
                raise Mismatch(f"the layer changed {name} in place")
        results = dict(self.outputs)
        for name, source in {"dgrad": self.tensor, **self.layer.parameters}.items():
            if source.grad is not None:
                results[name] = source.grad
            elif source.requires_grad:
                raise Mismatch(f"the backward pass left no {name}")
        return {name: to_numpy(value) for name, value in results.items()}
