"""Real trainings that share a folder, are killed or run out of disk, and lose nothing."""

import random
import shutil
import signal

import pytest
from sample_model import SMALL_SHAPES, make_config, make_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainings import contents, lost, trainer

from bitproof.train.output.lock import lock
from bitproof.train.output.state import SUMMARY, checkpoints, read_state, read_summary

SHAPES = SMALL_SHAPES | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SHORT = ["--no-torch-compile", "--no-fp8", "--no-bf16", "--val-set-size=0", "--use-tensorboard"]
SHORT += ["--max-steps=3", "--save-steps=1", "--save-total-limit=2"]
SECOND = [*SHORT, "--seed=5"]
RESUME = "--auto-resume-from-checkpoints"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@pytest.fixture(scope="module")
def train(inputs):
    with trainer(make_config(inputs, shapes=SHAPES)) as train:
        yield train


@pytest.fixture(scope="module")
def first(train, tmp_path_factory):
    """The folder of a finished run, with some of the user's files in it."""
    out = tmp_path_factory.mktemp("first") / "out"
    finish(train, out, *SHORT)
    shutil.copy(out / "model.safetensors", out / "model-best.safetensors")
    (out / "README.md").write_text("mine")
    return out


@pytest.fixture(scope="module")
def second(train, first, tmp_path_factory):
    """An unbroken second run into a copy of that folder."""
    out = shutil.copytree(first, tmp_path_factory.mktemp("second") / "out")
    return out, finish(train, out, *SECOND)


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first, tmp_path / "out")


def finish(train, out, *flags):
    run = train(out, *flags)
    assert run.code == 0, run.output
    return run


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_second_run_keeps_the_first_whole_and_says_where(first, second):
    out, run = second
    kept = out / "earlier-run-1"
    assert f"earlier files are kept in {kept}" in run.output
    assert not lost(contents(first), out)
    assert weights(kept) == (out / "model-best.safetensors").read_bytes() != weights(out)
    assert [folder.name for folder in checkpoints(kept)] == ["checkpoint-2", "checkpoint-3"]
    assert [folder.name for folder in checkpoints(out)] == ["checkpoint-2", "checkpoint-3"]
    for folder in (out, kept):
        (events,) = (folder / "runs").iterdir()
        logged = EventAccumulator(str(events)).Reload().Scalars("train/loss")
        losses = [step.loss for step in read_summary(folder).steps]
        assert [event.value for event in logged] == pytest.approx(losses)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))]
)
def test_a_second_run_that_is_killed_loses_nothing_and_resumes(train, second, out, seed):
    unbroken, run = second
    before = contents(out)
    kill_at = random.Random(seed).randrange(run.changes) + 1
    assert train(out, *SECOND, kill_at=kill_at).code == -signal.SIGKILL
    assert not lost(before, out)

    own = [state for state in map(read_state, checkpoints(out)) if state.settings["seed"] == 5]
    if own:
        assert len(own) == len(checkpoints(out))
        for name in (SUMMARY, "model.safetensors"):
            assert contents(out).get(name) != before[name]
    finished = bool(own) and (out / SUMMARY).exists()
    finish(train, out, *SECOND, *[RESUME] * bool(own))
    if not finished:
        assert read_summary(out).resumed_from == (own[-1].global_step if own else 0)
    assert weights(out) == weights(unbroken)
    assert not lost(before, out)


def test_a_resume_says_what_differs_and_with_no_step_left_changes_nothing(
    train, inputs, out, tmp_path
):
    before = contents(out)
    copy = shutil.copytree(inputs / "model", tmp_path / "copy")
    run = finish(train, out, *SHORT, RESUME, f"--base-model={copy}", "--learning-rate=1e-5")
    assert "learning_rate: 1e-05 now, but 0.002 in" in run.output
    assert "no step is left" in run.output
    assert contents(out) == before


def test_a_resume_refuses_another_base_model(train, out, tmp_path):
    before = contents(out)
    make_model(tmp_path / "other", 7, SHAPES)
    run = train(out, *SHORT, RESUME, f"--base-model={tmp_path / 'other'}")
    assert run.code == 2
    assert "is not the model that the run had" in run.output
    assert contents(out) == before


def test_a_run_that_was_killed_after_its_last_checkpoint_gets_a_whole_summary(train, out):
    before = read_summary(out)
    (out / SUMMARY).unlink()
    finish(train, out, *SHORT, RESUME)
    after = read_summary(out)
    assert after.layers
    assert (after.layers, after.steps, after.files) == (before.layers, before.steps, before.files)


def test_a_base_model_in_the_output_folder_is_kept_and_its_run_resumes(
    train, inputs, first, tmp_path
):
    out = shutil.copytree(inputs / "model", tmp_path / "out")
    before = contents(out)
    flags = *SHORT, f"--base-model={out}"
    finish(train, out, *flags)
    assert before.items() <= contents(out / "earlier-run-1").items()

    before = contents(out)
    finish(train, out, *flags, f"--resume-from-checkpoint={out / 'checkpoint-2'}")
    assert weights(out) == weights(first)
    assert not lost(before, out)


@pytest.mark.parametrize(
    "flags", [["--save-steps=1"], ["--save-strategy=no"]], ids=["checkpoint", "model"]
)
def test_a_write_that_fails_names_its_cause_and_leaves_no_part(train, out, flags):
    before = contents(out)
    run = train(out, *SHORT, *flags, "--max-steps=1", max_file_size=50_000)
    assert run.code == 3
    assert f"cannot write to {out}: File too large" in run.output
    assert not lost(before, out)
    assert not [*out.glob(".partial*"), *checkpoints(out), *out.glob(SUMMARY)]


def test_a_folder_in_use_is_refused(train, out):
    before = contents(out)
    held = lock(out)
    run = train(out, *SECOND)
    held.release()
    assert run.code == 2
    assert "another training is running" in run.output
    assert contents(out) == before


@pytest.mark.slow
def test_an_earlier_capture_is_kept(train, tmp_path):
    capture = tmp_path / "step.safetensors"
    capture.write_text("mine")
    run = finish(train, tmp_path / "out", *SHORT, "--fp8", f"--capture={capture}")
    assert (tmp_path / "step.earlier-1.safetensors").read_text() == "mine"
    assert "is kept as" in run.output
    assert capture.stat().st_size > 1000
