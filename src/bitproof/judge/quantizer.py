"""Compares casts and quantizers with the oracle, and says where and how they differ."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bitproof import oracle
from bitproof.formats import Format
from bitproof.judge.check import CastInput, Check, Mismatch, QuantizerInput, differing, first, show
from bitproof.judge.definitions import describe_definition, source_of_define
from bitproof.judge.findings import Finding
from bitproof.judge.harm import grade, symptom, wrong_by_value
from bitproof.judge.masks import MASKS, OF_FLOAT16
from bitproof.judge.results import MILD
from bitproof.oracle import Array, QuantizedArray
from bitproof.oracle.tensor import as_matrix, spread
from bitproof.recipes import Spec, rotates, without_details

if TYPE_CHECKING:
    from bitproof.judge.backend import BackendUnderTest

# With fewer nonzero codes than this, a wrong quantizer can be right by luck. One element, for
# instance, gets the largest code under any rounding. The number is a choice: one MX block.
SUBSTANTIAL = 32
_FEW = 64  # elements. A smallest input with more has as many of them as possible set to zero
# Gives the known definition that a backend's results under a spec come closest to.
Closest = Callable[[Spec], Spec]


def check_cast(check: Check, x: Array, got: Array, fmt: Format) -> None:
    """`got` holds the code of each element of x."""
    want = oracle.cast(x, fmt)

    @np.errstate(all="ignore")
    def detour() -> str | None:
        twice = oracle.cast(
            np.clip(x.astype(np.float32), -fmt.max, fmt.max).astype(np.float16), fmt
        )
        fits = got.shape == want.shape and got.dtype == want.dtype
        is_either = fits and not (differing(got, want, fmt) & differing(got, twice, fmt)).any()
        return "Each is the code of the input's float16 rounding" if is_either else None

    with check.explaining(detour):
        try:
            check.same_bits("codes", got, want, fmt, source=x, covers="casts")
        except Mismatch as mismatch:
            if got.shape == want.shape and got.dtype == want.dtype:
                mismatch.failing_input = CastInput(x[differing(got, want, fmt)][:1], fmt)
                mismatch.cause = f"the cast to {fmt}"
            raise


def check_quantizer(
    check: Check,
    backend: "BackendUnderTest",
    x: Array,
    spec: Spec,
    columnwise: bool = False,
    closest: Closest | None = None,
) -> QuantizedArray | None:
    """Have the backend quantize x, and compare the result with the oracle's."""
    got = None
    with check.comparison():
        try:
            got = backend.quantize(x, spec, columnwise)
            known = backend.findings
            if check_quantized(
                check, x, got, columnwise=columnwise, findings=known, closest=closest
            ):
                check.covers.add("quantizer")
        except Mismatch as mismatch:
            mismatch.failing_input = mismatch.failing_input or QuantizerInput(x, spec, columnwise)
            if mismatch.harm in MILD and got and _is_substantial(got):
                check.covers |= {"values", "quantizer"}  # if `--fail-on` lets it pass
            raise
    return got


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
    closest: Closest | None = None,
) -> bool:
    """The codes and scales in `got` are, bit for bit, those that its spec gives for x.

    `scale` is the multiplier in force under delayed scaling. Elements that one of `findings`
    explains are excused, and that finding is recorded. Returns whether the comparison passed
    and had substance.
    """
    name = name or ("columnwise" if columnwise else "rowwise")
    with check.comparison():
        try:
            return _compare(check, name, x, got, columnwise, scale, findings)
        except Mismatch as mismatch:
            if not (closest and mismatch.cause) or (other := closest(got.spec)) == got.spec:
                raise
            try:
                _compare(Check(), name, x, replace(got, spec=other), columnwise, scale, findings)
            except Mismatch as fault:  # the other definition would only distract from this
                fault.failing_input = QuantizerInput(x, other, columnwise)
                raise fault from None
            harm = mismatch.harm if mismatch.harm in MILD else "more-error"
            mismatch.graded(harm, describe_definition(got.spec, other))
            mismatch.define = source_of_define(got.spec, other)
            raise
    return False


