"""Holds a backend's quantizer to the oracle, and says where and how it differs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from bitproof import oracle
from bitproof.formats import E4M3, E8M0, Format
from bitproof.harness.check import Check, Mismatch, differing, first, show
from bitproof.harness.golden.writing import save_quantizer_case
from bitproof.harness.subject import Subject
from bitproof.harness.triggers import TRIGGERS
from bitproof.oracle import Array, Quantized
from bitproof.oracle.tensor import as_matrix, spread, stored_tile
from bitproof.recipes import Spec, rotates

SCALE_FORMATS: dict[str, Format] = {"scale_e8m0": E8M0, "scale_e4m3": E4M3}


def check_quantizer(
    check: Check, subject: Subject, x: Array, spec: Spec, columnwise: bool = False
) -> None:
    """Codes and scales, bit for bit. A failure can save the smallest input that repeats it."""
    try:
        _compare(check, subject, x, spec, columnwise)
    except Mismatch as mismatch:
        mismatch.save = partial(_save_smallest, subject, x, spec, columnwise)
        raise


@np.errstate(all="ignore")
def _compare(check: Check, subject: Subject, x: Array, spec: Spec, columnwise: bool) -> None:
    name = "columnwise" if columnwise else "rowwise"
    got = subject.quantize(x, spec, columnwise)
    want = oracle.quantize(x, spec, columnwise=columnwise)
    wrong = wrong_elements(check, name, got, want)
    check.measure(name, int(np.count_nonzero(wrong)), 0)
    if not wrong.any():
        return
    matrix = as_matrix(x, columnwise)
    if columnwise and rotates(spec):
        matrix = oracle.hadamard(matrix)
    unexplained = wrong.copy()
    for finding in subject.findings:
        if finding.trigger:
            excused = TRIGGERS[finding.trigger](matrix.astype(np.float32), want)
            if (wrong & excused).any():
                check.findings.add(finding.id)
                unexplained &= np.logical_not(excused)
    check.locate(name, unexplained)
    if unexplained.any():
        raise Mismatch(describe(name, matrix, got, want, unexplained))


def wrong_elements(check: Check, name: str, got: Quantized, want: Quantized) -> Array:
    """The elements whose code or scale differs. A code under a NaN scale means nothing."""
    check.output(f"{name} codes", got.codes, want.codes)
    if got.shape != want.shape:
        raise Mismatch(f"{name} result has shape {got.shape}, expected {want.shape}")
    wrong = differing(got.elements(), want.elements(), want.spec.format)
    if wrong.any():
        wrong &= ~np.isnan(want.block_factors())
    for key, scale in want.scales.items():
        check.output(f"{name} {key}", got.scales[key], scale)
        wrong_scales = differing(got.scales[key], scale, SCALE_FORMATS.get(key))
        if wrong_scales.any():
            if wrong.size == 0:
                check.same_bits(f"{name} {key}", got.scales[key], scale)
            wrong |= spread(wrong_scales, _tile_of(key, want.spec), want.shape)
    check.locate(name, wrong)
    return wrong


def _tile_of(scale_name: str, spec: Spec) -> tuple[int | None, int | None]:
    return stored_tile(spec) if scale_name == spec.scale_names[0] else (None, None)


def describe(name: str, matrix: Array, got: Quantized, want: Quantized, wrong: Array) -> str:
    at, fmt = first(wrong), want.spec.format
    lines = [
        f"{name}: {wrong.sum()} of {wrong.size} elements have a wrong code or scale. "
        f"First at {list(at)}:",
        f"  input {show(matrix[at])}",
        f"  code: expected {show(want.elements()[at], fmt)}, got {show(got.elements()[at], fmt)}",
    ]
    for key in want.scales:
        tile = _tile_of(key, want.spec)
        block = tuple(i // size if size else 0 for i, size in zip(at, tile, strict=True))
        right, given = (show(q.scales[key][block], SCALE_FORMATS.get(key)) for q in (want, got))
        lines.append(f"  {key} of block {list(block)}: expected {right}, got {given}")
    return "\n".join(lines)


def _save_smallest(subject: Subject, x: Array, spec: Spec, columnwise: bool, folder: Path) -> None:
    def fails(candidate: Array) -> bool:
        try:
            _compare(Check(), subject, candidate, spec, columnwise)
        except Mismatch:
            return True
        except Exception:  # a backend may refuse a smaller shape in any way it likes
            return False
        return False

    while (smaller := next(filter(fails, _halves(x)), None)) is not None:
        x = smaller
    save_quantizer_case(folder, x, spec, columnwise)


def _halves(x: Array) -> Iterator[Array]:
    """Along each axis, cut at a power of two so that blocks stay whole."""
    for axis, size in enumerate(x.shape):
        if size > 1:
            cut = 2 ** ((size - 1).bit_length() - 1)
            yield from map(np.ascontiguousarray, np.split(x, [cut], axis=axis))
