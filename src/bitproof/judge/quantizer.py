"""Compares casts and quantizers with the oracle, and says where and how they differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bitproof import oracle
from bitproof.formats import Format
from bitproof.judge.check import CastInput, Check, Mismatch, QuantizerInput, differing, first, show
from bitproof.judge.findings import Finding
from bitproof.judge.masks import MASKS
from bitproof.oracle import Array, QuantizedArray
from bitproof.oracle.tensor import as_matrix, spread
from bitproof.recipes import Spec, rotates

if TYPE_CHECKING:
    from bitproof.judge.backend import BackendUnderTest

# With fewer nonzero codes than this, a wrong quantizer can be right by luck. One element, for
# instance, gets the largest code under any rounding. The number is a choice: one MX block.
SUBSTANTIAL = 32


def check_cast(check: Check, x: Array, got: Array, fmt: Format) -> None:
    """`got` holds the code of each element of x."""
    want = oracle.cast(x, fmt)
    with check.comparison():
        try:
            check.same_bits("codes", got, want, fmt, source=x, covers="casts")
        except Mismatch as mismatch:
            if got.shape == want.shape and got.dtype == want.dtype:
                mismatch.failing_input = CastInput(x[differing(got, want, fmt)][:1], fmt)
            raise


def check_quantizer(
    check: Check, backend: "BackendUnderTest", x: Array, spec: Spec, columnwise: bool = False
) -> None:
    """Have the backend quantize x, and compare the result with the oracle's."""
    with check.comparison():
        try:
            got = backend.quantize(x, spec, columnwise)
            if check_quantized(check, x, got, columnwise=columnwise, findings=backend.findings):
                check.covers.add("quantizer")
        except Mismatch as mismatch:
            mismatch.failing_input = QuantizerInput(x, spec, columnwise)
            raise


@np.errstate(all="ignore")
def check_quantized(
    check: Check,
    x: Array,
    got: QuantizedArray,
    *,
    columnwise: bool = False,
    scale: float = 1.0,
    name: str | None = None,
    findings: Sequence[Finding] = (),
) -> bool:
    """The codes and scales in `got` are, bit for bit, those that its spec gives for x.

    `scale` is the multiplier in force under delayed scaling. Elements that one of `findings`
    explains are excused, and that finding is recorded. Returns whether the comparison passed
    and had substance.
    """
    name = name or ("columnwise" if columnwise else "rowwise")
    want = oracle.quantize(x, got.spec, columnwise=columnwise, scale=scale)
    with check.comparison():
        wrong = _wrong_elements(check, name, got, want)
        check.measure(name, int(np.count_nonzero(wrong)), 0)
        if wrong.any():
            matrix = as_matrix(x, columnwise)
            if columnwise and rotates(got.spec):
                matrix = oracle.hadamard(matrix)
            unexplained = _unexplained(check, matrix, want, wrong, findings)
            check.locate(name, unexplained)
            if unexplained.any():
                raise Mismatch(_describe(name, matrix, got, want, unexplained))
        magnitudes = want.elements() & (2 ** (want.spec.format.bits - 1) - 1)
        if np.count_nonzero(magnitudes[~wrong]) >= SUBSTANTIAL:
            check.covers.add("values")
            return True
    return False


def _unexplained(
    check: Check, matrix: Array, want: QuantizedArray, wrong: Array, findings: Sequence[Finding]
) -> Array:
    """The wrong elements that no finding's mask covers. Each finding that shows is recorded."""
    unexplained = wrong.copy()
    for finding in findings:
        if finding.trigger:
            excused = MASKS[finding.trigger](matrix.astype(np.float32), want)
            if (wrong & excused).any():
                check.findings.add(finding.id)
                unexplained &= np.logical_not(excused)
    return unexplained


def _wrong_elements(check: Check, name: str, got: QuantizedArray, want: QuantizedArray) -> Array:
    """The elements whose code or scale differs. A code under a NaN scale means nothing."""
    check.output(f"{name} codes", got.codes, want.codes)
    if got.shape != want.shape:
        raise Mismatch(f"{name} result has shape {got.shape}, expected {want.shape}")
    wrong = differing(got.elements(), want.elements(), want.spec.format)
    if wrong.any():
        wrong &= ~np.isnan(want.block_factors())
    for scale in want.spec.scales:
        given, right = got.scales[scale.name], want.scales[scale.name]
        check.output(f"{name} {scale.name}", given, right)
        wrong_scales = differing(given, right, scale.format)
        if wrong_scales.any():
            if wrong.size == 0:  # an empty tensor has no element to blame
                check.same_bits(f"{name} {scale.name}", given, right)
            wrong |= spread(wrong_scales, scale.tile, want.shape)
    return wrong


def _describe(
    name: str, matrix: Array, got: QuantizedArray, want: QuantizedArray, wrong: Array
) -> str:
    at = first(wrong)
    fmt = want.spec.format
    lines = [
        f"{name}: {wrong.sum()} of {wrong.size} elements have a wrong code or scale. "
        f"First at {list(at)}:",
        f"  input {show(matrix[at])}",
        f"  code: expected {show(want.elements()[at], fmt)}, got {show(got.elements()[at], fmt)}",
    ]
    for scale in want.spec.scales:
        block = tuple(i // size if size else 0 for i, size in zip(at, scale.tile, strict=True))
        right, given = (show(q.scales[scale.name][block], scale.format) for q in (want, got))
        lines.append(f"  {scale.name} of block {list(block)}: expected {right}, got {given}")
    return "\n".join(lines)


def shrink(backend: "BackendUnderTest", failing: QuantizerInput) -> QuantizerInput:
    """Halve the input for as long as the backend still fails on one of the halves."""

    def fails(part: Array) -> bool:
        try:
            check_quantizer(Check(), backend, part, failing.spec, failing.columnwise)
        except Mismatch:
            return True
        except Exception:  # a backend may refuse a smaller shape in any way it likes
            return False
        return False

    x = failing.x
    while (smaller := next(filter(fails, _halves(x)), None)) is not None:
        x = smaller
    return replace(failing, x=x)


def _halves(x: Array) -> Iterator[Array]:
    """The two halves along each axis. They are cut at a power of two, so blocks stay whole."""
    for axis, size in enumerate(x.shape):
        if size > 1:
            cut = 2 ** ((size - 1).bit_length() - 1)
            yield from map(np.ascontiguousarray, np.split(x, [cut], axis=axis))
