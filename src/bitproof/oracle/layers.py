"""One training step of a quantized layer. Results take the dtype of `dy`, the activation dtype."""

import numpy as np

from bitproof.oracle.delayed import DelayedState
from bitproof.oracle.elements import Array
from bitproof.oracle.gemm import gemm
from bitproof.oracle.norm import Norm
from bitproof.oracle.quantizers import quantize
from bitproof.oracle.tensor import QuantizedArray
from bitproof.recipes import DelayedScaling, Recipe, as_recipe


class Linear:
    """Holds what a recipe carries from step to step. The caller holds the parameters."""

    def __init__(self, recipe: Recipe | str) -> None:
        self.recipe = as_recipe(recipe)
        self.states = [
            DelayedState(spec) if isinstance(spec, DelayedScaling) else None
            for spec in self.recipe.specs
        ]
        # Under delayed scaling, a layer may keep a copy of its weight from an earlier micro-batch.
        # This has the scale of such a copy, under the GEMM that reads it: "y" or "dgrad".
        self.kept_scales: dict[str, float] = {}

    @property
    def weight_scale(self) -> float:
        """The scale that delayed scaling has in force for the weight."""
        return float(state.scale) if (state := self.states[1]) else 1.0

    def operands(
        self, x: Array, w: Array, dy: Array
    ) -> dict[str, tuple[QuantizedArray, QuantizedArray]]:
        """The two operands of each GEMM. Each call counts as one step of delayed scaling."""
        copies: list[QuantizedArray] = []
        tensors = zip((x, w, dy), self.recipe.specs, self.states, strict=True)
        for (tensor, spec, state), kept in zip(tensors, ({}, self.kept_scales, {}), strict=True):
            in_force = float(state.scale) if state else 1.0
            copies += [
                quantize(tensor, spec, columnwise=columnwise, scale=kept.get(reader, in_force))
                for reader, columnwise in (("y", False), ("dgrad", True))
            ]
            if state:
                state.record(tensor)
                state.update()
        x_row, x_col, w_row, w_col, dy_row, dy_col = copies
        return {"y": (x_row, w_row), "dgrad": (dy_row, w_col), "wgrad": (dy_col, x_col)}

    def step(self, x: Array, w: Array, bias: Array | None, dy: Array) -> dict[str, Array]:
        results = {
            name: gemm(left, right, bias if name == "y" else None, dy.dtype)
            for name, (left, right) in self.operands(x, w, dy).items()
        }
        if bias is not None:
            results["bgrad"] = dy.astype(np.float64).sum(axis=0).astype(dy.dtype)
        return results


class LayerNormLinear:
    def __init__(self, recipe: Recipe | str, *, return_layernorm_output: bool = False) -> None:
        self.linear = Linear(recipe)
        self.rounds_norm = return_layernorm_output or not self.linear.recipe.fused_norm

    def step(
        self, x: Array, norm: Norm, w: Array, bias: Array | None, dy: Array
    ) -> dict[str, Array]:
        unrounded = norm.forward(x).astype(np.float32)
        ln_out = unrounded.astype(dy.dtype)
        results = self.linear.step(ln_out if self.rounds_norm else unrounded, w, bias, dy)
        for name, grad in norm.backward(x, results["dgrad"]).items():
            results[name] = grad.astype(dy.dtype)
        return {**results, "ln_out": ln_out}
