"""GEMMs are exact where every order of summation is, and within a derived bound elsewhere."""

import accumulator
import numpy as np
import pytest
from operands import exactly_summable

from bitproof import oracle
from bitproof.judge.arrays import DTYPES
from bitproof.oracle import bounds

SIZES = {
    "aligned": (160, 144, 384),
    "few_rows": (3, 128, 64),
    "ragged": (131, 17, 150),
    "deep": (1, 5, 4256),  # where a kernel splits the sum, and takes its path for vectors
}
each_gemm = pytest.mark.parametrize("gemm", ["fprop", "dgrad", "wgrad"])


def specs_of(recipe, gemm):
    x, w, dy = recipe.specs
    return {"fprop": (x, w), "dgrad": (dy, w), "wgrad": (dy, x)}[gemm]


def test_accumulator(check, backend, recipe):
    bits = accumulator.measured_bits(backend, recipe)
    check.notes["accumulator_bits"] = str(bits)
    lost = bounds.FLOAT32_BITS - bits
    allowed = bounds.FLOAT32_BITS - backend.least_bits(recipe)
    check.at_most("bits short of float32", lost, allowed, f"The accumulator keeps {bits} bits.")


@each_gemm
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.usefixtures("poisoned_memory")
def test_gemm_exact(check, backend, recipe, gemm, sizes, rng):
    bits = accumulator.bits_for_bounds(backend, recipe)
    left, right = exactly_summable(rng, specs_of(recipe, gemm), SIZES[sizes], bits)
    for dtype in ("fp32", "bf16"):
        want = (left.exact() @ right.exact().T).astype(np.float32).astype(DTYPES[dtype])
        got = backend.gemm(left, right, DTYPES[dtype])
        zero = np.zeros((), want.dtype)  # the sign of a zero sum depends on the order
        check.same_bits(f"{dtype} product", got + zero, want + zero)
    check.covers.add("gemm")


@each_gemm
@pytest.mark.parametrize(
    ("dtype", "magnitudes"),
    [("fp32", (3, 0.02)), ("bf16", (3, 0.02)), ("fp32", (2.0**-30, 2.0**20))],
    ids=["fp32", "bf16", "far_apart"],
)
def test_gemm_bounded(check, backend, recipe, gemm, dtype, magnitudes, relative_error, rng):
    m, n, k = SIZES["aligned"]
    left, right = (
        oracle.quantize((rng.standard_t(3, (rows, k)) * size).astype(np.float32), spec)
        for rows, size, spec in zip((m, n), magnitudes, specs_of(recipe, gemm), strict=True)
    )
    want = bounds.product(left, right, relative_error(k)).rounded(DTYPES[dtype])
    check.within("product", backend.gemm(left, right, DTYPES[dtype]), want)
    check.covers.add("gemm")


@pytest.mark.only(lambda recipe: recipe.input.format.nan_code is not None)
def test_gemm_nan(check, backend, recipe, relative_error, rng):
    """A NaN code spoils its own row or column of the product, and no other."""
    left, right = (
        oracle.quantize(rng.standard_normal((32, 256)).astype(np.float32), spec)
        for spec in specs_of(recipe, "fprop")
    )
    for q in (left, right):
        q.codes[rng.integers(32), rng.integers(256)] = q.spec.format.nan_code
    want = bounds.product(left, right, relative_error(256)).rounded(np.float32)
    check.within("product", backend.gemm(left, right, DTYPES["fp32"]), want)
