"""A layer of experts gives, for each expert, what a layer of its own would."""

import numpy as np
import pytest
from experts import Groups, Plain, Quantized, draw

from bitproof.judge.arrays import DTYPES
from bitproof.judge.gemm import skip_if_blind
from bitproof.judge.grouped import grouped_step

pytestmark = pytest.mark.usefixtures("poisoned_memory")

GROUPS = {
    "whole_blocks": Groups([128, 32]),
    "ragged": Groups([45, 1, 131, 15]),
    "empty": Groups([0, 32, 0, 0, 64, 0]),
    "one_takes_all": Groups([0, 160, 0]),
    "no_tokens": Groups([0, 0], padding=32),
    "one_padded": Groups([32], padding=32),
    "padded": Groups([40, 0, 19], padding=69, filler=1000),
    "dirty_padding": Groups([33, 32], padding=31, filler=np.nan),
    "many": Groups([32 * (i in (0, 65, 130, 259)) for i in range(260)], hidden=32, out=32),
    "long": Groups([32, 4128], hidden=32, out=32),
}
MANY_TOKENS = Groups([33_024, 33_024, 32], hidden=32, out=32)  # past any 16-bit offset


def one_step(check, backend, experts, batch):
    return experts.compare(check, batch, grouped_step(experts.layer, *map(backend.tensor, batch)))


@pytest.mark.parametrize(
    ("groups", "dtype"), [*((name, "bf16") for name in GROUPS), ("padded", "fp32")]
)
def test_grouped_linear(check, backend, exact_recipe, groups, dtype, rng):
    """Delayed scales start at 1, so there a second step shows that each expert has its own."""
    batch = draw(rng, GROUPS[groups], DTYPES[dtype])
    experts = Quantized(backend, exact_recipe, batch.w)
    judged = one_step(check, backend, experts, batch)
    if experts.has_state and groups != "many":
        judged = one_step(check, backend, experts, draw(rng, GROUPS[groups], DTYPES[dtype]))
    skip_if_blind(judged)


@pytest.mark.parametrize("groups", GROUPS)
def test_grouped_mm(check, backend, mode, groups, rng):
    """The same in bf16, with no quantization."""
    skip_if_blind(one_step(check, backend, Plain(backend, mode), draw(rng, GROUPS[groups])))


@pytest.mark.full
def test_grouped_large(check, backend, exact_recipe, rng):
    batch = draw(rng, MANY_TOKENS)
    skip_if_blind(one_step(check, backend, Quantized(backend, exact_recipe, batch.w), batch))
