"""What the e2e-fp8 suite leaves out: FSDP's options, other launches, failures, and old files."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import transformers
from helpers import ROOT, command, run_suite
from safetensors.torch import load_file
from sample_model import make_config

from bitproof.train.output.state import SUMMARY, Summary, read_state

SHORT = "--no-torch-compile", "--max-steps=3"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return make_config(tmp_path_factory.mktemp("bench"))


def start(config, out, *flags, prefix=None):
    words = command("train", config, *SHORT, f"--output-dir={out}", *flags)
    words = [*prefix, *words[1:]] if prefix else words
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(words, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)


def finish(process, out):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return Summary.model_validate_json((out / SUMMARY).read_text()), output


def losses(config, out, *flags, **options):
    return [step.loss for step in finish(start(config, out, *flags, **options), out)[0].steps]


@pytest.mark.slow
def test_ways_to_shard_and_to_launch_change_no_bit(config, tmp_path):
    want = losses(config, tmp_path / "plain", "--num-processes=2")
    frugal = ["offload-params", "cpu-ram-efficient-loading", "activation-checkpointing"]
    flags = [f"--fsdp-config.{name}" for name in frugal]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun.append("--local-addr=127.0.0.1")
    assert losses(config, tmp_path / "frugal", *flags, prefix=torchrun) == want

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--nnodes=2", "--master-addr=127.0.0.1", f"--main-process-port={port}"
    flags += "--dp-replicate-size=2", "--dp-shard-size=1"
    nodes = [start(config, tmp_path / "nodes", *flags, f"--node-rank={i}") for i in range(2)]
    for node in nodes:
        summary, _ = finish(node, tmp_path / "nodes")
    assert [step.loss for step in summary.steps] == want


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(config, tmp_path):
    flags = "--no-fp8", "--optimizer=sgd", "--learning-rate=1e38", "--max-grad-norm=0"
    process = start(config, tmp_path, *flags, "--warmup-steps=2", "--save-steps=1", "--max-steps=9")
    output = process.communicate()[0]
    assert process.returncode == 1
    assert "Stopped: earlier checkpoints" in output
    assert "Traceback" not in output
    assert read_state(tmp_path / "checkpoint-1").global_step == 1
    assert not {"checkpoint-9", "model.safetensors"} & {file.name for file in tmp_path.iterdir()}


def test_one_rank_saves_the_weights_that_torchao_has_wrapped(config, tmp_path):
    flags = "--backend=torchao", "--fp8-enable-fsdp-float8-all-gather", "--num-processes=1"
    assert len(losses(config, tmp_path, *flags)) == 3
    saved = load_file(tmp_path / "model.safetensors")
    original = load_file(config.parent / "model/model.safetensors")
    assert saved.keys() == original.keys()
    for name in (name for name in saved if name.endswith("proj.weight")):
        assert 0 < (saved[name] - original[name]).norm() < 0.5 * original[name].norm()


MISSPELT_BACKEND = """
import torch
from bitproof.backends.runtime import Runtime

class Misspelt(Runtime):
    def __init__(self, device):
        assert device == torch.device("cpu")

    def convert(self, *args):
        pass

    def shards(self, model, layers, **options):
        pass
"""


def test_a_misspelling_is_warned_of_once_and_plain_layers_stop_the_run(
    config, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text(MISSPELT_BACKEND)
    monkeypatch.chdir(tmp_path)
    flags = "--backend=mine:Misspelt", "--num-processes=2", "--no-fp8-enable-fsdp-float8-all-gather"
    process = start(config, tmp_path / "out", *flags)
    output = process.communicate()[0]
    assert output.count("Did you mean shard?") == 1
    assert process.returncode == 1
    assert "low precision did not run: 13 of the 13 layers" in output


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "code"), [(1, 0), (2, 2)])
def test_only_one_rank_may_skip_blocks_at_random(tmp_path, ranks, code):
    config = make_config(tmp_path)
    sizes = {"vocab_size": 512, "hidden_size": 32, "ffn_dim": 64, "num_attention_heads": 2}
    described = transformers.OPTConfig(**sizes, num_hidden_layers=4, layerdrop=0.3)
    transformers.OPTForCausalLM(described).save_pretrained(tmp_path / "model")
    flags = f"--num-processes={ranks}", "--no-sample-packing", "--no-eval-sample-packing"
    process = start(config, tmp_path / "out", *flags)
    output = process.communicate()[0]
    assert process.returncode == code, output
    assert ("layerdrop is 0.3" in output) == bool(code)


def test_a_recipe_with_a_quantizer_and_no_layer_is_unavailable_and_not_a_failure(tmp_path):
    run = run_suite(tmp_path, "--backend=torchao", "--recipe=nvfp4", suite="e2e-fp8")
    assert run.code == 3, run.output
    assert "need Blackwell" in run.report.cause


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_an_earlier_release_resumes(tmp_path, monkeypatch, version):
    for folder in ("training-v1", f"training-v{version}"):  # they share the config and the data
        shutil.copytree(ROOT / "tests/data" / folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = Summary.model_validate_json((tmp_path / SUMMARY).read_text())
    flags = (
        "--base-model=./checkpoint-2",
        "--resume-from-checkpoint=checkpoint-2",
        "--num-processes=2",
    )
    after, output = finish(start("config.yaml", tmp_path / "out", *flags), tmp_path / "out")
    assert ("keeps the data and the schedule that it had" in output) == (version == 1)
    assert after.resumed_from == 2
    assert after.steps[2].loss == pytest.approx(
        before.steps[2].loss, rel=2**-11
    )  # CPUs differ a little
    assert after.steps[2].tokens == before.steps[2].tokens
    saved = read_state(tmp_path / "out/checkpoint-3")
    assert (saved.format_version, saved.first_format_version) == (2, version)
    assert saved.settings["shuffle_merged_datasets"]  # as in the config, whatever was migrated


@pytest.mark.xla
@pytest.mark.slow
def test_training_on_xla_follows_the_cpu_and_resumes(config, tmp_path):
    flags = "--num-processes=2", "--no-bf16", "--save-steps=2", "--eval-steps=3"
    flags += "--weight-decay=10", "--no-tf32"  # so much decay that a run without it is far off
    want = losses(config, tmp_path / "cpu", *flags)
    out = tmp_path / "xla"
    flags += ("--device=xla",)
    got = losses(config, out, *flags)
    assert got == pytest.approx(want, rel=2**-10)  # one step changes the loss by far more
    _, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not info["missing_keys"]
    assert not list(out.rglob(".shards"))
    norms = [
        {name: w.norm().item() for name, w in load_file(folder / "model.safetensors").items()}
        for folder in (out, tmp_path / "cpu")
    ]
    assert norms[0] == pytest.approx(norms[1], rel=2**-10)
    assert json.loads((out / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert losses(config, out, *flags, f"--resume-from-checkpoint={out / 'checkpoint-2'}") == got
