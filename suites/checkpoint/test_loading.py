"""With --load: what transformers makes of the export is what its files hold."""

import numpy as np
import pytest

from bitproof.backends import Unsupported
from bitproof.errors import brief
from bitproof.judge.weights.causes import Blame
from bitproof.judge.weights.coded import widened
from bitproof.judge.weights.verdict import failure
from bitproof.stored.checkpoint.loading import load
from bitproof.stored.checkpoint.matching import pairs

# It may round a scale, the quotient of two scales and the product, each to bf16.
TOLERANCE = 3 * 2.0**-8


@pytest.fixture(scope="session")
def loaded(export):
    try:
        return load(export.folder, export.model)
    except Exception as error:  # each case fails with it
        return error


def test_loaded(check, export, loaded, loaded_name):
    entry = export.model.entries[loaded_name]
    key = entry.stored.key
    if isinstance(loaded, Exception):
        raise failure(Blame(key, "transformers cannot load the export", brief(loaded)))
    for pair in pairs(loaded_name, export.model, loaded):
        if not (pair.parts or entry.quantized):
            raise Unsupported("the loaded model has no tensor of this name")
        if not pair.parts or pair.shape != pair.own.shape:
            raise failure(Blame(key, "it does not arrive in transformers' model"), pair.where)
        want, got = (widened(np.atleast_1d(side.values())) for side in (pair.own, pair))
        wrong = ~(np.abs(got - want) <= TOLERANCE * np.abs(want) + 2.0**-126) & (got != want)
        check.measure("elements that arrive wrong", int(wrong.sum()), 0)
        if wrong.any():
            check.locate(key, wrong)
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            detail = f"{wrong.sum()} of {wrong.size} elements, for an error of {error:.1%}"
            raise failure(Blame(key, cause_of(entry, pair, got), detail), pair.where)
    check.covers.add("values")


def cause_of(entry, pair, got):
    if entry.quantized:
        coded = entry.coded(pair.own.expert)
        if np.array_equal(got, coded.values()):
            return "transformers loads the codes, and applies no scale"
        if any(
            size > side and size % side for size, side in zip(coded.shape, coded.tile, strict=True)
        ):
            return "transformers misplaces the scales of a weight whose last block is short"
    return "transformers loads other values than the files hold"
