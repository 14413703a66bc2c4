"""A layer of experts is right in each way in which a training loop calls it."""

from functools import partial

import numpy as np
import pytest
import torch
from experts import Groups, Plain, Quantized, draw

from bitproof.backends import Unsupported
from bitproof.judge.check import Mismatch
from bitproof.judge.gemm import skip_if_blind
from bitproof.judge.grouped import grouped_step, results_of

pytestmark = pytest.mark.usefixtures("poisoned_memory")

RAGGED = Groups([45, 0, 129, 18], hidden=64, out=32)
# Two routings of as many tokens. Each leaves an expert idle that the other uses.
ROUTINGS = [RAGGED._replace(tokens=tokens) for tokens in ([64, 32, 0, 32], [0, 64, 32, 32])]


def refilled(check, backend, experts, rng):
    """The same tensors get new values, as a fused optimizer and a routing buffer give them."""
    first, second = (draw(rng, routing) for routing in ROUTINGS)
    tensors = [backend.tensor(array.copy()) for array in first]
    experts.compare(check, first, grouped_step(experts.layer, *tensors))
    for tensor, array in zip(tensors, second, strict=True):
        tensor.data.copy_(backend.tensor(array))
    return experts.compare(check, second, grouped_step(experts.layer, *tensors))


def interleaved(check, backend, experts, rng):
    """Two forward passes come before their backward passes, as in a pipeline."""
    if experts.has_state:
        raise Unsupported("stacks differ in which delayed scales the second pass reads")
    passes = []
    for batch in (draw(rng, routing) for routing in ROUTINGS):
        x, w, ends, dy = map(backend.tensor, batch)
        passes.append(
            (batch, experts.layer(x.requires_grad_(), w.requires_grad_(), ends), x, w, dy)
        )
    return [j for batch, *rest in passes for j in experts.compare(check, batch, results_of(*rest))]


def _laid_out(layout, check, backend, experts, rng):
    batch = draw(rng, RAGGED)
    x, w, ends, dy = map(backend.tensor, batch)
    got = grouped_step(experts.layer, layout(x), layout(w), ends, layout(dy))
    return experts.compare(check, batch, got)


def _needing(only, check, backend, experts, rng):
    batch = draw(rng, RAGGED)
    x, w, ends, dy = map(backend.tensor, batch)
    with torch.set_grad_enabled(len(only) > 1):
        y = experts.layer(
            x.requires_grad_("dgrad" in only), w.requires_grad_("wgrad" in only), ends
        )
    return experts.compare(check, batch, results_of(y, x, w, dy), only)


def overflowed(check, backend, experts, rng):
    """A NaN in one token's gradient reaches its expert's gradients, and spoils no other expert."""
    batch = draw(rng, ROUTINGS[0])
    x, w, ends, dy = (backend.tensor(array.copy()) for array in batch)
    dy[-1, 0] = torch.nan
    got = grouped_step(experts.layer, x, w, ends, dy)
    for name in ("dgrad", "wgrad") if experts.keeps_nan else ():
        if np.isfinite(got[name][-1].astype(np.float32)).all():
            raise Mismatch(f"a NaN in the last token's gradient is missing from its {name}")
    return experts.compare(check, batch._replace(ends=batch.ends[:-1]), got)


USES = {
    "refilled": refilled,
    "interleaved": interleaved,
    "transposed": partial(_laid_out, lambda t: t.mT.contiguous().mT),
    "sliced": partial(_laid_out, lambda t: torch.cat([-t, t], 1)[:, t.shape[1] :]),
    "frozen": partial(_needing, ("y", "dgrad")),
    "no_dgrad": partial(_needing, ("y", "wgrad")),
    "no_grad": partial(_needing, ("y",)),
    "nan": overflowed,
}


@pytest.mark.parametrize("use", USES)
def test_grouped_linear_use(check, backend, exact_recipe, use, rng):
    experts = Quantized(backend, exact_recipe, draw(rng, RAGGED).w)
    skip_if_blind(USES[use](check, backend, experts, rng))


@pytest.mark.parametrize("use", USES)
def test_grouped_mm_use(check, backend, mode, use, rng):
    skip_if_blind(USES[use](check, backend, Plain(backend, mode), rng))
