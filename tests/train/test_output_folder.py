"""What a run does to the files in its output folder. Small text files stand in for tensors."""

import os
import shutil
import uuid
from itertools import count

import pytest
from helpers import ROOT
from trainings import contents, lost

from bitproof.train.config.resolve import Resolver
from bitproof.train.config.schema import Config
from bitproof.train.output import earlier
from bitproof.train.output.folder import Output
from bitproof.train.output.resume import find_resume, settings_of
from bitproof.train.output.state import SUMMARY, State, Step, Summary, checkpoints, read_state

MODEL = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


class Run:
    """Uses the folder as the trainer does."""

    def __init__(self, out, **keys):
        keys = {"base_model": "org/model", "learning_rate": 1, "output_dir": out} | keys
        self.config = Config(datasets=[{"path": "org/data", "type": "alpaca"}], **keys)
        resolver = Resolver()
        resume = find_resume(self.config, resolver)
        assert not resolver.problems
        self.said = resolver.notes
        self.state = resume.state if resume else State(run=uuid.uuid4().hex, data="")
        self.state.settings = settings_of(self.config, "cpu")
        self.output = Output(self.config, self.state, self.said.append)
        out.mkdir(exist_ok=True)
        self.output.make_room(resume and resume.folder)

    def steps(self, number):
        for _ in range(number):
            seconds = uuid.uuid4().int % 10**9
            self.state.steps += [
                Step(loss=1, grad_norm=1, learning_rate=1, tokens=1, seconds=seconds)
            ]
            self.state.global_step += 1
            self.state.saved_at += 1
            self.output.stage()
            write(self.output.staging, "shards/.metadata", *MODEL)
            self.output.add_checkpoint()
        return self

    def finish(self, names=MODEL):
        self.output.stage()
        write(self.output.staging, *names)
        stored = (ROOT / "tests/data/training-v1" / SUMMARY).read_text()
        summary = Summary.model_validate_json(stored)
        summary.steps = self.state.steps
        self.output.add_model(summary)
        return self


