"""The passes of quantization as Triton kernels. Each gives the bits of its namesake in `plain`.

They read any strides, so a columnwise copy needs no transposed input. Scales are left to torch,
since Triton's division is not correctly rounded.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitproof.formats import Format
from bitproof.quant import plain
from bitproof.quant.elements import code_for_nan
from bitproof.quant.plain import contiguous, decode, look_up
from bitproof.recipes import RANDOM_BITS, Tile

__all__ = ["contiguous", "decode", "encode", "look_up", "operand", "tile_amax"]
# The rows and columns of the block that one program handles.
_DOWN, _ACROSS = tl.constexpr(32), tl.constexpr(128)
_NOISE_STEP = tl.constexpr(2.0**-RANDOM_BITS)


def operand(x: Tensor, columnwise: bool, rotated: bool) -> Tensor:
    x = x.t() if columnwise else x
    return plain.hadamard(x) if rotated else x


def tile_amax(x: Tensor, tile: Tile, *, skip_nan: bool) -> Tensor:
    """The kernel reduces short runs of each row, and torch then combines the runs of a tile."""
    run = math.gcd(tile[1] or 0, _ACROSS.value)
    runs = x.new_empty(len(x), -(-x.shape[1] // run), dtype=torch.int32)
    with torch.cuda.device(x.get_device()):
        _amax[_programs(x)](x, runs, *x.shape, *x.stride(), run, skip_nan)
    rest = tile[0], tile[1] and tile[1] // run
    amax = runs.view(torch.float32)
    return amax if rest == (1, 1) else plain.tile_amax(amax, rest, skip_nan=False)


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
    codes = x.new_empty(rows, fmt.packed_bytes(columns) if packed else columns, dtype=torch.uint8)
    tensors = x, multiplier.contiguous(), noise, codes
    geometry = rows, columns, *x.stride(), tile[0] or 0, tile[1] or 0
    format_fields = fmt.bits, fmt.mantissa_bits, fmt.emin + 127, fmt.max, code_for_nan(fmt)
    pairs = packed and fmt.codes_per_byte == 2
    with torch.cuda.device(x.get_device()):
        _encode[_programs(x)](*tensors, *geometry, *format_fields, keep_zeros, pairs)
    return codes


def _programs(x: Tensor) -> tuple[int]:
    return (-(-len(x) // _DOWN.value) * -(-x.shape[1] // _ACROSS.value),)


@triton.jit
def _block(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """This program's row indices, its first column, and its elements, with 0 outside the matrix."""
    program = tl.program_id(0).to(tl.int64)
    across = tl.cdiv(columns, _ACROSS)
    row = program // across * _DOWN + tl.arange(0, _DOWN)[:, None]
    left = program % across * _ACROSS
    column = left + tl.arange(0, _ACROSS)[None, :]
    inside = (row < rows) & (column < columns)
    return (
        row,
        left,
        tl.load(x + row * row_stride + column * column_stride, inside, 0).to(tl.float32),
    )


@triton.jit
def _amax(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    run: tl.constexpr,
    skip_nan: tl.constexpr,
) -> None:
    row, left, values = _block(x, rows, columns, row_stride, column_stride)
    size = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if skip_nan:
        size = tl.where(size > 0x7F800000, 0, size)
    top = tl.max(tl.reshape(size, (_DOWN, _ACROSS // run, run)), 2)
    index = left // run + tl.arange(0, _ACROSS // run)[None, :]
    count = tl.cdiv(columns, run)
    tl.store(out + row * count + index, top, (row < rows) & (index < count))


@triton.jit
def _encode(
    x: tl.tensor,
    multiplier: tl.tensor,
    noise: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    height: tl.constexpr,  # of a tile; 0 spans the matrix
    width: tl.constexpr,
    bits: tl.constexpr,
    mantissa_bits: tl.constexpr,
    least: tl.constexpr,  # the biased exponent of the smallest normal value
    largest: tl.constexpr,
    nan_code: tl.constexpr,
    keep_zeros: tl.constexpr,
    pairs: tl.constexpr,  # whether two codes share a byte
) -> None:
    row, left, values = _block(x, rows, columns, row_stride, column_stride)
    column = left + tl.arange(0, _ACROSS)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.zeros((_DOWN, _ACROSS), tl.int64)
    if height:
        tile += row // height
    if width:
        tile = tile * tl.cdiv(columns, width) + column // width
    scaled = values * tl.load(multiplier + tile, inside, 0)
    if keep_zeros:
        scaled = tl.where(values == 0, values, scaled)
    raw = scaled.to(tl.int32, bitcast=True)
    size = tl.minimum((raw & 0x7FFFFFFF).to(tl.float32, bitcast=True), largest)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, least)
    steps = size * ((254 + mantissa_bits - exponent) << 23).to(tl.float32, bitcast=True)
    if noise is None:  # adding 2^23 rounds to an integer, and leaves it in the low bits
        whole = (steps + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    else:
        fraction = tl.load(noise + row * columns + column, inside, 0).to(tl.float32) * _NOISE_STEP
        whole = (steps + fraction).to(tl.int32)
    codes = (((exponent - least) << mantissa_bits) + whole) | ((raw >> 31) & (1 << (bits - 1)))
    codes = tl.where((raw & 0x7FFFFFFF) > 0x7F800000, nan_code, codes)
    if pairs:
        low, high = tl.split(tl.reshape(codes, (_DOWN, _ACROSS // 2, 2)))
        byte = left // 2 + tl.arange(0, _ACROSS // 2)[None, :]
        count = tl.cdiv(columns, 2)
        both = (low | (high << 4)).to(tl.uint8)
        tl.store(out + row * count + byte, both, (row < rows) & (byte < count))
    else:
        tl.store(out + row * columns + column, codes.to(tl.uint8), inside)
