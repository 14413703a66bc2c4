"""A layer of experts gives, for each expert, what a layer of its own would."""

from itertools import accumulate

import numpy as np
import pytest

from bitproof.backends.protocol import SupportsGroupedMm
from bitproof.judge.arrays import DTYPES
from bitproof.judge.gemm import Operand, check_gemm, skip_if_blind
from bitproof.judge.grouped import check_grouped_step, grouped_step
from bitproof.judge.step import GEMMS, check_step
from bitproof.oracle import BF16
from bitproof.oracle.grouped import GroupedLinear
from bitproof.oracle.steps import Parameters
from bitproof.recipes import DelayedScaling

HIDDEN, OUT = 160, 96
# The tokens of each expert, then the rows of padding after them, and the size of that padding.
GROUPS = {
    "whole_blocks": ([128, 32], 0, None),
    "ragged": ([45, 1, 131, 15], 0, None),
    "empty": ([0, 32, 0, 0, 64, 0], 0, None),
    "one_takes_all": ([0, 160, 0], 0, None),
    "no_tokens": ([0, 0], 32, 1),
    "one_padded": ([32], 32, 1),
    "padded": ([40, 0, 19], 69, 1000),
    "dirty_padding": ([33, 32], 31, np.nan),
}
# Of neighbouring experts. A scale that two of them share, or a tile that spans both, then shows.
SIZES = (1, 300, 0.003)


def draw(rng, groups, dtype):
    counts, padding, filler = GROUPS[groups]
    sizes = np.resize(SIZES, len(counts))
    rows = np.append(np.repeat(sizes, counts), [filler] * padding).astype(float)[:, None]
    x, dy = ((rows * rng.standard_normal((len(rows), n))).astype(dtype) for n in (HIDDEN, OUT))
    w = sizes[::-1, None, None] / 4 * rng.standard_normal((len(counts), OUT, HIDDEN))
    return x, w.astype(dtype), list(accumulate(counts)), dy


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("groups", "dtype"), [*((name, "bf16") for name in GROUPS), ("padded", "fp32")]
)
def test_grouped_linear(check, backend, exact_recipe, groups, dtype, rng):
    """A second step, on other weights, shows a stale copy and memory that the first left dirty."""
    twice = groups == "empty" or isinstance(exact_recipe.input, DelayedScaling)
    steps = [draw(rng, groups, DTYPES[dtype]) for _ in range(1 + twice)]
    layer = backend.grouped_linear(steps[0][1], exact_recipe)
    reference = GroupedLinear(exact_recipe, len(steps[0][1]))
    modes = backend.layer_modes(exact_recipe)

    def check_expert(expert, x, dy, got):
        own, only = reference.layers[expert], GEMMS if len(x) else ()
        return check_step(check, own, x, Parameters(w[expert]), dy, got, modes=modes, only=only)

    for x, w, ends, dy in steps:
        got = grouped_step(backend, layer, x, w, ends, dy)
        judged = check_grouped_step(check, x, ends, dy, got, check_expert)
    skip_if_blind(judged)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("groups", GROUPS)
def test_grouped_mm(check, backend, mode, groups, rng):
    """The same in bf16, with no quantization."""
    x, w, ends, dy = draw(rng, groups, BF16)

    def check_expert(expert, x, dy, got):
        sides = {"y": (x, w[expert]), "dgrad": (dy, w[expert].T), "wgrad": (dy.T, x.T)}
        return {
            name: check_gemm(check, name, *(Operand(m, "bf16") for m in pair), got[name], mode)
            for name, pair in (sides.items() if len(x) else ())
        }

    got = grouped_step(backend, backend.require(SupportsGroupedMm).grouped_mm, x, w, ends, dy)
    skip_if_blind(check_grouped_step(check, x, ends, dy, got, check_expert))
