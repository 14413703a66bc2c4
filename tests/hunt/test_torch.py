"""Searches for inputs on which torch differs from the oracle, beyond its known findings."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from searching import blocks, dtypes, matrices, search

from bitproof import oracle
from bitproof.judge.arrays import to_numpy, to_torch, torch_dtype
from bitproof.judge.check import Check
from bitproof.oracle import bounds
from bitproof.oracle.clipping import clipped, total_norm
from bitproof.quant.elements import FP8_DTYPES
from bitproof.recipes import FloatScaling

pytestmark = pytest.mark.slow
FORMATS, FLOAT32 = st.sampled_from(list(FP8_DTYPES)), st.just(np.dtype(np.float32))
SHAPES = st.tuples(st.integers(1, 20), st.integers(1, 70))


@search
@given(FORMATS, matrices(SHAPES, dtypes, (-20, 16)), st.booleans())
def test_cast_and_back(fmt, x, transposed):
    """Any length and strides, for the vector loop and for its scalar tail."""
    x = x.T if transposed else x
    narrow = to_torch(x).clamp(-fmt.max, fmt.max).to(FP8_DTYPES[fmt])
    check, want = Check(), oracle.cast(x, fmt)
    check.same_bits("codes", to_numpy(narrow), want, fmt, source=x)
    back = to_numpy(narrow.to(torch_dtype(x.dtype))).astype(np.float32)
    check.same_bits("values", back, oracle.decode(want, fmt))


@search
@given(st.data(), FORMATS, FORMATS, blocks(), st.sampled_from([np.dtype(np.float32), oracle.BF16]))
def test_scaled_mm(data, left, right, depth, dtype):
    operand = matrices(st.tuples(st.integers(1, 40), st.just(depth)), FLOAT32, (-55, 55), False)
    a, b = (oracle.quantize(data.draw(operand), FloatScaling(format=f)) for f in (left, right))
    x, w = (to_torch(q.codes).view(FP8_DTYPES[q.spec.format]) for q in (a, b))
    scales = (to_torch(q.scales["scale_inv"]).reshape(()) for q in (a, b))
    got = torch._scaled_mm(x, w.t(), *scales, out_dtype=torch_dtype(dtype))
    want = bounds.product(a, b, bounds.summation_error(depth, bounds.FLOAT32_BITS))
    Check().within("product", to_numpy(got), want.rounded(dtype))


@search
@given(
    st.lists(matrices(SHAPES, FLOAT32, (-30, 30), False), min_size=1, max_size=4),
    st.sampled_from([1, 2, 3, math.inf]),
    st.floats(2.0**-20, 2.0**20),
    st.booleans(),
)
def test_clip(grads, p, max_norm, foreach):
    """In the range where no power overflows, and to the bound of any float32 sum."""
    parameters = [torch.zeros(grad.shape, requires_grad=True) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = to_torch(grad)
    got = torch.nn.utils.clip_grad_norm_(parameters, max_norm, p, foreach=foreach).item()
    check, want = Check(), total_norm(grads, p)
    error = bounds.summation_error(sum(grad.size for grad in grads), bounds.FLOAT32_BITS)
    check.at_most("norm", abs(got - want), error * want)
    for parameter, grad in zip(parameters, grads, strict=True):
        check.within("gradient", to_numpy(parameter.grad), clipped(grad, got, max_norm, np.float32))
