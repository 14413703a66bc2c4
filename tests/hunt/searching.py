"""What the searches draw, and whom they ask."""

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from bitproof.judge.arrays import DTYPES
from bitproof.judge.backend import open_backends
from bitproof.stored.findings import stock_findings

search = settings(max_examples=1000, suppress_health_check=list(HealthCheck))
dtypes = st.sampled_from(list(DTYPES.values()))


def backend(name, device="cpu"):
    """With its known findings, so that a search goes on past them."""
    (opened,), _ = open_backends([name], (), ("cast",), torch.device(device), stock_findings())
    return opened


@st.composite
def matrices(draw, shape, dtype, exponents=(-150, 127), special=True):
    """Normal noise at some magnitude, perhaps sparse, with a few elements of any value."""
    shape, dtype = draw(shape), draw(dtype)
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    x = rng.standard_normal(shape) * (rng.random(shape) < draw(st.sampled_from([1, 0.1, 0])))
    x *= 2.0 ** draw(st.integers(*exponents))
    for value in draw(st.lists(st.floats(width=32), max_size=4 * special)):
        x.flat[draw(st.integers(0, x.size - 1))] = value
    with np.errstate(all="ignore"):
        return x.astype(dtype)


def blocks(most=3):
    return st.integers(1, most).map(lambda count: 32 * count)
