"""`gemm/MODULE`: each sampled GEMM is the product of its own operands."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from bitproof.audit.checks.ledger import Ledger, case_id
from bitproof.audit.checks.operands import Operands
from bitproof.audit.checks.rounding import ROUNDOFF, precision_name
from bitproof.audit.checks.rows import operand_of
from bitproof.audit.events import Array, Gemm, Product
from bitproof.judge.check import Check
from bitproof.judge.gemm import check_gemm
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.limits import limits_of
from bitproof.oracle.modes import float32_noise
from bitproof.oracle.operand import Operand

# The relative error of one operand as the kernel reads it. TF32 may truncate.
_READ_AS = {"tf32": 2.0**-10, "bf16": ROUNDOFF["bf16"]}
_DEVIATIONS = 8


class GemmChecks:
    def __init__(self, ledger: Ledger, operands: Operands) -> None:
        self.ledger = ledger
        self.operands = operands

    def gemm(self, event: Gemm) -> None:
        for product in event.products:
            weights, site = event.weights, event.site
            if found := self.operands.recognise(product):
                weights, site = (found,), found.name.removesuffix(".weight")
            precision = precision_name(product.left.element, product.right.element)
            variant = precision.replace(" ", "")
            self.ledger.concerns("product", weights, case_id("gemm", site, variant))
            with self.ledger.case("gemm", site, variant) as check:
                _check(check, event, product)


def _check(check: Check, event: Gemm, product: Product) -> None:
    native = "simulated" if event.simulated else "native"
    check.notes["arithmetic"] = "emulated" if event.mode.accumulation == "emulated" else native
    when = "optimizer" if event.phase == "optimizer" else f"{event.phase} pass"
    name = f"{event.operator} in the {when}"
    left, right = operand_of(product.left), operand_of(product.right)
    left = replace(left, scale=np.asarray(left.scale) * event.alpha) if event.alpha != 1 else left
    bias = None if product.added is None else event.beta * product.added.astype(np.float64)
    got = product.result
    # Whatever made an operand so, `finite` names it.
    if (
        not all(map(_is_finite, (left, right)))
        or not np.isfinite(0 if bias is None else bias).all()
    ):
        return
    try:
        has_no_model = event.float32_as or product.left.element in ("fp64", "int8")
        if has_no_model or not left.depth or _rounds_factors(event, got):
            _check_loosely(check, name, event, product, (left, right), bias)
        elif not _is_within_noise(check, name, event, got, (left, right), bias):
            check_gemm(
                check, name, left, right, got, event.mode,
                bias=bias, rounds_before_bias=True, places=product.places,
            )  # fmt: skip
    except AssertionError as mismatch:
        if product.group is not None:
            mismatch.args = (f"in group {product.group}, {mismatch}",)
        raise


def _rounds_factors(event: Gemm, got: Array) -> bool:
    """A CPU may round alpha and beta to 16 bits, and the two terms that they multiply as well."""
    exact = all(abs(math.frexp(factor)[0]) in (0, 0.5) for factor in (event.alpha, event.beta))
    return got.dtype.itemsize == 2 and not exact


def _is_finite(operand: Operand) -> bool:
    factors = operand.blocks.factors if operand.blocks else 0
    return all(np.isfinite(part).all() for part in (operand.values, operand.scale, factors))


def _is_within_noise(
    check: Check,
    name: str,
    event: Gemm,
    got: Array,
    operands: tuple[Operand, Operand],
    bias: Array | None,
) -> bool:
    """Most results pass limits that need no model of the tensor cores, which is slow."""
    limits = limits_of(
        *operands, event.mode, got.dtype, bias, rounds_before_bias=True, schedules=False
    )
    want = limits.estimate()
    worst = np.max(np.abs(got.astype(np.float64) - want.value) / want.slack)
    if not (worst <= 1 and limits.passes(got)):
        return False
    check.measure(f"{name}, as a share of the mode's noise", worst, 1)
    if np.any(np.abs(limits.product) > 2 * want.slack):
        check.covers.add("gemm")
    return True


def _check_loosely(
    check: Check,
    name: str,
    event: Gemm,
    product: Product,
    operands: tuple[Operand, Operand],
    bias: Array | None,
) -> None:
    """For arithmetic that the oracle has no model of, and for a sum of no terms."""
    a, b = (operand.exact() for operand in operands)
    if product.left.element == "fp64":
        a, b = event.alpha * product.left.values, product.right.values
    exact, offset = a @ b.T, np.zeros(()) if bias is None else bias
    size = np.sqrt(np.square(a) @ np.square(b).T + np.square(exact) + np.square(offset))
    unit = _READ_AS.get(event.float32_as or "", 0) + float32_noise(a.shape[1])
    slack, got = _DEVIATIONS * unit * size + a.shape[1] * 2.0**-126, product.result
    if _rounds_factors(event, got):
        slack += float(ml_dtypes.finfo(got.dtype).eps) * (size + np.abs(offset))
    want = Estimate(exact + offset, slack)
    if got.dtype.kind != "i":
        if np.abs(want.value).max() > float(ml_dtypes.finfo(got.dtype).max) / math.e:
            return
        want = want.rounded(got.dtype)
    check.within(name, got, want, product.places)
