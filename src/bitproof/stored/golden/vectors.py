"""Computes the outputs of one golden vector, and compares them with the stored ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitproof.backends import Unsupported
from bitproof.formats import Format
from bitproof.judge.arrays import DTYPES
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.gemm import check_gemm, skip_if_blind
from bitproof.judge.quantizer import check_quantizer
from bitproof.oracle import Array, QuantizedArray, bounds
from bitproof.oracle.modes import Mode
from bitproof.oracle.operand import Operand
from bitproof.oracle.tensor import as_matrix
from bitproof.recipes import Spec, rotates
from bitproof.stored.golden import params
from bitproof.stored.golden.reference import ORACLE, Reference

# What the format means by "gemm_bound", relative to |A| @ |B|^T.
GEMM_BOUND = 2.0**-19
# Each GEMM's operands: the input, and whether it is the columnwise copy.
_GEMMS = {
    "y": (("x", False), ("w", False)),
    "dgrad": (("dy", False), ("w", True)),
    "wgrad": (("dy", True), ("x", True)),
}
Implementation = BackendUnderTest | Reference
Define = Callable[[Spec], Spec]


@dataclass(frozen=True)
class Vector:
    name: str
    recipe: str | None  # the recipe that `--recipe` selects it by
    params: params.Params
    inputs: dict[str, Array]
    expected: dict[str, Array]
    compare: Literal["bitwise", "gemm_bound"]

    def judge(self, check: Check, implementation: Implementation) -> None:
        # A backend with another definition must still match a vector on which the two agree.
        redefined = any(implementation.define(spec) != spec for spec in self.specs())
        if redefined and not self._oracle_matches(implementation.define):
            raise Unsupported(f"{implementation.name} documents another definition of this recipe")
        if isinstance(self.params, params.Linear) and isinstance(implementation, BackendUnderTest):
            recipe = implementation.recipe(self.params.as_recipe())
            if implementation.arithmetic(recipe) != "emulated":
                products = self.compute(implementation, implementation.define)
                self._bound(check, products, implementation.gemm_mode(recipe))
                return
        try:
            self._compare(check, self.compute(implementation, implementation.define))
        except Mismatch:
            if not (
                isinstance(implementation, BackendUnderTest)
                and self._oracle_matches(implementation.define)
            ):
                raise
            # The oracle agrees with the vector, so it can locate the fault or name the finding.
            if isinstance(self.params, params.Quantizer):
                spec = implementation.define(self.params.as_spec())
                for columnwise in self._directions():
                    check_quantizer(check, implementation, self.inputs["x"], spec, columnwise)
            if not check.findings:
                raise

    def specs(self) -> tuple[Spec, ...]:
        if isinstance(self.params, params.Linear):
            return self.params.as_recipe().specs
        if isinstance(self.params, params.Quantizer | params.Delayed):
            return (self.params.as_spec(),)
        return ()

    def compute(self, implementation: Implementation, define: Define) -> dict[str, Array]:
        match self.params:
            case params.Cast():
                return {"codes": implementation.cast(self.inputs["x"], self.params.element)}
            case params.Delayed():
                trace = [amax.reshape(1, 1) for amax in self.inputs["amax"].reshape(-1, 1)]
                steps = list(implementation.delayed(trace, self.params.as_spec()))
                scales = np.array([scale for _, scale, _ in steps])
                return {"scale_after": scales, "history_final": steps[-1][2]}
            case params.Quantizer():
                return self._quantize(implementation, define(self.params.as_spec()))
            case params.Linear():
                dtype = DTYPES[self.params.out_dtype]
                return {
                    name: implementation.gemm(*self._operands(name, implementation, define), dtype)
                    for name in _GEMMS
                    if name in self.expected
                }
        return {"swizzled": implementation.swizzle(self.inputs["scales"])}

    def _down_columns(self) -> bool:
        """torchao scales along axis 0 without transposing the result."""
        return isinstance(self.params, params.AOFloat8) and self.params.reduce_axis in (0, -2)

    def _directions(self) -> list[bool]:
        return sorted({name.endswith("_t") or self._down_columns() for name in self.expected})

    def _quantize(self, implementation: Implementation, spec: Spec) -> dict[str, Array]:
        x = self.inputs["x"]
        outputs: dict[str, Array] = {}
        for columnwise in self._directions():
            q = implementation.quantize(x, spec, columnwise)
            named = {"codes": q.elements(), **q.scales}
            if spec.format.codes_per_byte > 1:
                named["packed"] = q.codes
            if self._down_columns():
                return {name: value.T for name, value in named.items()}
            outputs |= {name + ("_t" if columnwise else ""): v for name, v in named.items()}
        if "rht_t" in self.expected and rotates(spec):
            outputs["rht_t"] = implementation.hadamard(as_matrix(x, columnwise=True))
        return outputs

    def _operands(
        self, gemm: str, implementation: Implementation, define: Define
    ) -> tuple[QuantizedArray, QuantizedArray]:
        specs = dict(zip(("x", "w", "dy"), self.specs(), strict=True))
        left, right = (
            implementation.quantize(self.inputs[name], define(specs[name]), columnwise)
            for name, columnwise in _GEMMS[gemm]
        )
        return left, right

    def _oracle_matches(self, define: Define) -> bool:
        try:
            self._compare(Check(), self.compute(ORACLE, define))
        except Mismatch:
            return False
        return True

    def _bound(self, check: Check, products: dict[str, Array], mode: Mode) -> None:
        """The vector holds a float32 sum, whose last bits tensor cores do not promise.

        So the vector must match the oracle, and the backend keep its own mode's limits.
        """
        self._compare(check, self.compute(ORACLE, ORACLE.define))
        judged = []
        for name, got in products.items():
            left, right = map(Operand.of, self._operands(name, ORACLE, ORACLE.define))
            check.output(name, got, self.expected[name])
            judged.append(check_gemm(check, f"{name} of the backend", left, right, got, mode))
        skip_if_blind(judged)

    def _compare(self, check: Check, outputs: dict[str, Array]) -> None:
        for name, want in self.expected.items():
            if name not in outputs:
                raise Mismatch(f"no output {name}; there are {', '.join(outputs)}")
            got = outputs[name]
            if got.size == want.size and (got.size == 1 or want.ndim != 2):
                got = got.reshape(want.shape)
            if self.compare == "bitwise":
                x = self.inputs.get("x")
                source = x if name == "codes" and x is not None and x.shape == want.shape else None
                check.same_bits(name, got, want, self._format_of(name), source=source)
            else:
                check.output(name, got, want)
                check.within(name, got, self._near_stored(name))

    def _near_stored(self, gemm: str) -> bounds.Estimate:
        """The values that "gemm_bound" admits for an output.

        The bound is on the sums. Two sums within it can lie on either side of a midpoint of the
        output dtype, and then differ by a whole step of it.
        """
        want = self.expected[gemm]
        stored = want.astype(np.float64)
        exact = bounds.product(*self._operands(gemm, ORACLE, ORACLE.define), GEMM_BOUND)
        if stored.shape != exact.value.shape:
            raise Mismatch(f"{gemm} has shape {exact.value.shape}, expected {stored.shape}")
        low, high = (
            (exact.value + sign * exact.slack).astype(want.dtype).astype(np.float64)
            for sign in (-1, 1)
        )
        both_sound = np.where((low <= stored) & (stored <= high), high - low, 0)
        slack = exact.slack if want.dtype == np.float32 else np.maximum(exact.slack, both_sound)
        return bounds.Estimate(stored, slack)

    def _format_of(self, output: str) -> Format | None:
        name = output.removesuffix("_t")
        if name != "codes":
            scales = (scale for spec in self.specs() for scale in spec.scales)
            return next((scale.format for scale in scales if scale.name == name), None)
        if isinstance(self.params, params.Cast):
            return self.params.element
        return self.specs()[0].format
