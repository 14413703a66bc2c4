"""Element rounding, against gfloat: a third implementation that shares nothing with ours."""

import gfloat
import numpy as np
import pytest
import torch
from gfloat import formats

import bitproof
from bitproof import oracle
from bitproof.formats import E2M1, E4M3, E5M2, E8M0
from bitproof.quant.elements import code_values, decode

INFO = {
    E4M3: formats.format_info_ocp_e4m3,
    E5M2: formats.format_info_ocp_e5m2,
    E2M1: formats.format_info_ocp_e2m1,
    E8M0: formats.format_info_ocp_e8m0,
}


@pytest.mark.parametrize("fmt", INFO, ids=repr)
def test_every_code_decodes(fmt):
    codes = np.arange(2**fmt.bits, dtype=np.uint8)
    want = np.array([gfloat.decode_float(INFO[fmt], int(code)).fval for code in codes])
    np.testing.assert_array_equal(oracle.decode(codes, fmt), want)
    np.testing.assert_array_equal(decode(torch.from_numpy(codes), fmt), want)
    assert fmt.max == INFO[fmt].max


@pytest.mark.parametrize("fmt", [E4M3, E5M2, E2M1], ids=repr)
def test_the_fields_of_a_format_give_its_values(fmt):
    got = np.array(code_values(fmt))
    want = np.array([gfloat.decode_float(INFO[fmt], code).fval for code in range(2**fmt.bits)])
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), [False, True])


@pytest.mark.parametrize("fmt", [E4M3, E5M2, E2M1], ids=repr)
def test_oracle_rounds_as_gfloat(fmt):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = halves[np.isfinite(halves)].astype(np.float32)
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    want = gfloat.round_ndarray(INFO[fmt], x.astype(np.float64), sat=True)
    np.testing.assert_array_equal(oracle.decode(oracle.cast(x, fmt), fmt), want)


@pytest.mark.parametrize(
    ("fmt", "codes"),
    [
        (E4M3, [0x7E, 0xFE, 0x80, 0x80]),
        (E5M2, [0x7B, 0xFB, 0x80, 0x80]),
        (E2M1, [0x7, 0xF, 0x8, 0x8]),
    ],
)
def test_infinity_saturates_and_zero_keeps_its_sign(fmt, codes):
    x = torch.tensor([torch.inf, -torch.inf, -0.0, -1e-30])
    assert bitproof.cast(x, fmt).tolist() == oracle.cast(x.numpy(), fmt).tolist() == codes


def test_nan_becomes_six_in_e2m1():
    x = torch.tensor([torch.nan, -torch.nan])
    assert bitproof.cast(x, "e2m1").tolist() == oracle.cast(x.numpy(), E2M1).tolist() == [7, 7]


def test_cast_leaves_its_input_alone():
    x = torch.tensor([-1000.0, 0.3])
    bitproof.cast(x, "e4m3")
    assert torch.equal(x, torch.tensor([-1000.0, 0.3]))
