"""The covering design, and the command that repeats the fewest failing settings."""

import re
import shlex
from itertools import combinations, product

import pytest
from combinations import SETTINGS, design, enough_for
from helpers import run_suite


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
        met = [{w for _, own in some if word in own for w in own} for some in (rows, fewer)]
        assert met[0] == met[1]


@pytest.mark.slow
def test_the_fewest_settings_fail_again_by_their_command(tmp_path):
    backend = "bitproof.faults.sharding:OffloadKeepsFirstGradient"
    case = f"--case=combination/{backend}-current-gather+keep+offload+accum+tied-2ranks"
    run = run_suite(tmp_path, f"--backend={backend}", "--ranks=2", case, suite="all-gather")
    (command,) = set(re.findall("To repeat those: (.*)", run.report.cases[0].message))
    again = run_suite(tmp_path, *shlex.split(command)[3:], suite="all-gather")
    (failed,) = again.report.cases
    assert (failed.id.split("-")[-2], failed.verdict) == ("offload+accum", "failed")
