"""MX scaling with elements of any format: the runtime, the oracle and gfloat agree."""

from typing import get_args

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats as theirs

import bitproof
from bitproof import oracle
from bitproof.formats import ELEMENT_FORMATS, Format
from bitproof.judge.arrays import to_numpy
from bitproof.judge.backend import from_backend
from bitproof.judge.check import Check
from bitproof.judge.quantizer import check_cast, check_quantized
from bitproof.oracle import bounds, elements
from bitproof.quant import gemm
from bitproof.recipes import MXRule, MXScaling

# bitproof has no 6-bit format. These two show that a format needs no code of its own.
SIX_BITS = {
    Format("e3m2", 6, mantissa_bits=2, emin=-2, emax=4, max=28.0, nan_code=None): "float6_e3m2fn",
    Format("e2m3", 6, mantissa_bits=3, emin=0, emax=2, max=7.5, nan_code=None): "float6_e2m3fn",
}
GFLOAT = {
    "e4m3": theirs.format_info_mxfp8_e4m3,
    "e5m2": theirs.format_info_mxfp8_e5m2,
    "e3m2": theirs.format_info_mxfp6_e3m2,
    "e2m3": theirs.format_info_mxfp6_e2m3,
    "e2m1": theirs.format_info_mxfp4_e2m1,
}
each_narrow_format = pytest.mark.parametrize("name", ["e3m2", "e2m3", "e2m1"])
each_rule = pytest.mark.parametrize("rule", get_args(MXRule))


@pytest.fixture(autouse=True)
def _six_bit_formats(monkeypatch):
    for fmt, dtype in SIX_BITS.items():
        monkeypatch.setitem(ELEMENT_FORMATS, fmt.name, fmt)
        monkeypatch.setitem(elements._DTYPES, fmt, getattr(ml_dtypes, dtype))


def blocks_with_any_amax(columns):
    """The amax takes every exponent, with mantissas at and beside each multiple of 1/16."""
    steps = torch.arange(256 * 16)[:, None] << 19
    amax = (steps + torch.tensor([-1, 0, 1])).flatten().clamp(min=0).int().view(torch.float32)
    return amax[:, None] * torch.linspace(-1, 0.9, columns)


@pytest.mark.parametrize("on_inf", ["nan", "saturate"])
@each_rule
@each_narrow_format
def test_runtime_equals_oracle(name, rule, on_inf):
    spec = MXScaling(format=name, rule=rule, on_inf=on_inf)
    x = blocks_with_any_amax(35)  # a row ends inside a block, and inside a byte
    for matrix, columnwise in ((x, False), (x.t().bfloat16(), True)):
        q = bitproof.quantize(matrix, spec, columnwise=columnwise)
        check_quantized(Check(), to_numpy(matrix), from_backend(q, spec), columnwise=columnwise)
        want = oracle.quantize(to_numpy(matrix), spec, columnwise=columnwise)
        Check().same_bits("values", to_numpy(q.dequantize()), want.dequantize())


@each_narrow_format
def test_a_cast_equals_the_oracle(name):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    check_cast(Check(), x.numpy(), bitproof.cast(x, name).numpy(), ELEMENT_FORMATS[name])


@pytest.mark.parametrize("right_format", [None, "e4m3"], ids=["alike", "by-mxfp8"])
@each_rule
@each_narrow_format
def test_a_gemm_with_an_extreme_block_is_within_its_bound(name, rule, right_format):
    """In one block the scales are far outside the range that a float32 GEMM can take."""
    x, w = torch.randn(9, 150), torch.randn(20, 150)
    x[:, 96:128] *= 2.0**125
    w[:, 96:128] *= 2.0**-125
    specs = MXScaling(format=name, rule=rule), MXScaling(format=right_format or name, rule=rule)
    got = gemm(bitproof.quantize(x, specs[0]), bitproof.quantize(w, specs[1]))
    operands = oracle.quantize(x.numpy(), specs[0]), oracle.quantize(w.numpy(), specs[1])
    want = bounds.product(*operands, bounds.summation_error(150, bounds.FLOAT32_BITS))
    Check().within("product", got.numpy(), want.rounded(np.float32))


@each_narrow_format
def test_a_gemm_does_not_overflow_where_only_a_scaled_element_would(name):
    x, w = (bitproof.quantize(torch.ones(1, 64), MXScaling(format=name)) for _ in range(2))
    x.scales["scale_e8m0"][0, 1] = 254
    w.scales["scale_e8m0"][0, 1] = 0
    assert gemm(x, w).item() == 32 + 32 * x.values()[0, 32].item() ** 2


@pytest.mark.parametrize("name", GFLOAT)
def test_the_oracle_equals_gfloat(name):
    """gfloat follows the OCP specification, whose rule is `floor`."""
    rng = np.random.default_rng(0)
    sizes = 2.0 ** np.linspace(-140, 124, 60)[:, None]
    x = (rng.standard_normal((60, 32)) * sizes).astype(np.float32)
    ties = np.arange(-32, 32).reshape(2, 32) / 4
    x = np.concatenate([x, ties, np.zeros((1, 32))], dtype=np.float32)
    want = [
        gfloat.quantize_block(GFLOAT[name], block, gfloat.compute_scale_amax)
        for block in x.astype(np.float64)
    ]
    got = oracle.quantize(x, MXScaling(format=name, rule="floor")).exact()
    np.testing.assert_array_equal(got, want)
