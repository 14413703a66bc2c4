"""The passes over a whole matrix. Each gives the bits of its namesake in `quant.plain`."""

import torch
from torch import Tensor

from bitproof.formats import Format
from bitproof.quant.cpu import LANES
from bitproof.quant.cpu.codes import decoded, load_codes, magnitude, of_tile, rounded, store_codes
from bitproof.quant.cpu.jit import Kernel
from bitproof.quant.cpu.lanes import (
    F32,
    F64,
    I32,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    transposed,
    where,
)
from bitproof.quant.cpu.matrix import Matrix, Scalars
from bitproof.quant.cpu.memory import empty
from bitproof.quant.tiles import grid
from bitproof.recipes import HADAMARD_SIGNS, Tile

_BAND = 16  # rows; a tile that spans all rows is cut into such bands, which threads reduce apart
_SQUARE = 64  # elements on a side; transposing such squares reads and writes whole cache lines
_UNROLL_UP_TO = 128  # elements; a wider tile gets a loop, which keeps the compiled code short


def operand(x: Tensor, columnwise: bool, rotated: bool) -> Tensor:
    x = x.float() if x.dtype == torch.float16 else x
    if rotated:
        source = x
        x = empty(len(x) + -len(x) % 16, x.shape[1], torch.bfloat16)
        _hadamard(len(x) // 16, 64 * x.shape[1], source.contiguous(), x)
    return contiguous(x.t() if columnwise else x)


def contiguous(x: Tensor) -> Tensor:
    if x.is_contiguous() or not x.t().is_contiguous():
        return x.contiguous()
    out = empty(len(x), x.shape[1], x.dtype)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.itemsize]
    _transpose(-(-len(x) // _SQUARE), _SQUARE * x.shape[1], x.t().view(bits), out.view(bits))
    return out


@Kernel
def _transpose(band: Value, x: Matrix, out: Matrix) -> None:
    for top in loop(0, x.rows, _SQUARE):
        for column in loop(band * _SQUARE, minimum((band + 1) * _SQUARE, x.columns), LANES):
            for row in loop(top, minimum(top + _SQUARE, x.rows), LANES):
                square = [x.load(minimum(row + i, x.rows - 1), column) for i in range(LANES)]
                # Lines past the edge land on the last row. Going backward writes the real one last.
                for i, line in reversed(list(enumerate(transposed(square)))):
                    out[minimum(column + i, out.rows - 1), row] = line


@Kernel
def _hadamard(run: Value, x: Matrix, out: Matrix) -> None:
    """Transform 16 rows down their columns, so that each lane is a transform of its own."""
    for column in loop(0, x.columns, LANES):
        # Partial sums, keyed by their signs so far: outputs whose signs begin alike share them.
        totals: dict[tuple[int, ...], Value] = {(): constant(0.0, F32, LANES)}
        signs: list[tuple[int, ...]] = [()] * 16
        for i, sign in enumerate(HADAMARD_SIGNS):
            row = run * 16 + i
            term = where(row < x.rows, x.load(minimum(row, x.rows - 1), column), 0.0) * 0.25
            signs = [(*s, sign * (-1) ** (i & j).bit_count()) for j, s in enumerate(signs)]
            totals = {
                s: totals[s[:-1]] + term if s[-1] > 0 else totals[s[:-1]] - term
                for s in dict.fromkeys(signs)
            }
        for j, path in enumerate(signs):
            out[run * 16 + j, column] = totals[path]


def tile_amax(x: Tensor, tile: Tile, *, skip_nan: bool) -> Tensor:
    height, width = tile[0] or _BAND, tile[1]
    bits = x.new_empty(grid(x.shape, (height, width)), dtype=torch.int32)
    whole = bool(width and width <= _UNROLL_UP_TO and x.shape[1] % width == 0)
    options = {"height": height, "width": width, "unroll": whole, "skip_nan": skip_nan}
    _amax(len(bits), height * x.shape[1], x, bits, **options)
    return (bits if tile[0] or len(bits) == 1 else bits.amax(0, keepdim=True)).view(torch.float32)


@Kernel
def _amax(
    i: Value, x: Matrix, out: Scalars, *, height: int, width: int, unroll: bool, skip_nan: bool
) -> None:
    for j in loop(0, out.columns):
        top = Variable(constant(0, I32, LANES))
        left = j * (width or 0)
        right = minimum(left + width, x.columns) if width else x.columns
        for row in [i] if height == 1 else loop(i * height, minimum((i + 1) * height, x.rows)):
            unrolled = [left + at for at in range(0, width, LANES)] if unroll else None
            for column in unrolled or loop(left, right, LANES):
                x.prefetch(row, column)
                top.value = maximum(top.value, magnitude(x.load(row, column), skip_nan))
        out[i, j] = top.value.reduce(maximum)


def encode(
    x: Tensor,
    multiplier: Tensor,
    tile: Tile,
    fmt: Format,
    noise: Tensor | None = None,
    *,
    keep_zeros: bool = False,
    packed: bool = True,
) -> Tensor:
    rows, columns = x.shape
    per_byte = fmt.codes_per_byte if packed else 1
    codes = empty(rows, fmt.packed_bytes(columns) if packed else columns, torch.uint8)
    options = {"tile": tile, "fmt": fmt, "per_byte": per_byte, "keep_zeros": keep_zeros}
    _encode(rows, columns, x, multiplier.contiguous(), noise, codes, **options)
    return codes


@Kernel
def _encode(
    row: Value,
    x: Matrix,
    multiplier: Scalars,
    noise: Matrix | None,
    out: Matrix,
    *,
    tile: Tile,
    fmt: Format,
    per_byte: int,
    keep_zeros: bool,
) -> None:
    for column in loop(0, x.columns, LANES):
        x.prefetch(row, column)
        values = x.load(row, column)
        scaled = values * of_tile(multiplier, tile, row, column)
        scaled = where(values.equals(0.0), values, scaled) if keep_zeros else scaled
        codes = rounded(scaled, fmt, noise.load(row, column) if noise else None)
        store_codes(out, row, column, codes, per_byte)


def decode(
    codes: Tensor,
    columns: int,
    fmt: Format,
    factors: Tensor,
    tile: Tile,
    *,
    divide: bool = False,
    tensor_factor: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    out = empty(len(codes), columns, dtype if dtype == torch.bfloat16 else torch.float32)
    options = {"tile": tile, "fmt": fmt, "divide": divide}
    inputs = codes.contiguous(), factors.contiguous(), tensor_factor
    _decode(len(out), columns, *inputs, out, **options)
    return out.to(dtype)


@Kernel
def _decode(
    row: Value,
    codes: Matrix,
    factors: Scalars,
    tensor_factor: Scalars | None,
    out: Matrix,
    *,
    tile: Tile,
    fmt: Format,
    divide: bool,
) -> None:
    for column in loop(0, out.columns, LANES):
        values = decoded(load_codes(codes, row, column, fmt.codes_per_byte), fmt)
        factor = of_tile(factors, tile, row, column)
        values = values / factor if divide else values * factor
        if tensor_factor:
            values = (values.to(F64) * tensor_factor[0, 0]).to(F32)
        out[row, column] = values


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    out = table.new_empty(codes.shape)
    _look_up(*codes.shape, table.view(1, 256), codes.contiguous(), out)
    return out


@Kernel
def _look_up(row: Value, table: Scalars, codes: Scalars, out: Scalars) -> None:
    for column in loop(0, codes.columns):
        out[row, column] = table[0, codes[row, column].to(row.kind)]
