"""`bitproof diff` names each kind of change, and exits 1 for those that are for the worse."""

import math
from functools import partial

import pytest
from samples import case, hostile, report, saved, training

from bitproof.cli import main
from bitproof.judge.results import Case, Measure
from bitproof.report.changes import changes
from bitproof.report.model import Report

OTHER = case("cast/ours")


@pytest.fixture
def diff(tmp_path, capsys):
    def run(old, new, *options, under=""):
        paths = [saved(tmp_path / name, *r) / under for name, r in (("old", old), ("new", new))]
        code = main(["diff", *map(str, paths), *options])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("old", "new", "code", "says"),
    [
        ({}, {"seconds": 9}, 0, "No difference"),
        ({}, {"digest": "bb"}, 1, "other bits: 1\n    quantize/ours-current  aa -> bb"),
        ({}, {"verdict": "failed", "message": "y\nz"}, 1, "passed -> failed: y\n"),
        ({}, {"verdict": "known"}, 1, "Worse verdict"),
        ({}, {"verdict": "skipped", "message": "no kernel"}, 1, "passed -> skipped: no kernel"),
        ({}, {"verdict": "not_run"}, 1, "Stopped running"),
        ({}, None, 1, "passed -> absent"),
        ({"verdict": "failed"}, None, 1, "failed -> absent"),
        ({"verdict": "skipped"}, None, 0, "No difference"),
        ({"arithmetic": "native"}, {"arithmetic": "emulated"}, 1, "native -> emulated"),
        ({"verdict": "known"}, {"digest": "bb"}, 0, "Better verdict"),
        ({"verdict": "failed"}, {"verdict": "failed"}, 0, "No difference"),
        ({"verdict": "failed"}, {"verdict": "error"}, 0, "Still failing"),
        (None, {}, 0, "Started running"),
        (None, {"verdict": "failed"}, 1, "absent -> failed"),
        (
            {"notes": {"accumulator_bits": "24"}},
            {"notes": {"accumulator_bits": "14"}},
            0,
            "24 -> 14",
        ),
    ],
)
def test_a_change_of_one_case(diff, old, new, code, says):
    runs = (
        [report(OTHER, *[case(**f) for f in [fields] if f is not None])] for fields in (old, new)
    )
    got, output = diff(*runs)
    assert says in output
    assert got == code


@pytest.mark.parametrize("under", ["", "numerics", "numerics/report.json"])
def test_a_new_version_alone_is_shown_and_passes(diff, under):
    code, output = diff([report(OTHER)], [report(OTHER, stack={"torch": "2.14.0"})], under=under)
    assert code == 0
    assert "torch: 2.13.0 -> 2.14.0\n  device: cpu -> absent" in output


def test_a_session_that_is_gone_regresses(diff):
    code, output = diff([report(OTHER), training()], [report(OTHER)])
    assert code == 1
    assert "e2e-fp8\n  The session stopped running" in output


def test_a_killed_run_regresses_even_against_its_like(diff):
    killed = [report(OTHER, status="incomplete", cause="the run did not finish")]
    assert diff(killed, killed)[0] == 1


@pytest.mark.parametrize(("options", "code"), [((), 3), (["--ignore-bits"], 0)])
def test_bits_of_other_seeds_are_not_compared(diff, options, code):
    got, output = diff([report(case())], [report(case(digest="bb"), seed=1)], *options)
    assert got == code
    assert "other bits" not in output


def test_comparing_nothing_is_not_green(diff):
    assert diff([report()], [report(OTHER)])[0] == 3


def test_other_sessions_are_refused(diff):
    code, output = diff([report(OTHER)], [training()])
    assert code == 2
    assert "share no session" in output


def test_hostile_text_stays_short_and_starts_no_line(diff):
    code, output = diff([report(OTHER)], [hostile(300)])
    assert code == 1
    assert len(output) < 20_000
    assert "\x1b" not in output
    assert not any(line.strip().startswith("::") for line in output.splitlines())


def known(error, bound=1e-6, **fields):
    measures = [Measure.of("norm", error, bound, None)]
    said = f"norm: {error} is over the bound"
    usual = {"verdict": "known", "findings": ["f"], "symptom": said, "digest": str(error)}
    return usual | {"measures": measures} | fields


def unexcused(error, message=None):
    fields = known(error, verdict="failed", findings=[], symptom="")
    return fields | {"message": message or known(error)["symptom"]}


@pytest.mark.parametrize(
    ("old", "new", "code", "says"),
    [
        (known(0.003), known(0.003), 0, "No difference"),
        (known(0.003), known(0.0031), 0, "The same known fault, and no worse"),
        (known(0.003), known(0.001), 0, "The same known fault, and no worse"),
        (known(0.003), known(0.02), 1, "got worse: 1\n    quantize/ours-current  f: norm 0.003 ->"),
        (known(0.003), known(math.inf), 1, "0.003 -> not finite"),
        (known(100, bound=0), known(101, bound=0), 1, "100 -> 101"),
        (known(0.003), known(0.002, findings=["f", "g"]), 1, "g shows now"),
        (known(0.003), known(0, measures=[], digest=None), 1, "now gives none"),
        (known(0.003), {}, 0, "known -> passed: f is gone"),
        # The new run had no entry for the fault.
        (known(0.003), unexcused(0.0031), 0, "f: known -> failed"),
        (known(0.003, symptom=""), unexcused(0.003), 0, "f: known -> failed"),
        (known(0.003), unexcused(0.5), 1, "got worse"),
        (known(0.003), unexcused(0.003, "the gradient is NaN"), 1, "Worse verdict"),
    ],
)
def test_a_known_fault_is_compared_by_its_size(diff, old, new, code, says):
    got, output = diff([report(OTHER, case(**old))], [report(OTHER, case(**new))])
    assert says in output
    assert got == code


@pytest.mark.parametrize(
    "cut",
    [
        report(OTHER, case(verdict="error"), cause="the run was stopped by SIGTERM"),
        report(OTHER, case(verdict="failed"), case("later/ours", verdict="not_run")),
    ],
)
def test_runs_that_were_cut_short_are_not_green(diff, tmp_path, cut):
    code, output = diff([cut], [cut])
    assert code == 1
    assert "The new run is not whole" in output
    whole = saved(tmp_path / "whole", report(OTHER, case()))
    assert main(["diff", str(tmp_path / "old"), str(whole)]) == 3


@pytest.mark.parametrize(
    ("session", "code", "verdict", "kind"),
    [
        ("audit", 0, "failed", "better"),
        ("audit", 3, "failed", "stopped"),
        ("audit", 0, "passed", "stopped"),
        ("numerics", 0, "failed", "stopped"),
    ],
)
def test_a_failure_may_vanish_only_from_an_audit_that_passes(session, code, verdict, kind):
    made = partial(Report, session=session, started="2026-01-01T00:00:00")
    old = made(cases=[Case(id="gradient/AdamW", verdict=verdict)])
    assert list(changes(old, made(exit_code=code), bits=True)) == [kind]
