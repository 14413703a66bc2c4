"""Element formats, as plain data."""

from dataclasses import dataclass

from bitproof.errors import unknown


@dataclass(frozen=True, repr=False)
class Format:
    """A small floating-point format. A code is the bit pattern of one value.

    An element format has a sign bit, then the exponent, then the mantissa, and it has subnormals.
    Any code above that of `max` is infinity if its mantissa is zero, and NaN otherwise.
    """

    name: str
    bits: int
    mantissa_bits: int
    emin: int  # exponent of the smallest normal value
    emax: int  # exponent of the largest finite value
    max: float  # the largest finite value
    nan_code: int | None  # None if the format has no NaN

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def codes_per_byte(self) -> int:
        """This many neighbours in a row share a byte, with the first in the low bits."""
        return 8 // self.bits

    def packed_bytes(self, columns: int) -> int:
        """The bytes that one packed row of this many codes takes."""
        return (columns + self.codes_per_byte - 1) // self.codes_per_byte


E4M3 = Format("e4m3", bits=8, mantissa_bits=3, emin=-6, emax=8, max=448.0, nan_code=0x7F)
E5M2 = Format("e5m2", bits=8, mantissa_bits=2, emin=-14, emax=15, max=57344.0, nan_code=0x7F)
E2M1 = Format("e2m1", bits=4, mantissa_bits=1, emin=0, emax=2, max=6.0, nan_code=None)
# Only scales use this format. Its values are unsigned powers of two, and it has no zero.
E8M0 = Format("e8m0", bits=8, mantissa_bits=0, emin=-127, emax=127, max=2.0**127, nan_code=0xFF)

ELEMENT_FORMATS = {fmt.name: fmt for fmt in (E4M3, E5M2, E2M1)}


def element_format(fmt: Format | str) -> Format:
    """The element format of this name. A `Format` is checked in the same way."""
    name = fmt.name if isinstance(fmt, Format) else fmt
    if name not in ELEMENT_FORMATS:
        raise unknown("element format", name, ELEMENT_FORMATS)
    return ELEMENT_FORMATS[name]
