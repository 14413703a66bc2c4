"""NVIDIA's tensor cores, bit for bit. docs/limits.md gives the rules and their evidence.

A unit sums a chunk of products and its accumulator in one step. It aligns them to the largest
exponent, cuts each toward zero, adds them exactly, and cuts the sum toward zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from bitproof.errors import unknown
from bitproof.oracle.elements import Array
from bitproof.oracle.operand import EMIN, Operand, check_pair

f32, f64 = np.float32, np.float64


@dataclass(frozen=True)
class Unit:
    chunk: int  # products in one step
    aligned_bits: int  # fraction bits that a term keeps below the largest exponent
    result_bits: int  # fraction bits that the sum keeps
    floor: int  # the least exponent that terms are aligned to
    # "grouped" first sums each 16 products exactly. "widened" is FP8 on the fp16 unit.
    rule: Literal["fused", "grouped", "widened"] = "fused"

    @property
    def is_narrow(self) -> bool:
        """Whether its accumulator keeps fewer bits than float32, so that kernels promote it."""
        return self.result_bits < 23


# By GPU and by input. "16-bit" is bf16 and fp16, and "fp4" is NVFP4 and MXFP4.
UNITS = {
    ("a100", "16-bit"): Unit(8, 24, 23, -132),
    ("ada", "16-bit"): Unit(8, 24, 23, -132),
    ("ada", "fp8"): Unit(16, 13, 13, -132),
    ("h100", "16-bit"): Unit(16, 25, 23, -133),
    ("h100", "fp8"): Unit(32, 13, 13, -133),
    ("h100", "fp8 as fp16"): Unit(32, 25, 23, -133, "widened"),
    ("b200", "16-bit"): Unit(16, 25, 23, -133),
    ("b200", "fp8"): Unit(32, 25, 23, -133),
    ("b200", "fp8 as fp16"): Unit(32, 25, 23, -133, "widened"),
    ("b200", "mxfp8"): Unit(32, 25, 23, -133),
    ("b200", "fp4"): Unit(64, 35, 23, -139, "grouped"),
}
GPUS = tuple(dict.fromkeys(gpu for gpu, _ in UNITS))

_GROUP = 16  # products that the FP4 unit sums exactly
_NO_EXPONENT = -4096  # of a zero; a sum of two stays in int16, and below every floor
_TILE = 2**18  # products in one pass, which then stay in the L2 cache
# With operands within 2^+-30, no product, sum or alignment factor leaves float32's normal range.
_MILD = 30
_NAN = np.uint32(0x7FFFFFFF).view(f32)


def gpu_family(capability: tuple[int, int] | None) -> str | None:
    """The one of GPUS whose tensor cores a GPU of this compute capability has, if that is known."""
    if capability == (8, 9):
        return "ada"
    families = {8: "a100", 9: "h100", 10: "b200", 11: "b200", 12: "b200"}
    return families.get(capability[0]) if capability else None


def unit_for(gpu: str, left: Operand, right: Operand) -> Unit | None:
    """The unit of this GPU that takes these operands, if it has one."""
    if gpu not in GPUS:
        raise unknown("GPU", gpu, GPUS)
    elements = {left.element, right.element}
    if left.blocks and left.blocks.kind != "fp32":
        inputs = "fp4" if elements == {"e2m1"} else "mxfp8"
    elif elements <= {"e4m3", "e5m2"}:
        inputs = "fp8"
    else:
        inputs = "16-bit" if elements in ({"bf16"}, {"fp16"}) else "none"
    return UNITS.get((gpu, inputs))


def accumulate(unit: Unit, left: Operand, right: Operand, c: Array | None = None) -> Array:
    """c + left @ right^T in one accumulator, as float32. Only E8M0 and E4M3 scales are applied."""
    (total,) = chains(unit, left, right, max(left.depth, 1), c)
    return total


def chains(
    unit: Unit, left: Operand, right: Operand, length: int, c: Array | None = None
) -> Iterator[Array]:
    """The same for each `length` terms in turn, each time from `c` or from zero."""
    check_pair(left, right)
    if left.rows > right.rows:  # the rules are symmetric, and NumPy is faster on long rows
        yield from (total.T for total in chains(unit, right, left, length, _transposed(c)))
        return
    if unit.rule == "widened":
        for start in range(0, max(left.depth, 1), length):
            stop = start + length
            yield _widened(unit, left.part(start, stop), right.part(start, stop), c)
        return
    a, b = (_Side.of(side, unit, length) for side in (left, right))
    mild = unit.rule == "fused" and c is None and a.is_mild() and b.is_mild()
    a, b = (side.astype(f32 if mild else f64) for side in (a, b))
    outputs = _TILE // unit.chunk
    columns = max(1, min(right.rows, outputs))
    rows = max(1, outputs // columns)
    together = max(1, outputs // max(1, left.rows * right.rows))
    for first in range(0, len(a.values), together):
        batch = slice(first, first + together)
        totals = np.zeros((len(a.values[batch]), left.rows, right.rows), f32)
        if c is not None:
            totals[:] = c
        for i in range(0, left.rows, rows):
            for j in range(0, right.rows, columns):
                down, across = slice(i, i + rows), slice(j, j + columns)
                tile = totals[:, down, across]
                tile[:] = _run(unit, a.tile(batch, down), b.tile(batch, across), tile)
        totals[np.isnan(totals)] = _NAN
        yield from totals


def _transposed(c: Array | None) -> Array | None:
    return None if c is None else c.T


class _Side(NamedTuple):
    """An operand as [chains, steps, chunk, rows], padded with zeros."""

    values: Array  # times the scales that the unit applies
    exponents: Array  # what each counts as in the alignment, as int16

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, operand: Operand, unit: Unit, length: int) -> "_Side":
        values = operand.values
        exponents = _exponents(values, EMIN[operand.element])
        if (blocks := operand.blocks) and blocks.kind != "fp32":
            factors = np.abs(blocks.factors.astype(f64))  # the sign of an E4M3 scale is ignored
            of_scales = operand.spread(_exponents(factors, EMIN.get(blocks.kind, -127)))
            values = values * operand.spread(factors)
            exponents = of_scales if unit.rule == "grouped" else exponents + of_scales
        exponents[values == 0] = _NO_EXPONENT
        return cls(
            _chunked(values, length, unit.chunk, 0),
            _chunked(exponents, length, unit.chunk, _NO_EXPONENT),
        )

    def is_mild(self) -> bool:
        sizes = np.abs(self.exponents)
        return not np.any((sizes > _MILD) & (sizes != -_NO_EXPONENT))

    def astype(self, dtype: type) -> "_Side":
        return _Side(self.values.astype(dtype, copy=False), self.exponents)

    def tile(self, batch: slice, rows: slice) -> "_Side":
        return _Side(self.values[batch, ..., rows], self.exponents[batch, ..., rows])


def _exponents(x: Array, emin: int) -> Array:
    """floor(log2 |x|), where a subnormal counts as the smallest normal value."""
    return np.maximum(np.frexp(x)[1] - 1, emin).astype(np.int16)


def _chunked(x: Array, length: int, chunk: int, fill: int) -> Array:
    rows, depth = x.shape
    length = min(length, max(depth, 1))
    count = max(1, -(-depth // length))
    steps = -(-length // chunk)
    padded = np.full((count, steps * chunk, rows), fill, x.dtype)
    whole = depth // length
    padded[:whole, :length] = x[:, : whole * length].T.reshape(whole, length, rows)
    padded[whole:, : depth - whole * length] = x[:, whole * length :].T
    return padded.reshape(count, steps, chunk, rows)


@np.errstate(all="ignore")
def _run(unit: Unit, a: _Side, b: _Side, c: Array) -> Array:
    """Take the accumulators `c`, of shape [chains, m, n], through every step."""
    count, steps, chunk, m = a.values.shape
    shape = count, chunk, m, b.values.shape[-1]
    if unit.rule == "grouped":
        for step in range(steps):
            c = _add(unit, *_group_sums(a, b, step), c)
        return c
    terms = np.empty(shape, a.values.dtype)
    exponents = np.empty(shape, np.int16)
    for step in range(steps):
        np.einsum("ckm,ckn->ckmn", a.values[:, step], b.values[:, step], out=terms)
        np.add(a.exponents[:, step, :, :, None], b.exponents[:, step, :, None], out=exponents)
        c = _add(unit, terms, exponents.max(axis=1), c)
    return c


def _group_sums(a: _Side, b: _Side, step: int) -> tuple[Array, Array]:
    """The exact sum of each group, and the largest exponent of a group with a nonzero product."""
    x, x_exponents, y, y_exponents = (
        array[:, step].reshape(len(array), -1, _GROUP, array.shape[-1]) for array in (*a, *b)
    )
    products = (x != 0).astype(f32).swapaxes(2, 3) @ (y != 0).astype(f32)
    exponents = x_exponents.max(axis=2)[..., None] + y_exponents.max(axis=2)[:, :, None]
    return x.swapaxes(2, 3) @ y, np.where(products > 0, exponents, _NO_EXPONENT).max(axis=1)


def _add(unit: Unit, terms: Array, largest: Array, c: Array) -> Array:
    """One step. It overwrites `terms`, which are float32 only if the operands are mild."""
    mild = terms.dtype == f32
    of_c = (c.view(np.int32) >> 23 & 0xFF) - 127
    if mild:  # only a sum of zeros is aligned to this floor, so its value changes nothing
        top = np.maximum(np.maximum(of_c, largest), -100)
        factor = ((unit.aligned_bits + 127 - top) << 23).view(f32)
    else:
        of_c = np.where(c == 0, unit.floor, np.maximum(of_c, -126))
        factor = np.ldexp(1.0, unit.aligned_bits - np.maximum(of_c, largest))
    terms *= factor[:, None]
    np.trunc(terms, out=terms)
    # The cut terms are whole numbers. Those of a narrow unit sum to less than 2^24.
    total = terms.sum(axis=1, dtype=f32 if mild and unit.is_narrow else f64)
    total += np.trunc(c * factor)
    total /= factor
    bits = total.view(f"i{total.itemsize}")
    bits &= -1 << (np.finfo(total.dtype).nmant - unit.result_bits)
    if not mild:
        grid = 2.0 ** (-126 - unit.result_bits)
        total = np.where(np.abs(total) < 2.0**-126, np.trunc(total / grid) * grid, total)
    return total.astype(f32, copy=False) + f32(0)  # a zero is +0


@np.errstate(all="ignore")
def _widened(unit: Unit, left: Operand, right: Operand, c: Array | None) -> Array:
    """Each chunk is two fp16 steps from zero. The accumulator is added last, to nearest even."""
    k = np.arange(unit.chunk)
    order = np.argsort(k & 2, kind="stable")
    sides = []
    for side in (left, right):
        padded = np.pad(side.values, ((0, 0), (0, -side.depth % unit.chunk)))
        starts = np.arange(0, padded.shape[1], unit.chunk)
        sides.append(Operand(padded[:, (starts[:, None] + order).ravel()], "fp16"))
    half = replace(unit, chunk=unit.chunk // 2, rule="fused")
    total = np.zeros((left.rows, right.rows), f32) if c is None else c.astype(f32)
    for part in chains(half, sides[0], sides[1], unit.chunk):
        total = total + part
    return np.where(np.isnan(total), _NAN, total)
