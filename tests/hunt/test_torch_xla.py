"""Searches for inputs on which torch-xla differs from the oracle, beyond its known findings."""

import math
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from searching import backend, dtypes, matrices, search

from bitproof import oracle
from bitproof.judge.arrays import to_numpy, to_torch
from bitproof.judge.check import Check
from bitproof.oracle import bounds
from bitproof.oracle.clipping import clipped, total_norm
from bitproof.quant.elements import FP8_DTYPES

pytestmark = [pytest.mark.slow, pytest.mark.xla]
SHAPES = st.sampled_from([(1, 1), (3, 37)])  # each is a program of its own


@pytest.fixture(scope="module")
def xla():
    return backend("torch_xla", "xla")


@search
@given(st.sampled_from(list(FP8_DTYPES)), matrices(SHAPES, dtypes, (-20, 16)))
@np.errstate(all="ignore")
def test_cast(xla, fmt, x):
    """A code is the right one, or the one that xla-cast-rounds-twice explains."""
    got, once, twice = xla.cast(x, fmt), oracle.cast(x, fmt), oracle.cast(x.astype(np.float16), fmt)
    Check().same_bits("codes", got, np.where(got == twice, twice, once), fmt, source=x)


@search
@given(matrices(SHAPES, dtypes))
def test_amax(xla, x):
    """The first step of every scale. XLA drops NaN, and flushes subnormals."""
    sizes = np.abs(x.astype(np.float32))
    assume(np.finfo(np.float32).smallest_normal <= np.fmax.reduce(sizes, None))
    got = to_numpy(xla.tensor(x).abs().amax((0, 1)).float())
    assert got == np.nanmax(sizes) or (np.isnan(got) and np.isnan(sizes).any())


def swapped_outputs(device):
    """2.9 gives (25, 15), since both graphs get one compiled program."""
    a, b = (torch.full((2,), size).to(device) for size in (3.0, 5.0))
    for top in (a, b):
        factor = top.max()
        x, y = a * factor, b * factor
        import_module("torch_xla").sync()
    return (x[0].item(), y[0].item()) == (15, 25)


def amax_with_no_dim(device):
    """2.9 gives [1, 2]."""
    return torch.tensor([1.0, 2.0]).to(device).amax().tolist() == 2


def maximum_of_nan(device):
    """2.9 gives 1."""
    return bool(torch.tensor([1.0, torch.nan]).to(device).max().isnan())


@pytest.mark.parametrize("is_right", [swapped_outputs, amax_with_no_dim, maximum_of_nan])
def test_a_fault_that_no_suite_meets_shows_on_xla_alone(is_right):
    assert is_right("cpu")
    assert not is_right(import_module("torch_xla").device())


@settings(search, max_examples=300)
@given(
    st.lists(matrices(SHAPES, st.just(np.float32), (-30, 30), False), min_size=1, max_size=2),
    st.sampled_from([1, 2, 3, math.inf]),
    st.sampled_from([2.0**-20, 0.3, 2.0**20]),
)
def test_clip(xla, grads, p, max_norm):
    grads.sort(key=lambda grad: -np.abs(grad).max())  # another order may get this one's program
    parameters = [to_torch(0 * grad, xla.device).requires_grad_() for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = xla.tensor(grad)
    got = float(to_numpy(torch.nn.utils.clip_grad_norm_(parameters, max_norm, p)))
    check, want = Check(), total_norm(grads, p)
    error = bounds.summation_error(sum(grad.size for grad in grads), bounds.FLOAT32_BITS)
    error += bounds.UNIT * abs(math.log(want or 1))  # the exponent 1/p is rounded to float32
    check.at_most("norm", abs(got - want), error * want)
    for parameter, grad in zip(parameters, grads, strict=True):
        check.within("gradient", to_numpy(parameter.grad), clipped(grad, got, max_norm, np.float32))
