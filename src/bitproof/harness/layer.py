"""A backend's layer, driven from NumPy, and what the oracle expects of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitproof import oracle
from bitproof.harness.arrays import to_numpy
from bitproof.harness.check import Mismatch
from bitproof.harness.subject import Subject
from bitproof.oracle import Array, bounds
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.norm import Norm
from bitproof.recipes import Recipe


class Layer:
    """`Linear`, or `LayerNormLinear` where there is a norm."""

    def __init__(
        self,
        subject: Subject,
        recipe: Recipe,
        w: Array,
        bias: Array | None = None,
        norm: Norm | None = None,
    ) -> None:
        self.subject = subject
        # Keyed by the name of each one's gradient.
        arrays = {"wgrad": w, "bgrad": bias}
        if norm:
            arrays |= {"gamma_grad": norm.gamma, "beta_grad": norm.beta}
        self.parameters = {
            name: nn.Parameter(subject.tensor(array))
            for name, array in arrays.items()
            if array is not None
        }
        linear: Any = nn.Linear(w.shape[1], w.shape[0], device="meta")
        linear.weight, linear.bias = self.parameters["wgrad"], self.parameters.get("bgrad")
        if norm is None:
            self.module: nn.Module = subject.method("linear")(linear, recipe)
        else:
            kind = nn.RMSNorm if norm.beta is None else nn.LayerNorm
            torch_norm = kind(w.shape[1], eps=norm.eps)
            torch_norm.weight = self.parameters["gamma_grad"]
            if norm.beta is not None:
                torch_norm.bias = self.parameters["beta_grad"]
            self.module = subject.method("layernorm_linear")(torch_norm, linear, recipe)
        self.call: Callable[..., Any] = self.module  # a check may wrap this

    def current(self) -> tuple[Array, Array | None, Norm | None]:
        """The weight, the bias and the norm, as they are now."""
        now = {name: to_numpy(parameter) for name, parameter in self.parameters.items()}
        norm = Norm(now["gamma_grad"], now.get("beta_grad")) if "gamma_grad" in now else None
        return now["wgrad"], now.get("bgrad"), norm

    def step(self, x: Array, dy: Array, *, accumulate: bool = False) -> dict[str, Array]:
        """Forward and backward: the outputs and every gradient."""
        if not accumulate:
            self.module.zero_grad()
        return self.forward(x).backward(dy)

    def forward(self, x: Array, *, needs_dgrad: bool = True) -> "Pass":
        tensor = self.subject.tensor(x).requires_grad_(needs_dgrad)
        result = self.call(tensor)
        outputs = {"y": result}
        if "gamma_grad" in self.parameters:
            outputs = dict(zip(("y", "ln_out"), result, strict=True))
        return Pass(self, x, tensor, outputs)


@dataclass
class Pass:
    """A forward pass, whose backward pass is still to come."""

    layer: Layer
    x: Array
    tensor: Tensor
    outputs: dict[str, Tensor]

    def backward(self, dy: Array) -> dict[str, Array]:
        """The outputs as they are afterwards, and the gradient of all that is not frozen."""
        y, grad = self.outputs["y"], self.layer.subject.tensor(dy)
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


def expected_step(
    reference: oracle.Linear,
    x: Array,
    parameters: tuple[Array, Array | None, Norm | None],
    dy: Array,
    ln_out: Array | None,
    relative_error: Callable[[int], float],
    rounds_before_bias: bool = False,
) -> dict[str, Estimate]:
    """What a step must give.

    A norm's last bit is not portable, and one such bit can flip a code. So the stack's own
    `ln_out` is held to a bound, and then serves as the input of the GEMMs.
    """
    w, bias, norm = parameters
    operands = reference.operands(x if ln_out is None else ln_out, w, dy)
    step = bounds.layer_step(
        operands, bias, dy, relative_error, rounds_before_bias=rounds_before_bias
    )
    return bounds.through_norm(step, norm, x) if norm else step


def unquantized_step(
    x: Array, parameters: tuple[Array, Array | None, Norm | None], dy: Array
) -> dict[str, Array]:
    """The same layer with no quantization, in float64."""
    w, bias, norm = parameters
    ln_out = norm.forward(x).astype(x.dtype) if norm else x
    a, b, grad = (array.astype(np.float64) for array in (ln_out, w, dy))
    step = {"y": a @ b.T, "dgrad": grad @ b, "wgrad": grad.T @ a}
    if bias is not None:
        step |= {"y": step["y"] + bias.astype(np.float64), "bgrad": grad.sum(axis=0)}
    return step | {"ln_out": a, **norm.backward(x, step["dgrad"])} if norm else step


def draw_like_transformer_engine(
    seed: int,
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    with_bias: bool,
    device: torch.device | str = "cpu",
) -> dict[str, Array]:
    """x, w, bias and dy, drawn as its recipe tests draw them."""
    batch, hidden, out = sizes
    shapes = {"x": (batch, hidden), "w": (out, hidden), "bias": (out,), "dy": (batch, out)}
    generator = torch.Generator(device).manual_seed(seed)
    return {
        name: to_numpy(torch.randn(shape, generator=generator, dtype=dtype, device=device))
        for name, shape in shapes.items()
        if with_bias or name != "bias"
    }
