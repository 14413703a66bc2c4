"""A saturating cast gives the right code for every input."""

from functools import partial

import numpy as np
import pytest
from inputs import grid, midpoints, nudge

from bitproof import oracle
from bitproof.harness.arrays import DTYPES
from bitproof.harness.check import Mismatch, differing
from bitproof.harness.golden.writing import save_cast_case

CHUNK = 2**17  # stays in the cache


def compare(check, subject, x, fmt):
    if fmt.nan_code is None:
        x = x[~np.isnan(x)]  # the format leaves it undefined
    got, want = subject.cast(x, fmt), oracle.cast(x, fmt)
    try:
        check.same_bits("codes", got, want, fmt, source=x)
    except Mismatch as mismatch:
        if got.shape == want.shape and got.dtype == want.dtype:
            mismatch.save = partial(save_cast_case, x[differing(got, want, fmt)][:1], fmt)
        raise


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_cast_every_value(check, subject, fmt, dtype):
    compare(check, subject, np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype]), fmt)


def test_cast_fp32_edges(check, subject, fmt, rng):
    """Each single bit off every code and midpoint, which is what a double rounding loses."""
    beyond = fmt.max * np.array([1 + 2.0 ** -(fmt.mantissa_bits + 2), 1.25, 2, 2.0**100])
    points = np.concatenate([grid(fmt), midpoints(fmt), beyond]).astype(np.float32)
    offsets = [0, *(sign * 2**bit for bit in range(20) for sign in (1, -1))]
    near = np.concatenate([nudge(points, offset) for offset in offsets])
    anywhere = rng.integers(2**32, size=CHUNK, dtype=np.uint32).view(np.float32)
    compare(check, subject, np.concatenate([near, -near, anywhere]), fmt)


@pytest.mark.full
@pytest.mark.parametrize("nibble", range(16), ids="0x{:X}0000000".format)
def test_cast_every_fp32(check, subject, fmt, nibble):
    offsets = np.arange(CHUNK, dtype=np.uint32)
    for start in range(nibble << 28, (nibble + 1) << 28, CHUNK):
        compare(check, subject, (offsets + np.uint32(start)).view(np.float32), fmt)
