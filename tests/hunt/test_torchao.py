"""Searches for inputs on which torchao differs from the oracle, beyond its known findings."""

from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, find, given, settings
from hypothesis import strategies as st
from searching import backend, blocks, matrices, search

from bitproof import oracle
from bitproof.judge.check import Check
from bitproof.judge.quantizer import check_quantizer
from bitproof.oracle import bounds
from bitproof.recipes import RECIPES, FloatScaling, MXRule, MXScaling
from bitproof.stored.golden.reference import ORACLE

pytestmark = pytest.mark.slow
TORCHAO = backend("torchao")
USUAL = {n: TORCHAO.define(RECIPES[n].input) for n in ("current", "rowwise", "mxfp8", "nvfp4")}
SPECS = [
    *USUAL.values(),
    *(replace(USUAL[n], format="e5m2", pow2=n == "current") for n in ("current", "rowwise")),
    *(
        replace(USUAL["mxfp8"], format=f, rule=r)
        for f in ("e4m3", "e5m2")
        for r in get_args(MXRule)
    ),
]
DTYPES = st.sampled_from([np.dtype(np.float32), oracle.BF16])
ANY = matrices(st.tuples(blocks(), blocks()), DTYPES)


@pytest.mark.parametrize("spec", dict.fromkeys(SPECS), ids=lambda spec: spec.key)
@search
@given(ANY, st.booleans())
def test_quantize(spec, x, columnwise):
    check_quantizer(Check(), TORCHAO, x, spec, columnwise)


@pytest.mark.parametrize("finding", ["mx-smallest-scale", "nvfp4-zero-tensor", "nvfp4-tiny-amax"])
def test_the_search_finds_what_is_known(finding):
    def shows(x):
        check = Check()
        check_quantizer(check, TORCHAO, x, USUAL["mxfp8" if "mx" in finding else "nvfp4"])
        return f"torchao-{finding}" in check.findings

    assert shows(find(ANY, shows, settings=settings(search, phases=[Phase.generate])))


@cache
def compiled(name):
    torch.compiler.reset()
    other = backend("torchao")
    other.adapter.quantize = torch.compile(other.adapter.quantize, dynamic=False)
    return other


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), oracle.BF16], ids=str)
@pytest.mark.parametrize("name", USUAL)
@search
@given(data=st.data())
def test_quantize_compiled(name, dtype, data):
    x = data.draw(matrices(st.just((32, 64)), st.just(dtype)))
    check_quantizer(Check(), compiled(name), x, USUAL[name])


@search
@given(st.sampled_from([s for s in SPECS if isinstance(s, FloatScaling | MXScaling)]), ANY)
@np.errstate(all="ignore")
def test_dequantize(spec, x):
    q = oracle.quantize(x, spec)
    Check().same_bits("values", TORCHAO.dequantize(q), q.dequantize())


@pytest.mark.parametrize("name", ["current", "rowwise", "mxfp8"])
@search
@given(data=st.data(), depth=blocks(), dtype=DTYPES)
def test_gemm(name, data, depth, dtype):
    operand = matrices(st.tuples(st.integers(1, 40), st.just(depth)), DTYPES, (-55, 55), False)
    a, b = (oracle.quantize(data.draw(operand), USUAL[name]) for _ in range(2))
    assume(np.isfinite(a.dequantize()).all() and np.isfinite(b.dequantize()).all())
    want = bounds.product(a, b, bounds.summation_error(depth, bounds.FLOAT32_BITS))
    Check().within("product", TORCHAO.gemm(a, b, dtype), want.rounded(dtype))


@search
@given(st.integers(1, 520), st.integers(1, 20))
def test_swizzle(rows, columns):
    scales = np.random.default_rng(0).integers(1, 255, (rows, columns), dtype=np.uint8)
    got, want = (whose.swizzle(scales) for whose in (TORCHAO, ORACLE))
    Check().same_bits("scales", got, want)
