"""A run is green only if what was asked for was really compared, and it says what narrowed it."""

import shutil
import subprocess
import sys

import pytest
from helpers import ENV, ONE_RUNNER, ROOT, read_reports, run_suite
from samples import case

from bitproof.harness.coverage import scope_of
from bitproof.harness.options import drop_unused, parse
from bitproof.judge.results import Measure

MEASURED = {"measures": [Measure(name="codes", error=0, bound=0)]}
REAL = case("quantize/a", backend="a", covers=["quantizer", "values"], **MEASURED)
EMPTY = case("shape/a", backend="a", **MEASURED)
CAST = case("cast/a", backend="a", recipe=None, covers=["casts"], **MEASURED)
GEMM = case("gemm/a", backend="a", covers=["gemm", "values"], **MEASURED)
SKIP = case("quantize/a-2", backend="a", verdict="skipped", message="no kernel")
CRASH = case("quantize/a-3", backend="a", verdict="known", symptom="NameError")
TENSOR = case("tensor/a", backend="a", **MEASURED)
UNQUANTIZED = case("gradient/a", backend="a", recipe=None, covers=["values"], **MEASURED)


def scope(words, cases, narrowed=False, backend="a"):
    suite, *arguments = words.split()
    options, _ = parse(suite, arguments)
    return scope_of(options, {backend: options.definition.needs}, cases, narrowed=narrowed)


@pytest.mark.parametrize(
    ("words", "cases", "narrowed", "gap"),
    [
        ("numerics --backend a --recipe current --require", [REAL, SKIP], False, None),
        ("numerics", [CAST, EMPTY], False, "for this run"),
        ("numerics --backend a", [CAST, EMPTY, GEMM, SKIP], False, "reason for a skip: no kernel"),
        ("numerics --backend a", [CRASH], False, "1 were excused by a known finding"),
        ("numerics --recipe current,block", [REAL], False, "for block: it has no case here"),
        ("numerics --require block", [REAL], False, "for block on a"),
        ("numerics --require native", [REAL], False, "no GEMM was compared for a"),
        ("numerics --require native", [REAL, GEMM], False, None),
        ("numerics --tensors t", [REAL], False, "for --tensors"),
        ("numerics --tensors t", [REAL, TENSOR], False, None),
        # Repeating one case gives its verdict, unless more is required.
        ("numerics --backend a --recipe current --tensors t", [EMPTY], True, None),
        ("numerics --backend a --recipe current", [CAST], True, None),
        ("numerics --backend a --require", [GEMM], True, None),
        ("numerics --backend a --require", [EMPTY], True, "for current on a"),
        ("numerics --backend a", [EMPTY, SKIP], True, "for a"),
        ("numerics --backend a", [CRASH], True, "for a"),
        ("e2e-fp8 --backend a", [UNQUANTIZED], False, "for a"),
        ("e2e-fp8 --require", [GEMM], False, None),  # its quick level trains with one recipe
        ("grad-norm --backend a --require", [UNQUANTIZED], False, None),
    ],
)
def test_what_counts_as_covered(words, cases, narrowed, gap):
    found = scope(words, cases, narrowed).gaps(cases)
    assert gap in "\n".join(found) if gap else not found


def test_a_recipe_that_only_looks_checked_gets_a_warning():
    cases = [REAL, CAST, *(case(f"shape/{r}", backend="a", recipe=r) for r in ("block", "current"))]
    found = scope("numerics --backend a", cases)
    assert found.gaps(cases) == []
    (warning,) = found.warnings(cases)
    assert warning.startswith("no quantizer was compared on real data for block on a")


