"""A GEMM applies all of each scale: the mantissa of an input's, and the scale of its output."""

from dataclasses import replace

import numpy as np
import pytest
from operands import by_hand, draw

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.judge.arrays import DTYPES
from bitproof.judge.gemm import skip_if_blind
from bitproof.recipes import FloatScaling


@pytest.mark.only(lambda kernel: kernel.recipe.input.tile in ((1, 128), (1, None)))
@pytest.mark.parametrize("gemm", ["fprop", "wgrad"])
def test_gemm_any_scale(check, backend, kernel, gemm, rng):
    """These recipes round their scales to powers of two, which hides a GEMM that relies on it."""
    specs = [backend.define(replace(spec, pow2=False)) for spec in kernel.specs(gemm)]
    for spec in specs:
        if spec.pow2:
            raise Unsupported(f"{backend.name} defines these scales as powers of two")
        if reason := backend.quantizes and backend.why_no_spec(spec):
            raise Unsupported(reason)
    left, right = (oracle.quantize(draw(rng, (160, 384), "heavy"), spec) for spec in specs)
    skip_if_blind(
        [kernel.judge(check, left, right, DTYPES[d], f"{d} product") for d in kernel.dtypes]
    )


@pytest.mark.only(lambda kernel: is_per_tensor(kernel.recipe.input) and not kernel.fast)
@pytest.mark.parametrize("gemm", ["fprop", "dgrad"])
def test_gemm_output_scale(check, backend, kernel, gemm, rng):
    """An FP8 result is the product times the output scale, rounded once. That is cuBLAS's rule.

    Every sum and product here is exact in float32, and none overflows the format.
    """
    specs = kernel.specs(gemm)
    left, right = (
        by_hand(rng.choice([-2, -1, 1, 2], (48, 64)), lambda i, j, p=power: p + 0 * i, spec)
        for spec, power in zip(specs, (1, -2), strict=True)
    )
    fmt = specs[0].format
    product = left.exact() @ right.exact().T

    def codes(factor):
        return oracle.cast(product * factor + 0.0, fmt)

    for scale in (1, 0.5, 3):
        got = backend.gemm_to_fp8(left, right, fmt, scale)
        got = np.where(got == 0x80, np.uint8(0), got)  # the sign of a zero sum depends on the order
        factors = {"was not applied": 1, "divided the product": 1 / scale}
        causes = [text for text, factor in factors.items() if np.array_equal(got, codes(factor))]
        cause = f"The output scale {causes[0]}" if causes else None
        with check.explaining(lambda cause=cause: cause):
            check.same_bits(f"codes under an output scale of {scale}", got, codes(scale), fmt)


def is_per_tensor(spec):
    return isinstance(spec, FloatScaling) and spec.tile == (None, None)
