"""Compares one training step of a layer with the oracle."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from bitproof import oracle
from bitproof.judge.check import Check, Mismatch
from bitproof.oracle import Array
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.steps import (
    Parameters,
    distance,
    distance_range,
    expected_step,
    unquantized_step,
)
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
    relative_error: Callable[[int], float],
    rounds_before_bias: bool = False,
    only: Sequence[str] | None = None,
    against_unquantized: bool = True,
    label: Callable[[str], str] = str,
) -> None:
    """Hold each output and gradient in `got` to the oracle's. Each gives one mismatch at most.

    `reference` carries the state of delayed scaling, and takes a step here. `relative_error` gives
    a GEMM's tolerance from the length of its sum. `only` names the results to compare, which by
    default are all that the layer has. `label` turns such a name into the one in the report.
    """
    x, dy = as_matrix(x), as_matrix(dy)
    got = {name: as_matrix(value) if value.ndim > 2 else value for name, value in got.items()}
    want = expected_step(
        reference, x, parameters, dy, got.get("ln_out"), relative_error, rounds_before_bias
    )
    unquantized = unquantized_step(x, parameters, dy) if against_unquantized else None
    pending = []  # the results that have not failed yet
    for name in want if only is None else only:
        with check.comparison():
            if name not in got:
                raise Mismatch(f"{label(name)} is missing")
            if unquantized and name in GEMMS and got[name].shape == want[name].value.shape:
                _check_distance(check, label(name), got[name], want[name], unquantized[name])
            pending.append(name)
    for name in pending:
        check.within(label(name), got[name], want[name])
    check.covers.add("gemm")


def _check_distance(
    check: Check, name: str, got: Array, want: Estimate, unquantized: Array
) -> None:
    """The result is as far from the unquantized one as the oracle's is: no farther, no nearer."""
    error = distance(got, unquantized)
    floor, bound = distance_range(want, unquantized)
    check.measure(f"{name} against unquantized", error, bound, floor)
    if floor <= error <= bound:
        return
    with suppress(Mismatch):
        check.within(name, got, want)  # this draws the map of the wrong elements
    why = "too close: this GEMM was not quantized as the recipe says" if error < floor else "off"
    raise Mismatch(
        f"{name} is {error:.4%} from the unquantized layer, "
        f"where the recipe gives {floor:.4%} to {bound:.4%}. It is {why}"
    )