def _compare(
    check: Check,
    name: str,
    x: Array,
    got: QuantizedArray,
    columnwise: bool,
    scale: float,
    findings: Sequence[Finding],
) -> bool:
    spec = got.spec
    want = oracle.quantize(x, spec, columnwise=columnwise, scale=scale)
    wrong = _wrong_elements(check, name, got, want)
    if wrong.any() or spec.edges == "values":
        matrix = as_matrix(x, columnwise)
        matrix = oracle.hadamard(matrix) if columnwise and rotates(spec) else matrix
        # Harm is measured against the recipe, since a library's own arithmetic may be poor.
        usual = want
        if spec.details:
            usual = oracle.quantize(x, without_details(spec), columnwise=columnwise, scale=scale)
    if spec.edges == "values":
        wrong = wrong_by_value(matrix, got, want, usual, wrong)
    check.measure(name, int(np.count_nonzero(wrong)), 0)
    if wrong.any():
        unexplained = _unexplained(check, matrix, want, wrong, findings)
        check.locate(name, unexplained)
        if unexplained.any():
            harm, harmed = grade(matrix, got, usual, unexplained)
            mismatch = Mismatch(_describe(name, matrix, got, want, unexplained, first(harmed)))
            mismatch.at = first(harmed)
            raise mismatch.graded(harm, symptom(matrix, got, want, mismatch.at))
    if substantial := _is_substantial(want, ~wrong):
        check.covers.add("values")
    return substantial


def _is_substantial(q: QuantizedArray, where: Array | slice = slice(None)) -> bool:
    magnitudes = q.elements() & (2 ** (q.spec.format.bits - 1) - 1)
    return bool(np.count_nonzero(magnitudes[where]) >= SUBSTANTIAL)


def _unexplained(
    check: Check, matrix: Array, want: QuantizedArray, wrong: Array, findings: Sequence[Finding]
) -> Array:
    """The wrong elements that no finding's mask covers. Each finding that shows is recorded."""
    unexplained = wrong.copy()
    for finding in findings:
        if finding.trigger:
            mask = MASKS[finding.trigger]
            excused = mask(matrix if mask in OF_FLOAT16 else matrix.astype(np.float32), want)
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
    name: str,
    matrix: Array,
    got: QuantizedArray,
    want: QuantizedArray,
    wrong: Array,
    at: tuple[int, ...],
) -> str:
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
    lines.append(f"  decoded: expected {want.exact()[at]:.9g}, got {got.exact()[at]:.9g}")
    return "\n".join(lines)


def shrink(backend: "BackendUnderTest", mismatch: Mismatch) -> Mismatch:
    """The same mismatch on as small an input as halving finds."""
    failing = mismatch.failing_input
    assert isinstance(failing, QuantizerInput)

    def on(part: Array) -> Mismatch | None:
        try:
            check_quantizer(Check(), backend, part, failing.spec, failing.columnwise)
        except Mismatch as found:
            alike = (found.harm, found.cause) == (mismatch.harm, mismatch.cause)
            return found if alike or mismatch.define else None
        except Exception:  # a backend may refuse a smaller shape in any way it likes
            return None
        return None

    x, smallest = failing.x, mismatch
    for simpler in (_halves, _half_zeroed):
        while found := next(filter(None, map(on, simpler(x))), None):
            assert found.failing_input
            x, smallest = found.failing_input.x, found
    return smallest


def _half_zeroed(x: Array) -> Iterator[Array]:
    """For a backend that takes only whole tiles."""
    filled = np.flatnonzero(x)
    if x.size > _FEW and len(filled) > 1:
        for half in np.array_split(filled, 2):
            emptier = x.copy()
            emptier.flat[half] = 0
            yield emptier


def _halves(x: Array) -> Iterator[Array]:
    """The two halves along each axis. They are cut at a power of two, so blocks stay whole."""
    for axis, size in enumerate(x.shape):
        if size > 1:
            cut = 2 ** ((size - 1).bit_length() - 1)
            yield from map(np.ascontiguousarray, np.split(x, [cut], axis=axis))
