"""Converts between float32 and codes, one vector at a time, as `quant.elements` does in torch."""

import struct

from bitproof.formats import Format
from bitproof.quant.cpu import LANES
from bitproof.quant.cpu.lanes import F32, I32, I64, Value, constant, maximum, minimum, where
from bitproof.quant.cpu.matrix import INFINITY, MAGNITUDE, Matrix
from bitproof.quant.elements import code_for_nan, largest_code
from bitproof.recipes import RANDOM_BITS, Tile


def magnitude(x: Value, skip_nan: bool) -> Value:
    """The bits of |x|. As integers they sort as the magnitudes do, with NaN above them all."""
    size = x.view(I32) & MAGNITUDE
    return where(size > INFINITY, 0, size) if skip_nan else size


def rounded(x: Value, fmt: Format, noise: Value | None) -> Value:
    """The code nearest to each float32. With `noise`, a random one of its two neighbours."""
    bits = x.view(I32)
    (largest,) = struct.unpack("i", struct.pack("f", fmt.max))
    size = minimum(bits & MAGNITUDE, largest)
    least = fmt.emin + 127  # the float32 exponent field of the format's smallest normal value
    shift = 23 - fmt.mantissa_bits  # the mantissa bits that rounding drops
    # Values are evenly spaced between two powers of two (a binade), and so are the subnormals.
    # A code is therefore the binade's base, plus the magnitude counted in such steps.
    binade = maximum(size & INFINITY, least << 23)
    base = (binade >> shift) - (least << fmt.mantissa_bits)
    if noise is None:
        # `large` is a float whose last bit is worth one step, and whose low bits hold the base.
        # Adding the magnitude to it rounds to nearest even, and leaves the code in those bits.
        large = base + (shift << 23) + binade
        codes = (size.view(F32) + large.view(F32)).view(I32) & 0x7F
    else:
        per_step = constant((254 + fmt.mantissa_bits) << 23, I32) - binade
        fraction = noise.to(I32).to(F32) * 2.0**-RANDOM_BITS
        codes = base + (size.view(F32) * per_step.view(F32) + fraction).to(I32)
    codes |= bits >> (32 - fmt.bits) & 1 << (fmt.bits - 1)
    return where((bits & MAGNITUDE) > INFINITY, code_for_nan(fmt), codes)


def decoded(codes: Value, fmt: Format) -> Value:
    """The float32 value of each code."""
    size = codes & (2 ** (fmt.bits - 1) - 1)
    fields = size << (23 - fmt.mantissa_bits)
    subnormal = (size.to(F32) * 2.0 ** (fmt.emin - fmt.mantissa_bits)).view(I32)
    bits = where(size < 2**fmt.mantissa_bits, subnormal, fields + ((fmt.emin + 126) << 23))
    bits = where(size > largest_code(fmt), fields | INFINITY, bits)
    return (bits | (codes >> (fmt.bits - 1)) << 31).view(F32)


def store_codes(out: Matrix, row: Value, column: Value, codes: Value, per_byte: int) -> None:
    """Store a vector of codes, one to a byte, or as pairs of 4 bits. `column` counts codes."""
    if per_byte == 2:
        # Each 64-bit lane holds two codes, 32 bits apart. The shift moves the second to bit 4.
        pairs = codes.view(I64)
        codes = pairs | pairs >> 28
        column = column // 2
    out[row, column] = codes


def load_codes(packed: Matrix, row: Value, column: Value, per_byte: int) -> Value:
    """The inverse of `store_codes`."""
    if per_byte == 1:
        return packed.load(row, column).to(I32)
    pairs = packed.load(row, column // 2, LANES // 2).to(I32)
    return (pairs & 0xF).pick([i // 2 + i % 2 * pairs.lanes for i in range(LANES)], pairs >> 4)


def of_tile(per_tile: Matrix, tile: Tile, row: Value, column: Value) -> Value:
    """The entry of the tile in which this element lies."""
    return per_tile[row // tile[0] if tile[0] else 0, column // tile[1] if tile[1] else 0]
