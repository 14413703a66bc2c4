"""The covering design, and the command that repeats the fewest failing settings."""

import re
import shlex
from itertools import combinations, product

import pytest
from combinations import IMAGE_TORCH, MEANINGS, SETTINGS, design, enough_for
from helpers import ROOT, run_suite


@pytest.mark.parametrize(
    ("strength", "seed"), [(2, 0), (2, 1), pytest.param(3, 0, marks=pytest.mark.slow)]
)
def test_any_values_meet_unless_they_must_stay_apart(strength, seed):
    apart = ("gather", "dim1"), ("b", "odd")
    rows = [
        {name, *words} for name, words in design(("a", "b"), frozenset(), apart, strength, seed)
    ]
    assert not any(set(pair) <= row for pair in apart for row in rows)
    for some in combinations([{"a", "b"}, *map(set, SETTINGS)], strength):
        met = {tuple(min(row & values, default="") for values in some) for row in rows}
        for words in product(*(values if "a" in values else {"", *values} for values in some)):
            assert words in met or any(set(pair) <= set(words) for pair in apart)


def test_fewer_rows_keep_each_value_and_the_pairs_that_were_asked_for():
    rows = design(("a", "b"), frozenset(), (), 2, 0)
    fewer = enough_for(("gather", "tp"), rows)
    assert len(fewer) < len(rows) / 2
    assert {name for name, _ in fewer} == {"a", "b"}
    for word in ("gather", "tp"):
        met = [{w for n, own in some if word in own for w in (n, *own)} for some in (rows, fewer)]
        assert met[0] == met[1]


def test_pairs_are_left_out_only_on_the_torch_of_the_image():
    assert f"\ntorch=={IMAGE_TORCH}" in (ROOT / "images/cpu/requirements.txt").read_text()


def case_ids(tmp_path, suite, *arguments):
    run = run_suite(tmp_path, *arguments, "--collect-only", suite=suite)
    return {case.id for case in run.report.cases}


@pytest.mark.long
def test_a_default_run_keeps_every_setting_and_ranks_bring_back_the_pairs(tmp_path):
    def rows(*arguments):
        ids = case_ids(tmp_path, "all-gather", *arguments)
        return [set(i.split("-")[2].split("+")) for i in ids if i.startswith("combination/bitp")]

    few, every = rows(), rows("--ranks=2,3,4")
    assert set().union(*few) >= MEANINGS.keys()
    assert len(few) < len(every)
    assert any({"tp", "mixed"} <= row for row in every)


@pytest.mark.long
def test_a_default_run_kills_ranks_once_for_each_known_cause(tmp_path):
    def worlds(*arguments):
        ids = case_ids(tmp_path, "grad-norm", *arguments)
        return sorted(i[-6] for i in ids if i.startswith("inf_norm/torch-meshes-empty_shard"))

    assert worlds() == ["2"]
    assert worlds("--backend=torch") == ["2", "3", "4"]


@pytest.mark.long
@pytest.mark.parametrize("suite", ["grad-norm", "all-gather"])
def test_every_pair_that_needs_four_ranks_passes(suite, tmp_path):
    """The image's tests in CI run those of two ranks."""
    run = run_suite(tmp_path, "--ranks=2,4", "--case=combination/*-4ranks", suite=suite)
    assert run.code == 0, run.output


@pytest.mark.slow
def test_the_fewest_settings_fail_again_by_their_command(tmp_path):
    backend = "bitproof.faults.sharding:OffloadKeepsFirstGradient"
    case = f"--case=combination/{backend}-current-gather+keep+offload+accum+tied-2ranks"
    run = run_suite(tmp_path, f"--backend={backend}", "--ranks=2", case, suite="all-gather")
    (command,) = set(re.findall("To repeat those: (.*)", run.report.cases[0].message))
    again = run_suite(tmp_path, *shlex.split(command)[3:], suite="all-gather")
    (failed,) = again.report.cases
    assert (failed.id.split("-")[-2], failed.verdict) == ("offload+accum", "failed")
