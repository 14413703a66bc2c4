"""A step of `bitproof train` on 2 ranks: SmolLM2-135M's shapes, random weights, 512 tokens each."""

import subprocess
import sys

from sample_model import REAL_SHAPES, make_config
from timing import OURS, record

from bitproof.backends import Unsupported
from bitproof.judge.check import Mismatch
from bitproof.train.output.state import SUMMARY, Summary

ROUNDS = 2  # runs of each contender, in turns
STEPS = 3  # in each run; the first is not timed


def train(config, device, *flags):
    common = f"--max-steps={STEPS} --sequence-len=512 --micro-batch-size=1 --no-torch-compile"
    common += f" --num-processes=2 --device={device} --save-strategy=no --val-set-size=0"
    command = [sys.executable, "-P", "-m", "bitproof", "train", config, *common.split(), *flags]
    out = config.parent / "out"
    run = subprocess.run([*command, f"--output-dir={out}"], capture_output=True, text=True)
    if run.returncode:
        raise (Unsupported if run.returncode == 3 else Mismatch)(run.stderr[-2000:])
    return Summary.model_validate_json((out / SUMMARY).read_text())


def test_training_step(check, backend, peers, options, tmp_path):
    config = make_config(tmp_path, options.seed, shapes=REAL_SHAPES)
    flags = {OURS: []} | {peer.name: [f"--backend={peer.name}"] for peer, _ in peers("current")}
    if "transformer_engine" in flags:
        flags["transformer_engine"].append("--no-fp8-enable-fsdp-float8-all-gather")
    flags["float32"] = ["--no-fp8", "--no-bf16"]
    times = {name: [] for name in flags}
    runs = {}
    for _ in range(ROUNDS):
        for name in flags:
            runs[name] = train(config, backend.device.type, *flags[name])
            times[name] += [step.seconds for step in runs[name].steps[1:]]
    facts = {
        name: f"first call {run.steps[0].seconds:.2f} s, peak {run.peak_memory / 2**20:.0f} MiB"
        for name, run in runs.items()
    }
    record(check, times, facts)
    uses = runs[OURS].layers.values()
    check.at_most("layers that were not quantized", sum(use.forward != 1 for use in uses), 2)