def write(folder, *names):
    """Every file gets content of its own, and all have the same size."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(uuid.uuid4().hex)


def steps_in(folder):
    return [int(path.name.removeprefix("checkpoint-")) for path in checkpoints(folder)]


def resume(out, **keys):
    return Run(out, auto_resume_from_checkpoints=True, **keys)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_users_files_stay_where_they_are(out):
    mine = [
        "model-best.safetensors",
        "model.safetensors.bak",
        "model_run1.safetensors",
        "README.md",
    ]
    mine += [".partial/x", ".discarded/x", "runs/mine/x", "base/config.json", "checkpoint-best/x"]
    write(out, *mine)
    before = contents(out)
    for _ in range(2):
        Run(out, save_total_limit=1).steps(2).finish()
    assert before.items() <= contents(out).items()


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "summary.json",
        "summary.json/x",
        "special_tokens_map.json",
        "adapter_config.json",
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "checkpoint-1",
        "checkpoint-9/trainer_state.json",
        "unusual.model",
        f".partial-{'0' * 32}/x",
    ],
)
def test_what_is_in_the_way_is_set_aside(out, name):
    write(out, name)
    before = contents(out)
    run = Run(out).steps(1).finish([*MODEL, "unusual.model"])
    assert before.items() <= contents(out / "earlier-run-1").items()
    assert run.said == [f"earlier files are kept in {out}/earlier-run-1: {name.partition('/')[0]}"]


def test_each_earlier_run_is_kept_whole_before_the_next_saves(out):
    for number in (1, 2, 3):
        Run(out).steps(2).finish([*MODEL, "unusual.model"])
        before = {k: v for k, v in contents(out).items() if not k.startswith("earlier-run")}
        Run(out)
        assert before.items() <= contents(out / f"earlier-run-{number}").items()
        assert not before.keys() & contents(out).keys()


def test_links_are_not_written_through_and_still_lead_to_their_files(out, tmp_path):
    write(tmp_path, "blobs/a", "blobs/b", "elsewhere/x", "out/mine", "out/checkpoint-3/x")
    links = {
        "model.safetensors": "../blobs/a",
        "config.json": tmp_path / "blobs/b",
        "checkpoint-1": "../elsewhere",
        "tokenizer.json": "mine",
        "tokenizer_config.json": "checkpoint-3/x",
        "vocab.json": out / "checkpoint-3/x",
    }
    for name, target in links.items():
        (out / name).symlink_to(target)
    names = [name.replace("checkpoint-1", "checkpoint-1/x") for name in links]
    before = [(out / name).read_text() for name in names]
    Run(out, save_total_limit=1).steps(3).finish()
    assert [(out / "earlier-run-1" / name).read_text() for name in names] == before


def test_a_resumed_run_prunes_and_replaces_its_own_files(out):
    Run(out, save_total_limit=2).steps(2).finish([*MODEL, "additional_chat_templates/a.jinja"])
    run = resume(out, save_total_limit=2).steps(2).finish()
    assert {path.name for path in out.iterdir()} == {
        *MODEL,
        SUMMARY,
        "checkpoint-3",
        "checkpoint-4",
    }
    assert not run.said


@pytest.mark.parametrize("name", ["config.json", "checkpoint-1/config.json", "checkpoint-1/notes"])
def test_a_file_that_the_user_changed_or_added_outlives_a_resume(out, name):
    Run(out).steps(1).finish()
    write(out, name)
    mine = {name: contents(out)[name]}
    run = resume(out, save_total_limit=1).steps(3).finish()
    assert not lost(mine, out)
    assert len(run.said) == 1


def test_a_copy_of_a_checkpoint_is_not_pruned(out):
    Run(out).steps(1)
    run = resume(out, save_total_limit=1)
    shutil.copytree(out / "checkpoint-1", out / "checkpoint-001")
    run.steps(2)
    assert [path.name for path in checkpoints(out)] == ["checkpoint-001", "checkpoint-3"]


def test_a_checkpoint_that_is_the_base_model_is_not_pruned(out):
    Run(out).steps(1)
    resume(out, save_total_limit=1, base_model=str(out / "checkpoint-1")).steps(2)
    assert steps_in(out) == [1, 3]


@pytest.mark.parametrize(("mine", "left"), [([], [3]), (["notes.txt"], [2, 3])])
def test_a_checkpoint_of_version_1_is_pruned_unless_the_user_added_to_it(out, mine, left):
    shutil.copytree(ROOT / "tests/data/training-v1", out)
    (out / SUMMARY).unlink()
    write(out / "checkpoint-2", *mine)
    resume(out, save_total_limit=1).steps(1)
    assert steps_in(out) == left


def test_resuming_an_older_checkpoint_keeps_what_came_after_it(out):
    Run(out).steps(3).finish()
    before = contents(out)
    Run(out, resume_from_checkpoint=out / "checkpoint-1").steps(1)
    assert not lost(before, out)
    assert (steps_in(out), steps_in(out / "earlier-run-1")) == ([1, 2], [2, 3])
    assert not (out / SUMMARY).exists()
    assert resume(out).state.global_step == 2


@pytest.mark.parametrize("same_run", [True, False])
def test_resuming_from_another_folder_changes_nothing_there_and_loses_nothing(
    out, tmp_path, same_run
):
    other = tmp_path / "other"
    Run(other).steps(1)
    Run(out, resume_from_checkpoint=other / "checkpoint-1" if same_run else None).steps(2).finish()
    resume(other).steps(1)
    before, there = contents(out), contents(other)
    Run(out, resume_from_checkpoint=other / "checkpoint-2", save_total_limit=1).steps(2).finish()
    assert not lost(before, out)
    assert contents(other) == there
    assert steps_in(out) == [4]


@pytest.mark.parametrize("inside", ["", "checkpoint-1"])
def test_a_base_model_that_was_set_aside_is_found_again(out, inside):
    Run(out).steps(1).finish()
    base = {"base_model": str(out / inside)}
    kept = str(out / "earlier-run-1" / inside)
    Run(out, **base)  # killed before its first checkpoint
    again = resume(out, **base).steps(2).finish()
    assert again.config.base_model == kept
    assert resume(out, **base).config.base_model == kept
    assert Run(out, **base).config.base_model == base["base_model"]  # a new run means the new model


class Killed(BaseException):
    pass


def killed_at(number, action, monkeypatch):
    """Whether `action` reaches its change number `number` to the disk, and so was stopped there."""
    changes = count()

    def dying(real):
        def call(*args, **kwargs):
            if next(changes) >= number:
                raise Killed
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "mkdir", "unlink", "rmdir", "symlink"):
            patch.setattr(os, name, dying(getattr(os, name)))
        patch.setattr(os, "fsync", lambda descriptor: None)  # it only takes time here
        try:
            action()
        except Killed:
            return True
    return False


def test_a_kill_at_any_change_loses_nothing(tmp_path, monkeypatch):
    """The second run trains the first one's model, in the first one's folder."""
    first = tmp_path / "first"
    Run(first).steps(2).finish()
    write(first, "runs/Jan01_00-00-00_host/events", "mine")
    (first / "vocab.json").symlink_to("mine")
    before = contents(first)
    for number in count():
        out = shutil.copytree(first, tmp_path / str(number), symlinks=True)

        def second(out=out):
            Run(out, base_model=str(out), save_total_limit=1).steps(2).finish()

        if not killed_at(number, second, monkeypatch):
            break
        assert not lost(before, out)
        earlier.finish_interrupted(out)
        assert len({read_state(folder).run for folder in checkpoints(out)}) <= 1
        if contents(out).get(SUMMARY) != before[SUMMARY]:  # the second run had begun
            assert before.keys() - contents(out / "earlier-run-1").keys() == {"mine"}
            again = resume(out, base_model=str(out), save_total_limit=1).steps(1).finish()
            assert again.config.base_model == str(out / "earlier-run-1")
            assert not lost(before, out)
    assert number > 30


def test_a_checkpoint_is_found_after_a_killed_run_has_set_it_aside(out):
    Run(out).steps(2)
    Run(out)
    assert Run(out, resume_from_checkpoint=out / "checkpoint-2").state.global_step == 2


def test_a_file_outside_the_folder_gets_a_free_name(tmp_path):
    for text in "ab":
        (tmp_path / "x.safetensors").write_text(text)
        earlier.set_file_aside(tmp_path / "x.safetensors")
    assert [(tmp_path / f"x.earlier-{n}.safetensors").read_text() for n in (1, 2)] == ["a", "b"]