def test_no_wrong_backend_gets_through_by_declining(tmp_path):
    """One run serves them all. Each is then judged as if it had been required on its own."""
    names = [f"evasive:Seed{seed}" for seed in range(5)]
    run = run_suite(tmp_path, "--backend", ",".join(names), "--recipe", "delayed", ONE_RUNNER)
    endings = set()
    for name in names:
        cases = [one for one in run.report.cases if one.backend == name]
        assert any(one.verdict == "passed" for one in cases)
        failed = any(one.failed for one in cases)
        assert failed or scope("numerics --require", cases, backend=name).gaps(cases)
        endings.add(failed)
    assert endings == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5, 20))
def test_no_wrong_backend_ends_green(tmp_path, seed):
    recipe = ("current", "mxfp8", "delayed")[seed % 3]
    run = run_suite(tmp_path, "--backend", f"evasive:Seed{seed}", "--recipe", recipe, "--require")
    assert run.code in (1, 3), run.output
    assert run.report.cases


def test_excused_crashes_and_a_selection_from_the_environment(tmp_path):
    (tmp_path / "all.toml").write_text(
        '[[finding]]\nid = "wip"\nbackend = "planted:Broken"\nsummary = "s"\ncases = "*"\n'
        'message = "."'
    )
    options = "--backend=planted:Broken", "--recipe=delayed", "--findings", tmp_path / "all.toml"
    env = ENV | {"PYTEST_ADDOPTS": "-k no_rows"}
    run = run_suite(tmp_path, *options, "--case=shape/*", "--config=nowhere.yaml", env=env)
    assert (run.code, run.report.counts()) == (3, {"known": 8}), run.output
    assert "8 were excused by a known finding" in run.report.cause
    assert all("no kernel was built" in one.symptom for one in run.report.cases)
    in_junit = "\n".join(item.value for item in run.junit.properties())
    for said in ("PYTEST_ADDOPTS='-k no_rows' is ignored", "ignores --config", "run to 8 of its"):
        assert said in run.output
        assert said in in_junit
        assert said in "\n".join(run.report.warnings)


def test_options_of_other_suites_are_dropped_with_a_warning():
    words = "--tensors t --config c --recipe nvfp4 --require native,mxfp8,torch --ranks 2"
    options, _ = parse("grad-norm", words.split())
    said = " ".join(drop_unused(options))
    assert all(word in said for word in ("--tensors", "--config", "--recipe", "native", "mxfp8"))
    assert options == parse("grad-norm", ["--require", "torch", "--ranks", "2"])[0]
    assert drop_unused(parse("numerics", ["--ranks", "2"])[0]) == ["numerics ignores --ranks"]


def test_a_repeat_command_keeps_the_recipe_that_made_the_case():
    options, _ = parse("e2e-fp8", ["--recipe", "block,current", "--ranks", "1"])
    again, _ = parse("e2e-fp8", options.repeat(case("twin/x", recipe="block")).split()[3:])
    assert (again.recipe, again.ranks, again.case) == (["block"], [1], ["twin/x"])


def test_an_unplaced_test_and_a_broken_measure_are_not_green(tmp_path):
    suites = tmp_path / "suites"
    shutil.copytree(ROOT / "suites", suites, ignore=shutil.ignore_patterns("test_*"))
    (suites / "numerics/test_new.py").write_text(
        "def test_forgot(check, rng):\n    check.at_most('x', 0, 0)\n"
        "def test_over(check, backend, recipe):\n    check.measure('wrong elements', 5, 0)\n"
    )
    program = (
        "import sys, pathlib, bitproof.cli, bitproof.harness.settings as settings\n"
        f"settings.suites_folder = lambda: pathlib.Path({str(suites)!r})\n"
        "sys.exit(bitproof.cli.main())"
    )
    options = "--backend=bitproof", "--recipe=current", f"--results={tmp_path}", ONE_RUNNER
    done = subprocess.run([sys.executable, "-c", program, "check", "numerics", *options])
    forgot, over = read_reports(tmp_path / "numerics")[0].cases
    assert (done.returncode, forgot.verdict, over.verdict) == (1, "error", "failed")
    assert "belongs to no backend" in forgot.message
    assert over.message == "wrong elements: 5 is over the bound 0"
