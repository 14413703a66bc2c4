"""Sound models of transformers raise no false alarm. The full level includes the quick one."""

import architectures
import pytest
from audits import assert_passed, judged, report_of, warning_ids

IN_CI = ("gemma2", "fp8"), ("mixtral", "bf16"), ("bart", "bf16"), ("convnext", "fp8")
ROWS = [
    pytest.param(
        name,
        precision,
        seed,
        marks=pytest.mark.slow if seed or (name, precision) not in IN_CI else (),
    )
    for seed in range(5)
    for name in architectures.ARCHITECTURES
    for precision in ("bf16", "fp8")
]


@pytest.mark.parametrize(("name", "precision", "seed"), ROWS)
def test_a_sound_model_passes(tmp_path, name, precision, seed):
    report = report_of(tmp_path, architectures.train, name, precision, seed, level="full")
    assert_passed(report)
    assert report.survey.coverage.derivative.percent == 100, report.survey.unseen
    # These are true of 16 bits on a CPU.
    assert warning_ids(report) <= {"rounded-updates", "lost-updates", "short-sums"}
    if architectures.ARCHITECTURES[name][0] in (architectures.causal, architectures.translated):
        assert judged(report, "labels")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_trained_model_passes(tmp_path, precision):
    """Its activations have outliers, which a random model's lack."""
    report = report_of(tmp_path, architectures.fine_tune, precision, level="full")
    assert_passed(report)
    assert report.survey.coverage.derivative.percent == 100, report.survey.unseen
    assert warning_ids(report) <= {"short-sums"}
