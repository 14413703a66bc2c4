"""What the real exporters make of trained models passes, until a fault is planted in it.

Exports are kept in pytest's cache, since some take minutes to make.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from exporting import assert_sound, failures, judge, make_original, tensors_of
from helpers import ENV
from huggingface_hub import snapshot_download

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
MODELS = {
    "smol": "HuggingFaceTB/SmolLM2-135M",
    "pythia": "EleutherAI/pythia-70m",
    "gpt2": "distilbert/distilgpt2",
}
EVERYWHERE = "ct:static ct:gptq ct:awq ct:smoothquant modelopt:static modelopt:nvfp4"
EXPORTS = {
    "smol": f"{EVERYWHERE} ct:plain ct:spinquant ct:quip ct:cache modelopt:plain auto-round",
    "moe": f"{EVERYWHERE} ct:plain ct:spinquant+routers ct:quip modelopt:plain",
    "pythia": f"{EVERYWHERE} ct:gptq-fp8 ct:quip",
    "gpt2": "modelopt:static modelopt:nvfp4",
}
STATIC_FP8 = "ct:static", "ct:smoothquant", "modelopt:static"
DOWN = r"\.(down_proj|dense_4h_to_h|mlp\.c_proj)\."


@pytest.fixture(scope="session")
def made(pytestconfig):
    cache = pytestconfig.cache.mkdir("exports")

    def make(model, name):
        original, export = (cache / model / own for own in ("original", name.replace(":", "-")))
        if not original.exists() and model == "moe":
            make_original(original, "qwen3_moe")
        elif not original.exists():
            original.parent.mkdir()
            files = ["*.json", "*.txt", "model.safetensors"]
            original.symlink_to(snapshot_download(MODELS[model], allow_patterns=files))
        if not (cache / "packages").exists():
            options = "--no-deps", "--target", cache / "packages", "-r", HERE / "requirements.txt"
            subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        if not (export / "config.json").exists():
            path = [] if name.startswith("modelopt") else [str(cache / "packages")]
            env = ENV | {"PYTHONPATH": os.pathsep.join(path), "NO_UPSTREAM_TELEMETRY": "1"}
            words = sys.executable, HERE / "export.py", original, original.parent, name
            subprocess.run(words, env=env, check=True)
        return export, original

    return make


@pytest.mark.parametrize(
    ("model", "name"), [(model, name) for model in EXPORTS for name in EXPORTS[model].split()]
)
def test_it_passes_until_a_fault_is_planted(made, model, name, tmp_path):
    export, original = made(model, name)
    assert_sound(judge(export, original, tmp_path))
    planted = []
    with tensors_of(broken := shutil.copytree(export, tmp_path / "broken")) as tensors:

        def plant(suffix, place, factor):
            keys = sorted(key for key in tensors if re.search(f"{DOWN}{suffix}$", key))
            if keys:
                tensors[key := keys[int(place * len(keys))]] *= factor
                planted.append(key.rpartition(".")[0])
            return keys

        if not (plant("weight_global_scale", 0.5, 0.5) or plant("weight_scale_2", 0.5, 2)):
            assert plant("weight_scale", 0.5, 2) or plant("weight", 0.5, 2)
        if name in STATIC_FP8:
            assert plant("input_scale", 0.2, 1 / 16)
    run = judge(broken, original, tmp_path)
    assert run.code == 1
    assert sorted(line.partition(":")[0].rpartition(".")[0] for line in failures(run)) == sorted(
        planted
    )
    shutil.rmtree(broken)


def test_spinquant_leaves_the_routers_of_experts_unrotated(made, tmp_path):
    found = failures(judge(*made("moe", "ct:spinquant"), tmp_path))
    assert [line.partition(": ")[0][-15:] for line in found] == ["mlp.gate.weight"] * 2
