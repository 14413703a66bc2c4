"""Compares a GEMM's error with the errors that sound kernels make on the same operands."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from bitproof.backends import Unsupported
from bitproof.judge.check import Check, Mismatch
from bitproof.oracle import BF16, Array
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.limits import Limits, limits_of, may_not_be_finite
from bitproof.oracle.modes import Mode
from bitproof.oracle.operand import Operand, check_pair

AS_BF16 = "That is within one rounding of the product to bf16"
_WHOLE_UP_TO = 2**30  # products; beyond this, only some rows and columns are compared
_SAMPLED_SIDE = 256


@dataclass(frozen=True)
class Judged:
    """What `check_gemm` found, besides the mismatch that it raises or collects."""

    # Why a pass shows nothing, such as that zeros would pass too. None if it is a real check.
    blind: str | None = None
    want: Estimate | None = None  # None if the shape was wrong, or only a sample was compared
    own_gain: float = 0.0  # -0.07 if the mode's worst schedule loses 7% of the product


def skip_if_blind(judged: Iterable[Judged]) -> None:
    """End a case as skipped, if one of its passes showed nothing."""
    for each in judged:
        if each.blind:
            raise Unsupported(each.blind)


@np.errstate(all="ignore")
def check_gemm(
    check: Check,
    name: str,
    left: Operand,
    right: Operand,
    got: Array,
    mode: Mode,
    *,
    bias: Array | None = None,
    dtype: np.dtype | None = None,
    rounds_before_bias: bool = False,
    unquantized: Array | None = None,
    places: tuple[Array, Array] | None = None,
) -> Judged:
    """Compare `got` with left @ right^T + bias.

    This bounds each element, the norm of the error, and the gain. It gives one mismatch at most.
    `bias` is anything that broadcasts to the output. `dtype` is the one that the kernel wrote, by
    default that of `got`. `unquantized` is the result, with the bias, from the operands as they
    were before quantization. If the operands are a few rows of larger ones, `places` says which.

    If the limits would pass zeros or `unquantized`, a pass adds no coverage, and `blind` says why.
    The caller must then not call the case green. A failure is real either way.
    """
    check_pair(left, right)
    shape = left.rows, right.rows
    if got.shape != shape:
        check.output(name, got, np.empty(shape, bool), same_dtype=False)
        return Judged()
    taken = places
    if not places and got.size * left.depth > _WHOLE_UP_TO and max(shape) > _SAMPLED_SIDE:
        taken = _rows_and_columns(got)
        at = np.ix_(*taken)
        left, right, got = left.take(taken[0]), right.take(taken[1]), got[at]
        bias = None if bias is None else np.broadcast_to(bias, shape)[at]
        unquantized = None if unquantized is None else unquantized[at]
    dtype = got.dtype if dtype is None else dtype
    limits = limits_of(
        left,
        right,
        mode,
        dtype,
        bias,
        rounds_before_bias=rounds_before_bias,
        got=got,
    )
    want = limits.estimate()
    if not np.isfinite(got).all():
        excused = may_not_be_finite(left, right, mode, limits, got)
        want = Estimate(np.where(excused, got.astype(np.float64), want.value), want.slack)
    blind = _why_blind(name, limits, unquantized)
    covered = set(check.covers)

    def rounding() -> str | None:
        if not np.array_equal(np.isfinite(got), np.isfinite(limits.exact)):
            return None
        once = limits
        if dtype != BF16:
            once = limits_of(left, right, mode, BF16, bias, rounds_before_bias=True)
            if once.passes(got):
                return AS_BF16
        twice = replace(once, allowance=once.allowance + 2.0**-8 * np.abs(once.product))
        return "That is within two roundings to bf16" if twice.passes(got) else None

    with check.explaining(rounding):
        check.within(name, got, want, taken)
        _check_sample(check, name, got, limits, mode)
        check.covers.add("gemm")
    if blind:
        check.covers &= covered
    return Judged(blind, None if taken else want, limits.own_gain)


def _check_sample(check: Check, name: str, got: Array, limits: Limits, mode: Mode) -> None:
    _, norm, gain = limits.errors(got)
    check.measure(f"{name}, norm of the error", norm, limits.norm)
    if norm > limits.norm:
        raise Mismatch(
            f"{name} is out of bounds: the norm of its error is {norm:.3g} of the product's, "
            f"and the limit is {limits.norm:.3g}. On these operands, {mode} errs by "
            f"{limits.own_norm:.3g}"
        )
    limit = abs(limits.gain[gain > 0])
    check.measure(f"{name}, gain", abs(gain), limit)
    if abs(gain) > limit:
        raise Mismatch(
            f"{name} is out of bounds: beyond its rounding, it is {abs(gain):.3%} too "
            f"{'large' if gain > 0 else 'small'}, and the limit for {mode} is {limit:.3%}"
        )


def _why_blind(name: str, limits: Limits, unquantized: Array | None) -> str | None:
    if not limits.weights.any():
        return f"{name} has no finite, nonzero term, so it shows nothing about the sum"
    wrong = {"a product of zeros": limits.exact - limits.product}
    if unquantized is not None:
        wrong["the unquantized result"] = unquantized
    for what, result in wrong.items():
        if limits.passes(result.astype(limits.dtype)):
            return f"on these operands, the limits of {name} would pass {what}"
    return None


def _rows_and_columns(got: Array) -> tuple[Array, Array]:
    """Both edges, the place of the largest or first NaN output, and a fixed random choice."""
    rng = np.random.default_rng(0)
    extreme = np.unravel_index(np.abs(got.astype(np.float32)).argmax(), got.shape)
    rows, columns = (
        np.union1d(rng.permutation(length)[:_SAMPLED_SIDE], [0, length - 1, int(index)])
        for length, index in zip(got.shape, extreme, strict=True)
    )
    return rows, columns
