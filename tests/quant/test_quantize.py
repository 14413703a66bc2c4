"""The runtime's quantizers and GEMMs equal the oracle's, on any bits and any shape."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import bitproof
from bitproof import oracle
from bitproof.formats import E2M1, E4M3, E5M2
from bitproof.judge.arrays import DTYPES, to_numpy, to_torch
from bitproof.judge.backend import from_backend
from bitproof.judge.check import Check
from bitproof.judge.quantizer import check_quantized
from bitproof.oracle.gemm import fma
from bitproof.quant import gemm, matmul
from bitproof.recipes import (
    RECIPES,
    DelayedScaling,
    FloatScaling,
    MXScaling,
    NVFP4Scaling,
    Recipe,
    spec_from_key,
)

fp8 = st.sampled_from([E4M3, E5M2])
conventions = st.sampled_from(["te", "torchao"])
specs = st.one_of(
    st.builds(
        FloatScaling,
        format=fp8,
        tile=st.sampled_from([(None, None), (1, None), (None, 1), (1, 128), (128, 128), (3, 5)]),
        pow2=st.booleans(),
        epsilon=st.sampled_from([0.0, 1e-12, 0.3]),
        max_scale=st.sampled_from(["float32", "input"]),
        convention=conventions,
    ),
    st.builds(DelayedScaling, format=fp8),
    st.builds(
        MXScaling,
        format=st.sampled_from([E4M3, E5M2, E2M1]),
        rule=st.sampled_from(["rceil", "floor", "ceil", "even"]),
        on_inf=st.sampled_from(["nan", "saturate"]),
    ),
    st.builds(
        NVFP4Scaling,
        tile=st.sampled_from([(1, 16), (16, 16)]),
        hadamard=st.booleans(),
        convention=conventions,
    ),
)
tensors = st.builds(
    lambda x, dtype: x.astype(dtype),
    arrays(np.float32, array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=37)),
    st.sampled_from(list(DTYPES.values())),
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=1000)
@given(tensors, specs, st.booleans())
@example(np.full((1, 128), 2.0**-10, np.float16), RECIPES["block"].input, False)  # s is 2^18
def test_runtime_equals_oracle(x, spec, columnwise):
    q = bitproof.quantize(to_torch(np.asarray(x)), spec, columnwise=columnwise)
    want = oracle.quantize(np.asarray(x), spec, columnwise=columnwise)
    check_quantized(Check(), np.asarray(x), from_backend(q, spec), columnwise=columnwise)
    assert q.dequantize().shape == (want.shape if columnwise else x.shape)
    Check().same_bits("values", to_numpy(q.dequantize()).reshape(want.shape), want.dequantize())


@given(specs)
def test_a_spec_survives_its_key(spec):
    assert spec_from_key(spec.key) == spec


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_the_compiler_is_told_the_true_shapes(name, columnwise):
    arguments = (torch.randn(19, 133), RECIPES[name].weight.key, columnwise, None)
    torch.library.opcheck(torch.ops.bitproof.quantize, arguments, test_utils="test_faketensor")


def test_codes_are_packed_bytes():
    q = bitproof.quantize(torch.tensor([[[6.0, -0.5, 1.0]]]), "nvfp4")
    assert q.codes.dtype == torch.uint8
    assert q.codes.tolist() == [[[0x97, 0x02]]]
    assert q.dequantize().tolist() == [[[6.0, -0.5, 1.0]]]


def test_stochastic_rounding_follows_torch_seed():
    x = torch.randn(64, 64)
    spec = RECIPES["nvfp4"].grad_output
    codes = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        codes.append(bitproof.quantize(x, spec).codes)
    assert torch.equal(codes[0], codes[1])
    assert not torch.equal(codes[0], codes[2])


def test_nvfp4_gemm_adds_its_blocks_in_order():
    x, w = (torch.randn(40, 200) * torch.randn(40, 200).exp() for _ in range(2))
    got = gemm(bitproof.quantize(x, "nvfp4"), bitproof.quantize(w, "nvfp4"))
    want = oracle.gemm(oracle.quantize(x.numpy(), "nvfp4"), oracle.quantize(w.numpy(), "nvfp4"))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("name", ["current", "rowwise", "mxfp8"])
def test_extreme_scales_that_cancel_give_an_ordinary_product(name):
    x, w = torch.full((1, 32), 2.0**125), torch.full((1, 32), 2.0**-30)
    assert gemm(*(bitproof.quantize(v, name) for v in (x, w))).item() == pytest.approx(2.0**100)


def test_fma_rounds_once():
    a, b, c = np.float32([1 + 2.0**-12]), np.float32([1 + 2.0**-12]), np.float32([2.0**-80])
    assert Fraction(float(a[0])) ** 2 == 1 + Fraction(1, 2**11) + Fraction(1, 2**24)  # a tie
    want = 1 + 2.0**-11 + 2.0**-23  # c breaks the tie, though a float64 sum would lose it
    assert fma(a, b, c).item() == matmul.fma(*map(torch.from_numpy, (a, b, c))).item() == want


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bitproof.quantize(torch.ones(2), "mxpf8"), "Did you mean 'mxfp8'"),
        (lambda: bitproof.quantize(torch.ones(2).double(), "block"), "torch.float64"),
        (lambda: bitproof.quantize([1.0], "block"), "not list"),
        (lambda: bitproof.quantize(torch.ones(2), "block", scale=2), "only delayed"),
        (lambda: bitproof.cast(torch.ones(2), "e8m0"), "unknown element format"),
        (lambda: MXScaling(rule="round"), "unknown rule 'round'"),
        (lambda: FloatScaling(format=E2M1), "needs E4M3 or E5M2"),
        (lambda: DelayedScaling(format=E2M1), "needs E4M3 or E5M2"),
        (lambda: FloatScaling(tile=(0, 128)), "tile must be"),
        (lambda: FloatScaling(pow2="no"), "must be a bool"),
        (lambda: NVFP4Scaling(tile=(1, 32)), "1x16 or 16x16"),
        (lambda: DelayedScaling(history_len=0), "history_len"),
        (lambda: Recipe("mixed", MXScaling(), FloatScaling(), MXScaling()), "one kind of spec"),
        (lambda: replace(RECIPES["nvfp4"], input=NVFP4Scaling()), "Hadamard"),
        (lambda: gemm(*(bitproof.quantize(torch.ones(2, k), "block") for k in (3, 4))), "multiply"),
        (
            lambda: gemm(*(bitproof.quantize(torch.ones(2), r) for r in ("block", "mxfp8"))),
            "line up",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
