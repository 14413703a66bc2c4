"""GEMMs are exact where every order of summation is, and elsewhere err as sound kernels do."""

import accumulator
import numpy as np
import pytest
from operands import draw, exactly_summable, repeated

from bitproof import oracle
from bitproof.judge.arrays import DTYPES
from bitproof.judge.gemm import AS_BF16, check_gemm, skip_if_blind
from bitproof.oracle import BF16
from bitproof.oracle.bounds import FLOAT32_BITS
from bitproof.oracle.matching import matching_schedule
from bitproof.oracle.modes import LONGEST_INTERVAL
from bitproof.oracle.operand import Operand

SIZES = {
    "aligned": (160, 144, 384),
    "few_rows": (3, 128, 64),
    "ragged": (131, 17, 150),
    "deep": (1, 5, 4256),  # where a kernel splits the sum, and takes its path for vectors
}
each_gemm = pytest.mark.parametrize("gemm", ["fprop", "dgrad", "wgrad"])


def quantized(rng, specs, sizes, family="normal"):
    m, n, k = sizes
    return [
        oracle.quantize(draw(rng, (rows, k), family), spec)
        for rows, spec in zip((m, n), specs, strict=True)
    ]


def test_accumulator(check, backend, kernel):
    bits = accumulator.measured_bits(kernel)
    check.notes["fast_accumulator_bits" if kernel.fast else "accumulator_bits"] = str(bits)
    allowed = FLOAT32_BITS - backend.least_bits(kernel.recipe)
    why = f"The accumulator keeps {bits} bits."
    check.at_most("bits short of float32", FLOAT32_BITS - bits, allowed, why)
    if bits == FLOAT32_BITS:
        return
    interval = accumulator.measured_interval(kernel)
    how = f"every {interval} terms" if interval < accumulator.LONG else "never"
    check.notes["promoted"] = how
    if kernel.mode.accumulation == "promoted":
        why = (
            f"The kernel should promote its {bits}-bit sums to float32, and does so {how}. "
            "If that is meant, the backend must declare fast accumulation."
        )
        check.at_most("terms between promotions", interval, LONGEST_INTERVAL, why)


@pytest.mark.only(lambda kernel: kernel.mode.accumulation != "emulated")
def test_schedule(check, backend, kernel, rng):
    """Names the schedule that gives these very bits. That none does is reported, and no failure."""
    left, right = quantized(rng, kernel.specs("fprop"), (128, 128, 1024), "heavy")
    sides = [Operand.of(q).take(slice(32)) for q in (left, right)]
    for name in kernel.dtypes:  # some kernels give no more than bf16's bits
        got = kernel(left, right, DTYPES[name])[:32, :32]
        if found := matching_schedule(*sides, got, kernel.mode.gpu):
            break
    check.notes["schedule"] = (
        f"{name} bits match {found[0]}" if found else "no modelled schedule gives these bits"
    )
    skip_if_blind([kernel.judge(check, left, right, BF16)])


@each_gemm
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.usefixtures("poisoned_memory")
def test_gemm_exact(check, backend, kernel, gemm, sizes, rng):
    bits = backend.least_bits(kernel.recipe)
    left, right = exactly_summable(rng, kernel.specs(gemm), SIZES[sizes], bits)
    for dtype in kernel.dtypes:
        want = (left.exact() @ right.exact().T).astype(np.float32).astype(DTYPES[dtype])
        got = kernel(left, right, DTYPES[dtype])
        zero = np.zeros((), want.dtype)  # the sign of a zero sum depends on the order
        cause = AS_BF16 if np.array_equal(got, want.astype(BF16).astype(want.dtype)) else None
        with check.explaining(lambda cause=cause: cause):
            check.same_bits(f"{dtype} product", got + zero, want + zero)
    check.covers.add("gemm")


@each_gemm
@pytest.mark.parametrize(
    ("dtype", "magnitudes"),
    [("fp32", (3, 0.02)), ("bf16", (3, 0.02)), ("fp32", (2.0**-30, 2.0**20))],
    ids=["fp32", "bf16", "far_apart"],
)
def test_gemm_bounded(check, backend, kernel, gemm, dtype, magnitudes, rng):
    m, n, k = SIZES["aligned"]
    left, right = (
        # Delayed scaling is told a scale. With its first one, tiny values would all become zero.
        oracle.quantize(draw(rng, (rows, k), "heavy") * np.float32(size), spec, scale=1 / size)
        for rows, size, spec in zip((m, n), magnitudes, kernel.specs(gemm), strict=True)
    )
    skip_if_blind([kernel.judge(check, left, right, DTYPES[dtype])])


@pytest.mark.parametrize("depth", [4096, 16384])
@pytest.mark.parametrize("family", ["normal", "heavy", "positive"])
def test_gemm_long(check, backend, kernel, family, depth, rng):
    """Sums as long as a real model's. What the hardware itself loses is reported."""
    left, right = quantized(rng, kernel.specs("fprop"), (32, 32, depth), family)
    # bf16's rounding can hide an error as small as that of a missing promotion.
    dtypes = kernel.dtypes[::-1] if family == "normal" else ("bf16",)
    judged = [kernel.judge(check, left, right, DTYPES[d], f"{d} product") for d in dtypes]
    if judged[0].own_gain < -0.01:
        loss = f"{-judged[0].own_gain:.0%} of a sum of {depth} {family} terms"
        check.notes["hardware"] = f"{kernel.mode} may lose {loss}"
    skip_if_blind(judged)


def test_gemm_model(check, backend, kernel, model_gemm, rng):
    """The whole GEMM runs, since a library picks its kernel by the shape. A sample is compared."""
    name, m, n, k, layer = model_gemm
    check.notes["layer"] = layer
    pools = quantized(rng, kernel.specs(name), (min(m, 384), min(n, 384), k))
    got = kernel(repeated(pools[0], m), repeated(pools[1], n), BF16)
    check.output("product", got, np.empty((m, n), BF16))
    rows, columns = (np.union1d(rng.permutation(size)[:128], [0, size - 1]) for size in (m, n))
    left, right = (
        Operand.of(pool).take(taken % pool.shape[0])
        for pool, taken in zip(pools, (rows, columns), strict=True)
    )
    sample = got[np.ix_(rows, columns)]
    skip_if_blind([check_gemm(check, "a sample of the product", left, right, sample, kernel.mode)])


@pytest.mark.only(lambda kernel: kernel.recipe.input.format.nan_code is not None)
def test_gemm_nan(check, backend, kernel, rng):
    """A NaN code spoils its own row or column of the product, and no other."""
    left, right = quantized(rng, kernel.specs("fprop"), (32, 32, 256))
    for q in (left, right):
        q.codes[rng.integers(32), rng.integers(256)] = q.spec.format.nan_code
    skip_if_blind([kernel.judge(check, left, right, DTYPES[kernel.dtypes[0]])])
