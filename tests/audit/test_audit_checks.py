"""The checks read plain events, so these tests need no model and no torch."""

import numpy as np
import pytest

from bitproof.audit import events
from bitproof.audit.checks.reader import Reader
from bitproof.audit.events.laws import Adjoint, AdjointInput
from bitproof.audit.layout import Weight
from bitproof.judge import findings
from bitproof.oracle.modes import EMULATED
from bitproof.stored.findings import stock_findings

RANDOM = np.random.default_rng(0)
WEIGHT = Weight("w", (8, 8), leader=0)
VALUES, FIRST, SECOND = RANDOM.standard_normal((3, 2, 8, 8), np.float32)


def sample(values):
    return events.Sample(values, np.ones(values.shape, bool))


def rows(values):
    return events.Rows(values, "fp32", *values.shape)


def verdicts(reader):
    reader.conclude()
    return {case.id: case.message or case.verdict for case in reader.record().cases}


def read(*some, reader=None):
    reader = reader or Reader()
    for event in (events.StepBegan(1), *some, events.StepEnded("cpu", {})):
        reader.read(event)
    return reader


def step(terms, gradient):
    for number, term in enumerate(terms):
        yield events.PassBegan(number)
        yield events.Term(number, WEIGHT, sample(term))
        yield events.PassEnded(number)
    found = events.Gradient(WEIGHT, sample(VALUES), present=True, gradient=sample(gradient))
    yield events.Gradients("SGD", (found,))


@pytest.mark.parametrize(("gain", "says"), [(1, "passed"), (1.001, "mm in the forward pass")])
def test_a_gemm(gain, says):
    a, b = RANDOM.standard_normal((2, 8, 64), np.float32)
    product = events.Product(rows(a), rows(b), gain * a @ b.T, (np.arange(8),) * 2)
    found = verdicts(read(events.Gemm("site", "mm", "forward", (product,), EMULATED)))
    assert says in found["gemm/site-fp32"]


def test_a_gemm_of_zeros_shows_nothing():
    zeros = np.zeros((8, 8), np.float32)
    product = events.Product(rows(zeros), rows(zeros), zeros, (np.arange(8),) * 2)
    found = verdicts(read(events.Gemm("site", "mm", "forward", (product,), EMULATED)))
    assert "show nothing" in found["gemm/site-fp32"]


@pytest.mark.parametrize(
    ("gradient", "says"),
    [
        (FIRST + SECOND, "passed"),
        ((FIRST + SECOND) / 2, "passed"),
        (FIRST, "stops short of backward pass 2 of 2"),
        (2 * FIRST + SECOND, "backward pass 1 of 2 is counted twice"),
        (FIRST + SECOND + VALUES / 2, "passed"),
        # Only the weight decay is left, and so exactly that the fit has no residue.
        *((VALUES * 2.0**-n, "unrelated") for n in range(2)),
        ((VALUES + 2.0**-40 * (FIRST + SECOND)), "unrelated"),
    ],
)
def test_a_gradient_of_two_passes(gradient, says):
    assert says in verdicts(read(*step([FIRST, SECOND], gradient)))["gradient/w"]


@pytest.mark.parametrize(
    ("gradients", "says"),
    [
        ([FIRST + SECOND] * 2, "passed"),
        ([FIRST, SECOND], "was not reduced over the replicas"),
        ([FIRST] * 2, "it is that of rank 0 alone"),
    ],
)
def test_a_gradient_of_two_ranks(gradients, says):
    shares = []
    readers = [Reader(send=lambda _, share: shares.append(share)) for _ in range(2)]
    for rank, (term, gradient) in enumerate(zip((FIRST, SECOND), gradients, strict=True)):
        read(events.Joined(rank, 2), *step([term], gradient), reader=readers[rank])
    readers[0].gather(1, shares[0], [shares[1:]])
    assert says in verdicts(readers[0])["gradient/w"]


@pytest.mark.parametrize(("rate", "says"), [(0.1, "passed"), (0.11, "the update is not SGD's")])
def test_an_update(rate, says):
    before, after = (
        events.State({"weight": sample(values)}, None, exists=False)
        for values in (VALUES, VALUES - rate * FIRST)
    )
    update = events.Update(WEIGHT, {"lr": 0.1}, before, after, sample(FIRST))
    found = verdicts(read(events.Updates("SGD", ("SGD",), (update,), "SGD", stock=True)))
    assert says in found["update/w"]


@pytest.mark.parametrize(
    ("version", "gain", "named"), [("2.11.0", 0, True), ("2.11.0", 2, False), ("2.13.0", 0, False)]
)
def test_a_gradient_that_torch_compile_zeroes_fails_with_that_cause(
    version, gain, named, monkeypatch
):
    monkeypatch.setattr(findings, "_version_of", lambda _: version)
    sums = np.ones((2, 3))
    event = Adjoint("layer", "ApplyTemplate", (AdjointInput("argument 1", sums, gain * sums),), 0)
    found = verdicts(read(event, reader=Reader(stock_findings())))["backward/layer-ApplyTemplate"]
    assert "is not the derivative" in found
    assert ("torch-compile-zeroes-gradient" in found) == named
