"""The full level is told nothing of a layout, and judges parallelism that is written by hand."""

import re

import pytest
import split
import torch
from audits import assert_passed, audit, first_failure
from helpers import read_reports
from ranks import on_ranks

IMBALANCE = r"step ., 1: its backward pass is not the derivative .* a collective that lacks"
FAULTS = {
    ("tensor", "dgrad"): IMBALANCE.replace("1:", "[01]:"),
    ("tensor", "twice"): IMBALANCE,
    ("sequence", "sliced"): IMBALANCE,
    ("experts", "kept"): IMBALANCE,
    ("pipeline", "order"): "another gradient than the next stage made",
    ("pipeline", "detached"): "a part of it is detached: .* 2 times too small",
    ("clipped", "own-norm"): "it has another factor",
    ("replicas", "one-seed"): "ranks 0 and 1 train on the same samples",
}
SCRIPTS = sorted({name for name, _ in FAULTS})


def audit_all(results):
    def keep(script):
        weights.append(torch.cat([p.detach().flatten() for p in script().parameters()]))

    weights = []
    for name in SCRIPTS:
        keep(script := getattr(split, name))
        audit(results / name, keep, script, level="full")
        assert torch.equal(*weights[-2:])
    for name, fault in FAULTS:
        audit(results / f"{name}-{fault}", getattr(split, name), fault, level="full")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    on_ranks(2, audit_all, folder := tmp_path_factory.mktemp("layouts"))
    return folder


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_sound_layout_balances(results, name):
    report = read_reports(results / name / "audit")[0]
    assert_passed(report)
    assert report.survey.coverage.derivative.percent == 100, report.survey.unseen


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_a_fault_is_named_nearest_the_loss(results, name, fault):
    report = read_reports(results / f"{name}-{fault}" / "audit")[0]
    assert re.search(FAULTS[name, fault], first_failure(report))
