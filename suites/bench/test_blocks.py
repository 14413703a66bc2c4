"""The whole checkpoint command on a static FP8 export, against a script with one forward pass."""

import json
import shutil
import subprocess
import sys
import time

import torch
import transformers
from safetensors.torch import load_file, save_file
from sample_model import REAL_SHAPES
from timing import OURS, record

from bitproof.exports.tokens import LENGTH

FORWARD = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    model(torch.randint(model.config.vocab_size, (4, {LENGTH})))
"""
# A child's peak starts at its parent's, so a small process stands between this one and the command.
PEAK = """
import resource, subprocess, sys
code = subprocess.call([sys.executable, *sys.argv[1:]])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


@torch.no_grad()
def write(folder, layers):
    config = REAL_SHAPES | {"num_hidden_layers": layers, "tie_word_embeddings": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    scales = {}
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            note = lambda _, x, name=name: scales.update({name: x[0].abs().max() / 448})  # noqa: E731
            module.register_forward_pre_hook(note)
    model.model(torch.randint(model.config.vocab_size, (4, LENGTH)))
    model.bfloat16().save_pretrained(folder / "original")
    export = shutil.copytree(folder / "original", folder / "export")
    tensors = load_file(folder / "original/model.safetensors")
    for name, input_scale in scales.items():
        weight = tensors[f"{name}.weight"].float()
        tensors[f"{name}.weight_scale"] = scale = weight.abs().max() / 448
        tensors[f"{name}.weight"] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}.input_scale"] = input_scale
    save_file(tensors, export / "model.safetensors")
    described = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (export / "hf_quant_config.json").write_text(json.dumps(described))
    folders = "--quantized", export, "--original", folder / "original", "--results", folder
    return "-m", "bitproof", "check", "checkpoint", *folders


def cost(words):
    """Its exit code, its seconds, and the MiB of its largest process."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", PEAK, *words], capture_output=True, text=True)
    return done.returncode, time.perf_counter() - start, int(done.stdout.split()[-1]) / 1024


def test_blocks(check, backend, tmp_path):
    layers = REAL_SHAPES["num_hidden_layers"]
    commands = {
        OURS: write(tmp_path / "whole", layers),
        "a tenth of the layers": write(tmp_path / "tenth", layers // 10),
        "one forward pass": ("-c", FORWARD, tmp_path / "whole/original"),
    }
    rounds = [{name: cost(words) for name, words in commands.items()} for _ in range(3)]
    times = {name: [costs[name][1] for costs in rounds] for name in commands}
    record(check, times, {name: f"peak {rounds[-1][name][2]:.0f} MiB" for name in commands})
    check.at_most("commands that failed", sum(own[0] != 0 for own in rounds[-1].values()), 0)
