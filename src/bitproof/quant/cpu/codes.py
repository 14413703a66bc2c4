"""Between float32 and codes, a vector at a time. `quant.elements` is the plain counterpart."""

import struct

from bitproof.formats import E2M1, E4M3, E5M2, Format
from bitproof.quant.cpu.lanes import F32, I32, I64, LANES, Value, constant, maximum, minimum, where
from bitproof.quant.cpu.matrix import INFINITY, MAGNITUDE, Matrix
from bitproof.recipes import RANDOM_BITS, Tile

_LARGEST_CODE = {E4M3: 0x7E, E5M2: 0x7B, E2M1: 0x7}


def magnitude(x: Value, skip_nan: bool) -> Value:
    """As bits, which order magnitudes, and put NaN above them all."""
    size = x.view(I32) & MAGNITUDE
    return where(size > INFINITY, 0, size) if skip_nan else size


def rounded(x: Value, fmt: Format, noise: Value | None) -> Value:
    bits, (largest,) = x.view(I32), struct.unpack("i", struct.pack("f", fmt.max))
    size, least = minimum(bits & MAGNITUDE, largest), fmt.emin + 127
    # Within one binade, and among the subnormals, codes count equal steps up from a base.
    binade, shift = maximum(size & INFINITY, least << 23), 23 - fmt.mantissa_bits
    base = (binade >> shift) - (least << fmt.mantissa_bits)
    if noise is None:
        # The last bit of `large` is worth one step, and its low bits hold the base. So one float
        # addition rounds, and leaves the code in those bits.
        large = base + (shift << 23) + binade
        codes = (size.view(F32) + large.view(F32)).view(I32) & 0x7F
    else:
        per_step = constant((254 + fmt.mantissa_bits) << 23, I32) - binade
        fraction = noise.to(I32).to(F32) * 2.0**-RANDOM_BITS
        codes = base + (size.view(F32) * per_step.view(F32) + fraction).to(I32)
    codes |= bits >> (32 - fmt.bits) & 1 << (fmt.bits - 1)
    return where((bits & MAGNITUDE) > INFINITY, fmt.nan_code or 0x7, codes)


def decoded(codes: Value, fmt: Format) -> Value:
    size = codes & (2 ** (fmt.bits - 1) - 1)
    fields = size << (23 - fmt.mantissa_bits)
    subnormal = (size.to(F32) * 2.0 ** (fmt.emin - fmt.mantissa_bits)).view(I32)
    bits = where(size < 2**fmt.mantissa_bits, subnormal, fields + ((fmt.emin + 126) << 23))
    bits = where(size > _LARGEST_CODE[fmt], fields | INFINITY, bits)
    return (bits | (codes >> (fmt.bits - 1)) << 31).view(F32)


def store_codes(out: Matrix, row: Value, column: Value, codes: Value, bits: int) -> None:
    if bits == 4:
        pairs = codes.view(I64)
        codes, column = pairs | pairs >> 28, column // 2
    out[row, column] = codes


def load_codes(packed: Matrix, row: Value, column: Value, bits: int) -> Value:
    if bits == 8:
        return packed.load(row, column).to(I32)
    pairs = packed.load(row, column // 2, LANES // 2).to(I32)
    return (pairs & 0xF).pick([i // 2 + i % 2 * pairs.lanes for i in range(LANES)], pairs >> 4)


def of_tile(per_tile: Matrix, tile: Tile, row: Value, column: Value) -> Value:
    return per_tile[row // tile[0] if tile[0] else 0, column // tile[1] if tile[1] else 0]
