"""Real trainers raise no alarm."""

import sys

import pytest
from audits import SCRIPTS, assert_passed, run_audit, torchrun, warning_ids
from helpers import ENV, command
from sample_model import REAL_MODEL, SMALL_SHAPES, make_config, make_model

TRAINERS = SCRIPTS / "trainers.py"


def judged(results, *words, ranks=2, warnings=()):
    """The kinds of check that a passing audit ran."""
    run = run_audit(results, "--", *words, env=ENV | {"GLOO_SOCKET_IFNAME": "lo"})
    assert run.code == 0, run.output
    assert_passed(run.report)
    assert warning_ids(run.report) == set(warnings)
    assert run.report.survey.ranks == ranks
    kinds = {case.id.partition("/")[0] for case in run.report.cases}
    assert {"gemm", "layer", "gradient", "update"} <= kinds
    return kinds


@pytest.mark.slow
def test_the_trainer_of_transformers_under_accelerate(tmp_path):
    make_model(tmp_path / "model", 0, SMALL_SHAPES)
    launch = sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"
    script = TRAINERS, "transformers", tmp_path
    assert "resume" not in judged(tmp_path, *launch, *script, ranks=1)
    assert "resume" in judged(tmp_path, *launch, *script, "resume", ranks=1)


@pytest.mark.slow
def test_the_trainer_of_transformers_on_two_ranks(tmp_path):
    make_model(tmp_path / "model", 0, SMALL_SHAPES)
    assert "parameters" in judged(tmp_path, *torchrun(), TRAINERS, "transformers", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_lightning_fabric(tmp_path, precision):
    make_model(tmp_path / "model", 0, SMALL_SHAPES)
    # That script does average the means of micro-batches with unequal counts of tokens.
    words = sys.executable, TRAINERS, "fabric", tmp_path, precision
    judged(tmp_path, *words, warnings=["mean-of-means"])


@pytest.mark.slow
def test_our_own_trainer_on_real_weights(tmp_path):
    config = make_config(tmp_path, base_model=REAL_MODEL)
    flags = "--num-processes=2", "--no-torch-compile", f"--output-dir={tmp_path / 'out'}"
    assert "weights" in judged(tmp_path, *command("train", config, *flags))
