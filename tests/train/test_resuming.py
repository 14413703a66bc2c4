"""Which checkpoint resumes, on which base model, and what is said about it. Nothing trains."""

import errno
import json
import os
import shutil

import pytest
import torch
from helpers import ROOT
from safetensors.torch import save_file

from bitproof.cli import main
from bitproof.errors import BadInput, CannotRun
from bitproof.train.config.resolve import load_config
from bitproof.train.config.schema import Config
from bitproof.train.engine import _damage
from bitproof.train.output import disk, identity
from bitproof.train.output.identity import identify, require_same_base
from bitproof.train.output.resume import Resume, settings_of
from bitproof.train.output.state import STATE, State, read_state

V1 = ROOT / "tests/data/training-v1"
CONFIG = "base_model: org/model\ndatasets: [{path: org/data, type: alpaca}]\nlearning_rate: 1\n"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """`--check` with auto-resume, in a folder with checkpoints 2 and 3 of the current version."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(f"{CONFIG}output_dir: out\n")
    for step in (2, 3):
        folder = shutil.copytree(V1 / "checkpoint-2", tmp_path / f"out/checkpoint-{step}")
        state = State(run="a", data="", global_step=step, saved_at=step, files=disk.stamps(folder))
        state.first_format_version = state.format_version
        config = load_config(tmp_path / "c.yaml")
        config.dp_shard_size = config.dp_replicate_size = 1
        state.settings = settings_of(config, "cpu")
        (folder / STATE).write_text(state.model_dump_json())

    def run(*flags):
        words = ["train", "c.yaml", "--check", "--device=cpu", "--auto-resume-from-checkpoints"]
        return main([*words, *flags]), capsys.readouterr().err

    return run


def test_each_setting_that_differs_is_named(check):
    assert check() == (0, "")
    code, said = check("--recipe=nvfp4", "--learning-rate=2", "--special-tokens.pad-token=p")
    assert code == 0
    assert said.splitlines() == [
        "note: special_tokens.pad_token: p now, but null in out/checkpoint-3",
        "note: learning_rate: 2.0 now, but 1.0 in out/checkpoint-3",
        "note: fp8: true now, but false in out/checkpoint-3",
        "note: recipe: nvfp4 now, but null in out/checkpoint-3",
    ]


def test_version_1_says_that_it_cannot_be_compared(check):
    code, said = check(f"--resume-from-checkpoint={V1 / 'checkpoint-2'}")
    assert code == 0
    assert "cannot be compared" in said
    assert Resume(V1, read_state(V1 / "checkpoint-2")).started_in_version_1


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("harm", [os.unlink, truncate])
@pytest.mark.parametrize(
    "name", ["shards/.metadata", "shards/__1_0.distcp", "model.safetensors", STATE]
)
def test_a_damaged_checkpoint_is_refused_by_name_or_passed_over(check, tmp_path, harm, name):
    harm(tmp_path / "out/checkpoint-3" / name)
    code, said = check("--resume-from-checkpoint=out/checkpoint-3")
    assert code == 2
    assert f"its {name}" in said
    code, said = check("--seed=1")
    assert code == 0
    assert "passed over" in said
    assert "42 in out/checkpoint-2" in said
    harm(tmp_path / "out/checkpoint-2" / name)
    assert check()[0] == 2


@pytest.mark.parametrize("harm", [os.unlink, truncate])
@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
def test_damaged_shards_of_version_1_are_named(tmp_path, harm, name):
    shards = shutil.copytree(V1 / "checkpoint-2/shards", tmp_path / "shards")
    assert _damage(shards) is None
    harm(shards / name)
    assert _damage(shards).startswith(f"its shards/{name} is")


def test_a_full_disk_is_named_whatever_library_met_it(tmp_path):
    def torch_style():
        try:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            raise RuntimeError("unexpected pos 704 vs 598")

    def rust_style():
        raise Exception("I/O error: No space left on device (os error 28)")

    for write in (torch_style, rust_style):
        with pytest.raises(CannotRun, match=r"No space left on device$"), disk.writing(tmp_path):
            write()


TENSORS = {
    name: torch.randn(64, 256, generator=torch.Generator().manual_seed(seed)).bfloat16()
    for seed, name in enumerate("abc")
}


def model(folder, tensors=TENSORS, form="whole", **described):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1e4} | described))
    if form == "whole":
        save_file(tensors, folder / "model.safetensors")
    elif form == "pickled":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        for name, tensor in tensors.items():
            save_file({name: tensor.float()}, folder / f"{name}.safetensors")
        index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return Config.model_construct(base_model=str(folder))


def run_on(config, tmp_path):
    return Resume(tmp_path / "checkpoint-1", State(run="a", data="", base_model=identify(config)))


@pytest.mark.parametrize("form", ["whole", "pickled", "split and widened"])
def test_the_same_model_is_accepted_at_another_path_and_in_another_form(tmp_path, form):
    resume = run_on(model(tmp_path / "a", transformers_version="4"), tmp_path)
    again = model(tmp_path / "b", form=form, transformers_version="5", new_key=1)
    assert identify(again).weights == resume.state.base_model.weights
    assert require_same_base(again, resume) == identify(again)


def test_another_model_is_refused_even_at_the_same_path(tmp_path):
    resume = run_on(model(tmp_path / "a"), tmp_path)
    shutil.rmtree(tmp_path / "a")
    changed = TENSORS["b"].clone()
    changed[40, 77] += 1
    with pytest.raises(BadInput, match="its weights differ"):
        require_same_base(model(tmp_path / "a", TENSORS | {"b": changed}), resume)
    with pytest.raises(BadInput, match="rope_theta"):
        require_same_base(model(tmp_path / "b", rope_theta=1e6), resume)


def test_a_large_model_is_told_by_a_sample_of_every_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_PIECE", 256)
    monkeypatch.setattr(identity, "_VALUES", 2 * 256 * len(TENSORS))
    digest = identify(model(tmp_path / "a")).weights
    for row, seen in ((0, True), (32, False), (63, True)):
        changed = TENSORS["c"].clone()
        changed[row] += 1
        other = identify(model(tmp_path / str(row), TENSORS | {"c": changed}))
        assert (other.weights != digest) == seen


def test_a_hub_model_is_its_content_and_is_not_fetched_again_at_the_same_commit(
    tmp_path, monkeypatch
):
    snapshot = tmp_path / "snapshots/abc"
    local = model(snapshot)
    fetched = []

    def cached_file(name, file, revision):
        fetched.append(file)
        return snapshot / file

    monkeypatch.setattr(identity, "cached_file", cached_file)
    hub = Config.model_construct(base_model="org/model")
    resume = run_on(hub, tmp_path)
    fetched.clear()
    assert require_same_base(hub, resume).commit == "abc"
    assert fetched == ["config.json"]
    assert require_same_base(local, resume).weights == resume.state.base_model.weights


def test_a_signed_url_is_not_stored_and_one_that_was_still_resumes(check, tmp_path):
    url = "https://user:{0}@example.invalid/rows.jsonl?signature={0}"
    (tmp_path / "c.yaml").write_text(
        f"{CONFIG.replace('org/data', repr(url.format('NEW')))}output_dir: out\n"
    )
    settings = settings_of(load_config(tmp_path / "c.yaml"), "cpu")
    assert settings["datasets[0].path"] == "https://example.invalid/rows.jsonl"
    assert "NEW" not in json.dumps(settings)
    state = json.loads((file := tmp_path / "out/checkpoint-3" / STATE).read_text())
    state["settings"]["datasets[0].path"] = url.format("OLD")
    file.write_text(json.dumps(state))
    assert check() == (0, "")
    state["settings"]["datasets[0].path"] = url.format("OLD").replace("rows", "other")
    file.write_text(json.dumps(state))
    said = check()[1]
    assert "other.jsonl in out/checkpoint-3" in said
    assert "OLD" not in said
