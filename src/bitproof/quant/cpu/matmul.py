"""Emulated GEMMs, straight from the codes.

A product of two codes is exact, and every sum runs in the order of K. The bits therefore depend on
neither the CPU, the number of threads nor the other rows, as those of a BLAS would.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitproof.formats import Format
from bitproof.quant.cpu import jit
from bitproof.quant.cpu.codes import decoded, load_codes, of_tile
from bitproof.quant.cpu.jit import Kernel
from bitproof.quant.cpu.lanes import (
    F32,
    F64,
    I32,
    LANES,
    Value,
    Variable,
    constant,
    fma,
    loop,
    minimum,
    transposed,
    when,
)
from bitproof.quant.cpu.matrix import Matrix, Scalars
from bitproof.quant.cpu.memory import empty
from bitproof.recipes import Tile

_ROWS = 8  # of the sums that stay in registers
_PANEL = 32  # columns of those sums
_DEPTH = 256  # of the left operand's rows that stay in the first-level cache
_BLOCK = 256  # rows and columns of the product that are one thread's at a time, at most
_STEPS = 4  # of K in one turn of the inner loop, once there is enough work to repay compiling them
_LONG = 2**25  # products that are enough
# E8M0 codes under which a product of two scaled elements is exact, and a long sum finite.
_MX_LEAST, _MX_MOST = 127 - 50, 127 + 32


def panels(
    codes: Tensor, depth: int, fmt: Format, factors: Tensor | None, tile: Tile, *, left: bool
) -> Tensor:
    """The values, times any factors, as [panels, K * _PANEL]. The last row repeats to fill up.

    A panel of the right operand is stored k by k. One of the left is so for each _ROWS rows.
    """
    count, padded = -(-len(codes) // _PANEL), depth + -depth % LANES
    out = empty(count, padded * _PANEL, torch.float32)
    factors = None if factors is None else factors.contiguous()
    options = {"fmt": fmt, "tile": tile, "height": _ROWS if left else _PANEL}
    _interleave(count, out.shape[1], codes.contiguous(), factors, out, depth, **options)
    return out


@Kernel
def _interleave(
    panel: Value,
    codes: Matrix,
    factors: Scalars | None,
    out: Matrix,
    depth: Value,
    *,
    fmt: Format,
    tile: Tile,
    height: int,
) -> None:
    for k in loop(0, depth, LANES):
        for half in loop(0, _PANEL, LANES):
            rows = [minimum(panel * _PANEL + half + i, codes.rows - 1) for i in range(LANES)]
            square = [decoded(load_codes(codes, row, k, fmt.bits), fmt) for row in rows]
            if factors:
                square = [
                    v * of_tile(factors, tile, r, k) for v, r in zip(square, rows, strict=True)
                ]
            lines, step = transposed(square), min(height, LANES)
            for first in range(0, LANES, step):
                strip = _strip(replace(out, ragged=False), panel * _PANEL + half + first, height)
                for i, line in enumerate(lines):
                    strip[0, (k + i) * height] = line.pick(range(first, first + step))


def _strip(panels: Matrix, row: Value, height: int) -> Matrix:
    """Element k of this row is at [0, k * height], and those of the next rows follow it."""
    return panels.at(0, row // height * (panels.columns * height // _PANEL) + (row & height - 1))


def multiply(
    a: Tensor,
    b: Tensor,
    rows: int,
    depth: int,
    width: int | None,
    scales: tuple[Tensor, Tensor] | None = None,
    *,
    right_first: bool = False,
) -> Tensor:
    """Of two `panels`, padded to whole ones. Runs of `width` are summed, and then their sums.

    `scales` are [M, runs] and [N, runs]. One multiplies a run's sum, and the other is fused into
    the addition.
    """
    total = empty(len(a) * _PANEL, len(b) * _PANEL, torch.float32)
    left = right = None
    if scales:
        left, right = (
            torch.nn.functional.pad(s.t(), (0, -len(s) % _PANEL)).contiguous() for s in scales
        )
    block = _BLOCK if total.numel() >= 4 * torch.get_num_threads() * _BLOCK**2 else _BLOCK // 2
    down, across = (-(-size // block) for size in total.shape)
    lanes = _PANEL if "+avx512f" in jit.target()[1] else 8
    width = width or _DEPTH
    unrolled = total.numel() * depth >= _LONG and depth % _STEPS == width % _STEPS == 0
    steps = _STEPS if unrolled else 1
    options = {"width": width, "lanes": lanes, "steps": steps, "right_first": right_first}
    sizes = rows, depth, block, across
    _multiply(down * across, 2**10 * depth, a, b, left, right, total, *sizes, **options)
    return total


@Kernel
def _multiply(
    item: Value,
    a: Matrix,
    b: Matrix,
    a_scales: Matrix | None,
    b_scales: Matrix | None,
    total: Matrix,
    rows: Value,
    depth: Value,
    block: Value,
    across: Value,
    *,
    width: int,
    lanes: int,
    steps: int,
    right_first: bool,
) -> None:
    top, left = item // across * block, (item - item // across * across) * block
    stride, zero = width * max(_DEPTH // width, 1), constant(0.0, F32, lanes)
    for start in loop(0, depth, stride):
        for row in loop(top, minimum(top + block, rows), _ROWS):
            for column in loop(left, minimum(left + block, total.columns), lanes):
                ours, theirs = _strip(a, row, _ROWS), _strip(b, column, _PANEL)
                sums = [Variable(zero) for _ in range(_ROWS)]
                with when(start > 0):
                    for i, so_far in enumerate(sums):
                        so_far.value = total.load(row + i, column, lanes)
                for first in loop(start, minimum(start + stride, depth), width):
                    parts = [Variable(zero) for _ in range(_ROWS)]
                    for k in loop(first, minimum(first + width, depth), steps):
                        here = ours.at(0, k * _ROWS), theirs.at(0, k * _PANEL)
                        _add_products(parts, *here, lanes, steps)
                    for i, (so_far, part) in enumerate(zip(sums, parts, strict=True)):
                        if a_scales and b_scales:
                            run = first // width
                            both = a_scales[run, row + i], b_scales.load(run, column, lanes)
                            one, other = both[::-1] if right_first else both
                            so_far.value = fma(part.value * one, other, so_far.value)
                        else:
                            so_far.value += part.value
                for i, so_far in enumerate(sums):
                    total[row + i, column] = so_far.value


def _add_products(
    sums: list[Variable], ours: Matrix, theirs: Matrix, lanes: int, steps: int
) -> None:
    for k in range(steps):
        line = theirs.load(0, k * _PANEL, lanes)
        if k * _ROWS % LANES == 0:
            ours.prefetch(0, k * _ROWS)
        for at in range(0, lanes, LANES):
            theirs.prefetch(0, k * _PANEL + at)
        for i, part in enumerate(sums):
            part.value = fma(line, ours[0, k * _ROWS + i], part.value, exact_product=True)


def finish(
    total: Tensor,
    shape: tuple[int, int],
    factors: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Without the padding, times a float64 factor for each row and each column, plus the bias."""
    out = empty(*shape, dtype if dtype == torch.bfloat16 else torch.float32)
    down = across = None
    if factors:
        down, across = (
            f.double().reshape(1, -1).expand(1, n).contiguous()
            for f, n in zip(factors, shape, strict=True)
        )
    if bias is not None:
        bias = bias.to(total).expand(1, shape[1]).contiguous()
    _finish(*shape, total, down, across, bias, out)
    return out.to(dtype)


@Kernel
def _finish(
    row: Value,
    total: Matrix,
    down: Scalars | None,
    across: Matrix | None,
    bias: Matrix | None,
    out: Matrix,
) -> None:
    for column in loop(0, out.columns, LANES):
        product = total.load(row, column)
        if down and across:
            product = (product.to(F64) * (across.load(0, column) * down[0, row])).to(F32)
        out[row, column] = product + bias.load(0, column) if bias else product


def mx_fits_float32(codes: Tensor, scales: Tensor) -> bool:
    """Whether every block either has an ordinary scale, or is all zeros under a finite one."""
    extreme = codes.new_zeros(1, 1)
    _find_extreme(*scales.shape, codes.contiguous(), scales.contiguous(), extreme)
    return not extreme


@Kernel
def _find_extreme(row: Value, codes: Scalars, scales: Scalars, found: Scalars) -> None:
    for block in loop(0, scales.columns):
        scale = scales[row, block].to(I32)
        with when((scale < _MX_LEAST) | (scale > _MX_MOST)):
            for column in loop(block * 32, minimum((block + 1) * 32, codes.columns)):
                with when(((codes[row, column] & 0x7F) > 0) | scale.equals(255)):
                    found[0, 0] = constant(1)
