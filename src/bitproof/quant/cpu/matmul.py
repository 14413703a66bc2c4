"""Emulated GEMMs, straight from the codes.

A product of two codes is exact, and every sum runs in the order of K. So, unlike with a BLAS, the
bits of a result do not depend on the CPU, the number of threads or the other rows.

A GEMM has three steps: `panels` decodes each operand into the order in which it will be read,
`multiply` forms the sums, and `finish` applies the last scales and the bias.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitproof.formats import Format
from bitproof.quant.cpu import LANES, jit
from bitproof.quant.cpu.codes import decoded, load_codes, of_tile
from bitproof.quant.cpu.jit import Kernel
from bitproof.quant.cpu.lanes import (
    F32,
    F64,
    I32,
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

# The inner loop keeps a tile of the product in registers: _ROWS rows by up to _PANEL columns.
_ROWS = 8
_PANEL = 32
_DEPTH = 256  # elements of K per pass, so that _ROWS rows of the left operand stay in the L1 cache
_BLOCK = 256  # the most rows and columns of the product that a thread takes at a time
_UNROLL = 4  # elements of K in one iteration of the unrolled inner loop
_UNROLL_ABOVE = (
    2**25
)  # multiplies; below this, compiling the unrolled loop costs more than it saves
# Between these E8M0 codes, a product of two scaled elements is exact in float32, and a sum finite.
_MX_LEAST, _MX_MOST = 127 - 50, 127 + 32


def panels(
    codes: Tensor, depth: int, fmt: Format, factors: Tensor | None, tile: Tile, *, left: bool
) -> Tensor:
    """Decode an operand, multiply it by any `factors`, and pack it into panels of _PANEL rows.

    The result is [panels, K * _PANEL], and the operand's last row is repeated to fill the last
    panel. A panel of the right operand is column-major: all its rows at k = 0, then at k = 1, and
    so on. A panel of the left operand is made of groups of _ROWS rows, each of them column-major.
    """
    count = -(-codes.shape[0] // _PANEL)
    padded = depth + -depth % LANES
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
            square = [decoded(load_codes(codes, row, k, fmt.codes_per_byte), fmt) for row in rows]
            if factors:
                square = [
                    v * of_tile(factors, tile, r, k) for v, r in zip(square, rows, strict=True)
                ]
            lines = transposed(square)
            step = min(height, LANES)
            for first in range(0, LANES, step):
                strip = _strip(replace(out, ragged=False), panel * _PANEL + half + first, height)
                for i, line in enumerate(lines):
                    strip[0, (k + i) * height] = line.pick(range(first, first + step))


def _strip(panels: Matrix, row: Value, height: int) -> Matrix:
    """A view of the panels in which element k of row `row + i` is at [0, k * height + i]."""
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
    """The product of two results of `panels`, with its sides padded to multiples of _PANEL.

    Each block of `width` elements along K is summed on its own, and then added to the total.
    `scales` are [M, blocks] and [N, blocks]. The first to apply multiplies the sum of a block, and
    the other is fused into its addition to the total.
    """
    total = empty(a.shape[0] * _PANEL, b.shape[0] * _PANEL, torch.float32)
    left = right = None
    if scales:
        left, right = (
            torch.nn.functional.pad(s.t(), (0, -len(s) % _PANEL)).contiguous() for s in scales
        )
    # A small product is cut into smaller blocks, so that every thread gets several.
    block = _BLOCK if total.numel() >= 4 * torch.get_num_threads() * _BLOCK**2 else _BLOCK // 2
    down, across = (-(-size // block) for size in total.shape)
    # Without AVX-512 the registers hold the sums of only 8 columns.
    lanes = _PANEL if "+avx512f" in jit.target()[1] else 8
    width = width or _DEPTH
    unrolled = total.numel() * depth >= _UNROLL_ABOVE and depth % _UNROLL == width % _UNROLL == 0
    steps = _UNROLL if unrolled else 1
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
    """Compute one block of the product. `across` is the number of blocks in a row of them."""
    top = item // across * block
    left = (item - item // across * across) * block
    stride = width * max(_DEPTH // width, 1)  # about _DEPTH, in whole blocks of K
    zero = constant(0.0, F32, lanes)
    for start in loop(0, depth, stride):
        for row in loop(top, minimum(top + block, rows), _ROWS):
            for column in loop(left, minimum(left + block, total.columns), lanes):
                a_rows, b_rows = _strip(a, row, _ROWS), _strip(b, column, _PANEL)
                sums = [Variable(zero) for _ in range(_ROWS)]
                with when(start > 0):
                    for i, so_far in enumerate(sums):
                        so_far.value = total.load(row + i, column, lanes)
                for first in loop(start, minimum(start + stride, depth), width):
                    parts = [Variable(zero) for _ in range(_ROWS)]
                    for k in loop(first, minimum(first + width, depth), steps):
                        here = a_rows.at(0, k * _ROWS), b_rows.at(0, k * _PANEL)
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
    sums: list[Variable], a_rows: Matrix, b_rows: Matrix, lanes: int, steps: int
) -> None:
    for k in range(steps):
        line = b_rows.load(0, k * _PANEL, lanes)
        if k * _ROWS % LANES == 0:
            a_rows.prefetch(0, k * _ROWS)
        for at in range(0, lanes, LANES):
            b_rows.prefetch(0, k * _PANEL + at)
        for i, part in enumerate(sums):
            part.value = fma(line, a_rows[0, k * _ROWS + i], part.value, exact_product=True)


def finish(
    total: Tensor,
    shape: tuple[int, int],
    factors: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Drop the padding, apply a float64 factor for each row and each column, and add the bias."""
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


def mxfp8_fits_float32(codes: Tensor, scales: Tensor) -> bool:
    """Whether this MXFP8 operand can be multiplied in float32 with no overflow or underflow.

    Each block must have a scale from _MX_LEAST to _MX_MOST, or be all zeros under a finite scale.
    """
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
