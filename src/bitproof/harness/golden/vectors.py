"""One golden vector: computing its outputs, and comparing them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitproof.backends import Unsupported
from bitproof.formats import Format
from bitproof.harness.arrays import DTYPES
from bitproof.harness.check import Check, Mismatch
from bitproof.harness.golden import params
from bitproof.harness.golden.reference import ORACLE, Reference
from bitproof.harness.quantizer import SCALE_FORMATS, check_quantizer
from bitproof.harness.subject import Subject
from bitproof.oracle import Array, Quantized, bounds
from bitproof.oracle.tensor import as_matrix
from bitproof.recipes import Spec, rotates

# What the format means by "gemm_bound", relative to |A| @ |B|^T.
GEMM_BOUND = 2.0**-19
# Each GEMM's operands: the input, and whether it is the columnwise copy.
_GEMMS = {
    "y": (("x", False), ("w", False)),
    "dgrad": (("dy", False), ("w", True)),
    "wgrad": (("dy", True), ("x", True)),
}
Candidate = Subject | Reference
Define = Callable[[Spec], Spec]


@dataclass(frozen=True)
class Vector:
    name: str
    recipe: str | None  # the recipe that `--recipe` selects it by
    params: params.Params
    inputs: dict[str, Array]
    expected: dict[str, Array]
    compare: Literal["bitwise", "gemm_bound"]

    def judge(self, check: Check, candidate: Candidate) -> None:
        # Under another definition the vector still binds, if both give the same result for it.
        redefined = any(candidate.define(spec) != spec for spec in self.specs())
        if redefined and not self._oracle_matches(candidate.define):
            raise Unsupported(f"{candidate.name} documents another definition of this recipe")
        if isinstance(self.params, params.Linear) and isinstance(candidate, Subject):
            recipe = candidate.recipe(self.params.as_recipe())
            if candidate.arithmetic(recipe) != "emulated":
                self._bound(check, self.compute(candidate, candidate.define))
                return
        try:
            self._compare(check, self.compute(candidate, candidate.define))
        except Mismatch:
            if not (isinstance(candidate, Subject) and self._oracle_matches(candidate.define)):
                raise
            # The oracle agrees with the vector, so it can locate the fault or name the finding.
            if isinstance(self.params, params.Quantizer):
                spec = candidate.define(self.params.as_spec())
                for columnwise in self._directions():
                    check_quantizer(check, candidate, self.inputs["x"], spec, columnwise)
            if not check.findings:
                raise

    def specs(self) -> tuple[Spec, ...]:
        if isinstance(self.params, params.Linear):
            return self.params.as_recipe().specs
        if isinstance(self.params, params.Quantizer | params.Delayed):
            return (self.params.as_spec(),)
        return ()

    def compute(self, candidate: Candidate, define: Define) -> dict[str, Array]:
        match self.params:
            case params.Cast():
                return {"codes": candidate.cast(self.inputs["x"], self.params.element)}
            case params.Delayed():
                trace = [amax.reshape(1, 1) for amax in self.inputs["amax"].reshape(-1, 1)]
                steps = list(candidate.delayed(trace, self.params.as_spec()))
                scales = np.array([scale for _, scale, _ in steps])
                return {"scale_after": scales, "history_final": steps[-1][2]}
            case params.Quantizer():
                return self._quantize(candidate, define(self.params.as_spec()))
            case params.Linear():
                dtype = DTYPES[self.params.out_dtype]
                return {
                    name: candidate.gemm(*self._operands(name, candidate, define), dtype)
                    for name in _GEMMS
                    if name in self.expected
                }
        return {"swizzled": candidate.transform("swizzle", self.inputs["scales"])}

    def _down_columns(self) -> bool:
        """torchao scales along axis 0 without transposing the result."""
        return isinstance(self.params, params.AOFloat8) and self.params.reduce_axis in (0, -2)

    def _directions(self) -> list[bool]:
        return sorted({name.endswith("_t") or self._down_columns() for name in self.expected})

    def _quantize(self, candidate: Candidate, spec: Spec) -> dict[str, Array]:
        x = self.inputs["x"]
        outputs: dict[str, Array] = {}
        for columnwise in self._directions():
            q = candidate.quantize(x, spec, columnwise)
            named = {"codes": q.elements(), **q.scales}
            if spec.format.bits == 4:
                named["packed"] = q.codes
            if self._down_columns():
                return {name: value.T for name, value in named.items()}
            outputs |= {name + ("_t" if columnwise else ""): v for name, v in named.items()}
        if "rht_t" in self.expected and rotates(spec):
            outputs["rht_t"] = candidate.transform("hadamard", as_matrix(x, columnwise=True))
        return outputs

    def _operands(
        self, gemm: str, candidate: Candidate, define: Define
    ) -> tuple[Quantized, Quantized]:
        specs = dict(zip(("x", "w", "dy"), self.specs(), strict=True))
        left, right = (
            candidate.quantize(self.inputs[name], define(specs[name]), columnwise)
            for name, columnwise in _GEMMS[gemm]
        )
        return left, right

    def _oracle_matches(self, define: Define) -> bool:
        try:
            self._compare(Check(), self.compute(ORACLE, define))
        except Mismatch:
            return False
        return True

    def _bound(self, check: Check, products: dict[str, Array]) -> None:
        """A vector's last bits are a float32 sum's, which tensor cores do not promise."""
        for name, got in products.items():
            (left, right), want = self._operands(name, ORACLE, ORACLE.define), self.expected[name]
            error = bounds.summation_error(left.shape[1], bounds.TENSOR_CORE_BITS) + GEMM_BOUND
            slack = bounds.product(left, right, error).slack
            near = bounds.Estimate(want.astype(np.float64), slack)
            check.output(name, got, want)
            check.within(name, got, near.rounded(want.dtype).rounded(want.dtype))  # theirs, ours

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
                slack = bounds.product(*self._operands(name, ORACLE, ORACLE.define), GEMM_BOUND)
                check.output(name, got, want)
                check.within(name, got, bounds.Estimate(want.astype(np.float64), slack.slack))

    def _format_of(self, output: str) -> Format | None:
        name = output.removesuffix("_t")
        if name != "codes":
            return SCALE_FORMATS.get(name)
        if isinstance(self.params, params.Cast):
            return self.params.element
        return self.specs()[0].format
