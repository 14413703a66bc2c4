"""A saturating cast gives the right code for every input."""

import numpy as np
import pytest
from inputs import grid, midpoints, nudge

from bitproof.judge.arrays import DTYPES
from bitproof.judge.quantizer import check_cast

CHUNK = 2**17  # elements; few enough to stay in the cache


def compare(check, backend, x, fmt):
    if fmt.nan_code is None:
        x = x[~np.isnan(x)]  # the format leaves the cast of NaN undefined
    check_cast(check, x, backend.cast(x, fmt), fmt)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_cast_every_value(check, backend, fmt, dtype):
    compare(check, backend, np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype]), fmt)


def test_cast_fp32_edges(check, backend, fmt, rng):
    """Values that are one bit away from a code or a midpoint. A double rounding loses that bit."""
    beyond = fmt.max * np.array([1 + 2.0 ** -(fmt.mantissa_bits + 2), 1.25, 2, 2.0**100])
    points = np.concatenate([grid(fmt), midpoints(fmt), beyond]).astype(np.float32)
    offsets = [0, *(sign * 2**bit for bit in range(20) for sign in (1, -1))]
    near = np.concatenate([nudge(points, offset) for offset in offsets])
    anywhere = rng.integers(2**32, size=CHUNK, dtype=np.uint32).view(np.float32)
    compare(check, backend, np.concatenate([near, -near, anywhere]), fmt)


@pytest.mark.full
@pytest.mark.parametrize("nibble", range(16), ids="0x{:X}0000000".format)
def test_cast_every_fp32(check, backend, fmt, nibble):
    offsets = np.arange(CHUNK, dtype=np.uint32)
    for start in range(nibble << 28, (nibble + 1) << 28, CHUNK):
        compare(check, backend, (offsets + np.uint32(start)).view(np.float32), fmt)
