"""Other libraries' quantizers: their definitions are named, and their faults come first."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import run_suite

from bitproof import oracle
from bitproof.formats import E2M1
from bitproof.harness.options import parse
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.definitions import search
from bitproof.judge.figures import figures_of
from bitproof.judge.quantizer import check_quantized
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling
from bitproof.report.causes import causes

EXPORTERS = "--backend=compressed_tensors,modelopt,transformers"
X = np.random.default_rng(0).standard_normal((64, 128), np.float32)


@pytest.mark.slow
def test_the_exporters_are_green_apart_from_their_findings(tmp_path):
    run = run_suite(tmp_path, EXPORTERS, "--require=block")
    assert run.code == 0, run.output
    assert not any(case.gone for case in run.report.cases)
    assert {"compressed_tensors", "modelopt", "transformers"} <= run.report.stack.keys()


@pytest.mark.slow
def test_without_findings_real_faults_come_first_and_reproduce_alone(tmp_path):
    cases = [f"--case=quantize/*.e{f}" for f in ("4m3-zeros-bf16", "2m1.rceil-ties-bf16")]
    run = run_suite(tmp_path, "--backend=modelopt", "--no-findings", *cases)
    worst, harmless = (cause.case for cause in causes(run.report.cases))
    assert (run.code, worst.harm, harmless.harm) == (1, "not-finite", "other-bits")
    assert run.output.index("a tile of zeros") < run.output.index("harmless")
    text = (run.folder / worst.issue).read_text()
    assert "0.49" in text
    assert "bitproof" not in text
    (code,) = re.findall("```python\n(.*?)```", text, re.DOTALL)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("AssertionError: [")

    gated = run_suite(
        tmp_path, "--backend=modelopt", "--no-findings", "--fail-on=more-error", *cases
    )
    assert (gated.code, gated.case(harmless.id).verdict) == (1, "known")


def mismatch_of(x, got):
    try:
        check_quantized(Check(), x, got)
    except Mismatch as mismatch:
        return mismatch
    return None


def with_scale(q, change):
    return replace(q, scales={name: change(scale) for name, scale in q.scales.items()})


@pytest.mark.parametrize(
    ("spoil", "harm"),
    [
        (lambda q: with_scale(q, lambda s: s * np.float32("nan")), "not-finite"),
        (lambda q: with_scale(q, lambda s: s * 2), "wrong-value"),
        (lambda q: replace(q, codes=q.codes ^ 0x80), "wrong-value"),
        (lambda q: with_scale(q, lambda s: s * np.float32(1.04)), "more-error"),
        (lambda q: with_scale(q, lambda s: np.nextafter(s, np.float32(1))), "other-bits"),
    ],
)
def test_harm_follows_from_the_values(spoil, harm):
    assert mismatch_of(X, spoil(oracle.quantize(X, FloatScaling()))).harm == harm


@pytest.mark.parametrize(
    ("spec", "details"),
    [
        (FloatScaling(tile=(1, None)), {"reciprocal": True}),
        (FloatScaling(tile=(1, None)), {"order": "divide", "precision": "input"}),
        (FloatScaling(tile=(1, None)), {"pow2": True}),
        (MXScaling(), {"rule": "even", "threshold": 1.75}),
        (MXScaling(format=E2M1), {"rule": "floor"}),
        (NVFP4Scaling(convention="torchao"), {"filler": 1.0}),
    ],
)
def test_the_search_finds_a_definition_that_gives_the_same_bits(spec, details):
    theirs = replace(spec, **details)

    def result(x):
        got = oracle.quantize(x, theirs)
        return lambda other: not mismatch_of(x, replace(got, spec=other))

    ordinary = [result(X), result(X.astype(oracle.BF16)), result(X.clip(-1.75, 1.75))]
    hard = [result(X * (np.arange(128) > 31))]
    assert not all(matches(spec) for matches in ordinary + hard)
    assert search(spec, ordinary, hard) == theirs


def test_the_search_finds_none_for_a_fault():
    got = with_scale(oracle.quantize(X, FloatScaling()), lambda s: s * np.float32(1.001))
    results = [lambda other: not mismatch_of(X, replace(got, spec=other))]
    assert search(FloatScaling(), results, []) == FloatScaling()


def test_the_figures_of_a_tensor():
    x = np.zeros((1, 64), np.float32)
    x[0, :4] = 448, 17, 1e-9, -1e-9  # 17 is a tie, and rounds to 16
    assert figures_of(x, oracle.quantize(x, FloatScaling())) == pytest.approx(
        {"error": 1 / 448.32, "underflow": 0.5, "outliers": 1 / 64, "peak": 7.994}, rel=1e-4
    )


@pytest.mark.parametrize("backend", ["mine:Backend", "torchao"])
@pytest.mark.parametrize(
    ("suite", "words", "runs"),
    [
        ("numerics", "", True),
        ("numerics", "--recipe current", False),
        ("all-gather", "--require", False),
        ("all-gather", "--recipe mxfp4", True),
        ("all-gather", "--require mxfp4", True),
    ],
)
def test_every_backend_gets_the_suites_recipes(backend, suite, words, runs):
    options, _ = parse(suite, [f"--backend={backend}", *words.split()])
    assert ("mxfp4" in options.recipes) == runs
