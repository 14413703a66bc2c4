"""Compares one training step of a layer with the oracle."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from bitproof import oracle
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.gemm import AS_BF16, Judged, check_gemm
from bitproof.oracle import BF16, Array, bounds
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.limits import tolerance
from bitproof.oracle.modes import Mode
from bitproof.oracle.operand import Operand
from bitproof.oracle.steps import Parameters, distance, unquantized_step
from bitproof.oracle.tensor import as_matrix

GEMMS = ("y", "dgrad", "wgrad")


def check_step(
    check: Check,
    reference: oracle.Linear,
    x: Array,
    parameters: Parameters,
    dy: Array,
    got: Mapping[str, Array],
    *,
    modes: Mapping[str, Mode],
    rounds_before_bias: bool = False,
    only: Sequence[str] | None = None,
    label: Callable[[str], str] = str,
) -> dict[str, Judged]:
    """Hold each output and gradient in `got` to the oracle's. Each gives one mismatch at most.

    `reference` carries the state of delayed scaling, and takes a step here. `modes` has the mode of
    each of GEMMS. `only` names the results to compare, which by default are all that the layer has.
    `label` turns such a name into the one in the report. This returns what `check_gemm` said of
    each GEMM that passed, which tells whether its limits were blind.

    A norm's last bit is not portable, and one such bit can flip a code. So the backend's own
    `ln_out` must be within a bound, and then serves as the input of the GEMMs.
    """
    x, dy = as_matrix(x), as_matrix(dy)
    got = {name: as_matrix(value) if value.ndim > 2 else value for name, value in got.items()}
    weight, bias, norm = parameters
    operands = reference.operands(got.get("ln_out", x), weight, dy)
    unquantized = unquantized_step(x, parameters, dy)
    judged: dict[str, Judged] = {}

    def sides(name: str) -> tuple[Operand, Operand]:
        return Operand.of(operands[name][0]), Operand.of(operands[name][1])

    def compare_gemm(name: str) -> None:
        left, right = sides(name)
        added = bias if name == "y" else None
        try:
            judged[name] = check_gemm(
                check,
                label(name),
                left,
                right,
                got[name],
                modes[name],
                bias=added,
                dtype=dy.dtype,
                rounds_before_bias=rounds_before_bias,
                unquantized=unquantized[name],
            )
        except Mismatch:
            if got[name].shape == unquantized[name].shape:
                exact = left.exact() @ right.exact().T
                exact += 0 if added is None else added.astype(np.float64)
                _refuse_unquantized(label(name), got[name], exact, unquantized[name])
            raise
        if (want := judged[name].want) and not judged[name].blind:
            _measure_distance(check, label(name), got[name], want, unquantized[name])

    def through_norm(dtype: np.dtype) -> dict[str, Estimate]:
        """What follows from a dgrad of the GEMM that has this dtype."""
        if not norm:
            return {}
        inner = tolerance(*sides("dgrad"), modes["dgrad"], dtype)
        return bounds.through_norm({"dgrad": inner}, norm, x)

    def as_bf16(name: str) -> str | None:
        want = through_norm(BF16).get(name)
        if not want or got[name].shape != want.value.shape or got[name].dtype != dy.dtype:
            return None
        return AS_BF16 if (np.abs(got[name] - want.value) <= want.slack).all() else None

    others = {} if bias is None else {"bgrad": bounds.column_sum(dy).rounded(dy.dtype)}
    for name in unquantized if only is None else only:
        with check.comparison():
            if name not in got:
                raise Mismatch(f"{label(name)} is missing")
            if name in GEMMS and not (norm and name == "dgrad"):
                compare_gemm(name)
                continue
            if name not in others:
                others |= through_norm(dy.dtype)
            if name == "dgrad" and got[name].shape == x.shape:
                _refuse_unquantized(label(name), got[name], others[name].value, unquantized[name])
            with check.explaining(partial(as_bf16, name)):
                check.within(label(name), got[name], others[name])
    return judged


@np.errstate(all="ignore")
def _measure_distance(
    check: Check, name: str, got: Array, want: Estimate, unquantized: Array
) -> None:
    """For the report: how far quantization moved the result, and the range that its limits give."""
    error = distance(got, unquantized)
    right = distance(want.value, unquantized)
    slack = np.linalg.norm(want.slack) / np.linalg.norm(unquantized)
    if np.isfinite(error + right + slack):
        check.measure(f"{name} against unquantized", error, right + slack, max(right - slack, 0))


@np.errstate(all="ignore")
def _refuse_unquantized(name: str, got: Array, exact: Array, unquantized: Array) -> None:
    """A result must be at least half as far from the unquantized one as the oracle's is."""
    error, right = distance(got, unquantized), distance(exact, unquantized)
    if error < right / 2:
        raise Mismatch(
            f"{name} is {error:.4%} from the unquantized layer, where the recipe gives "
            f"{right:.4%}. It is too close: this GEMM was not quantized as the recipe says"
        )
