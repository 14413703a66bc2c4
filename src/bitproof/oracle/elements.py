"""Single elements: rounding to a format, and back."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bitproof.formats import E2M1, E4M3, E5M2, E8M0, Format

Array = NDArray[Any]

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32_MAX = np.finfo(np.float32).max
_DTYPES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    E2M1: ml_dtypes.float4_e2m1fn,
    E8M0: ml_dtypes.float8_e8m0fnu,
}


@np.errstate(all="ignore")
def cast(x: Array, fmt: Format) -> Array:
    """Codes of the nearest values, ties to even.

    Overflow and infinity saturate, and a zero keeps its sign. In a format that has no NaN, such as
    E2M1, a NaN becomes the largest positive value.
    """
    clamped = np.clip(x.astype(np.float32, copy=False), -fmt.max, fmt.max)
    if fmt.nan_code is None:
        clamped = np.fmin(clamped, fmt.max)
    return clamped.astype(_DTYPES[fmt]).view(np.uint8)


@cache
def _values(fmt: Format) -> Array:
    return np.arange(2**fmt.bits, dtype=np.uint8).view(_DTYPES[fmt]).astype(np.float32)


def decode(codes: Array, fmt: Format) -> Array:
    """The float32 value of each code."""
    return _values(fmt).take(codes)


def neighbours(x: Array, fmt: Format) -> tuple[Array, Array]:
    """The two codes that stochastic rounding chooses between: toward zero, and away from it."""
    size = np.fmin(np.abs(x.astype(np.float32)), fmt.max)
    nearest = cast(size, fmt)
    value = decode(nearest, fmt)
    sign = np.signbit(x).astype(np.uint8) << np.uint8(fmt.bits - 1)
    return (nearest - (value > size)) | sign, (nearest + (value < size)) | sign


def pack(codes: Array, fmt: Format) -> Array:
    """Put `fmt.codes_per_byte` neighbours of a row into each byte, the first in the low bits."""
    per_byte = fmt.codes_per_byte
    if per_byte == 1:
        return codes
    packed = codes[:, ::per_byte].copy()
    for slot in range(1, per_byte):
        part = codes[:, slot::per_byte]
        packed[:, : part.shape[1]] |= part << np.uint8(slot * fmt.bits)
    return packed


def unpack(packed: Array, fmt: Format, columns: int) -> Array:
    """The inverse of `pack`, for rows of `columns` codes."""
    per_byte = fmt.codes_per_byte
    if per_byte == 1:
        return packed
    codes = np.repeat(packed, per_byte, axis=1)
    for slot in range(1, per_byte):
        codes[:, slot::per_byte] >>= np.uint8(slot * fmt.bits)
    return codes[:, :columns] & np.uint8(2**fmt.bits - 1)
