"""Runs `bitproof train`, once for each set of flags."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.numpy import load_file

from bitproof import cli
from bitproof.backends import Unsupported
from bitproof.backends.protocol import SupportsConvert
from bitproof.harness import forks
from bitproof.judge.check import Mismatch
from bitproof.train.resolve import load_config
from bitproof.train.state import SUMMARY, Summary

MAX_STEPS = 30
# Whatever the config says, a run writes to its own folder alone, and starts afresh.
_UNSET = (
    "resume_from_checkpoint auto_resume_from_checkpoints save_only_model save_strategy "
    "saves_per_epoch eval_strategy evals_per_epoch dp_shard_size dp_replicate_size strict"
)
HIGH_PRECISION = {"fp8": False, "recipe": None}


@dataclass
class Run:
    folder: Path

    @cached_property
    def summary(self):
        return Summary.model_validate_json(self.file(SUMMARY).read_text())

    @property
    def losses(self):
        return [step.loss for step in self.summary.steps]

    def file(self, pattern):
        if not (found := sorted(self.folder.glob(pattern))):
            raise Mismatch(f"the run left no {pattern}")
        return found[-1]

    def weights(self):
        self.file("model*.safetensors")
        files = sorted(self.folder.glob("model*.safetensors"))
        return {name: array for file in files for name, array in load_file(file).items()}


class Trainings:
    """One config on one backend."""

    def __init__(self, path, backend, options, scratch):
        ranks, self.fresh = max(options.ranks, default=2), not forking(options)
        self.path, self.config, self.ranks, self.scratch = path, load_config(path), ranks, scratch
        self.steps = min(self.config.max_steps or MAX_STEPS, MAX_STEPS)
        self.common = dict.fromkeys(_UNSET.split()) | {
            "backend": backend.name,
            "device": options.device,
            "num_processes": ranks,
            "max_steps": self.steps,
            "eval_steps": self.steps,
            "save_steps": max(self.steps // 3, 1),
            "use_tensorboard": True,
            "torch_compile": False,
        }
        self.backend, self.done = backend, {}

    def low_precision(self, recipe):
        """The flags of the recipe. Under --config, `fp8: false` stays as it is, and so fails."""
        flags = {"recipe": recipe.name} if self.config.fp8 else {}
        return flags | (
            {} if self.gathers(recipe) else {"fp8_enable_fsdp_float8_all_gather": False}
        )

    def gathers(self, recipe):
        """Whether weights are to travel as codes: asked for, and offered."""
        model = torch.nn.Sequential(torch.nn.Linear(128, 128, device=self.backend.device))
        try:
            self.backend.require(SupportsConvert).convert(model, recipe, [], True)
        except Unsupported:
            return False
        return self.config.fp8_enable_fsdp_float8_all_gather

    def main(self, recipe):
        capture = self.scratch / f"{recipe.name}.safetensors"
        return self.train(recipe.name, capture=capture, **self.low_precision(recipe)), capture

    def twin(self):
        return self.train("twin", **HIGH_PRECISION)

    def train(self, name, **flags):
        if name not in self.done:
            process = self.start(name, **flags)
            process.join()
            self.done[name] = process.exitcode
        if code := self.done[name]:
            said = self.output(name).rpartition("bitproof: ")[2][-3000:].strip()
            raise Mismatch(f"bitproof train ({name}) ended with code {code}: {said}")
        return Run(self.scratch / name)

    def start(self, name, **flags):
        flags = self.common | {"output_dir": self.scratch / name} | flags
        words = [f"--{k.replace('_', '-')}={'' if v is None else v}" for k, v in flags.items()]
        # A GEMM's bits may depend on its threads, so one rank gets no more than each of two.
        threads = {"OMP_NUM_THREADS": str(max(_cores() // self.ranks, 1))}
        log = self.scratch / f"{name}.log"
        return forks.start(
            cli.main, ["train", str(self.path), *words], log, threads, fresh=self.fresh
        )

    def output(self, name):
        return (self.scratch / f"{name}.log").read_text(errors="replace")


def forking(options):
    """Whether runs share their imports. A GPU's state does not fork."""
    return options.device == "cpu" and not options.full


def _cores():
    return len(os.sched_getaffinity(0))


def check_gap(check, recipe, name, losses, others):
    """The mean gap may be no larger a share of the loss than one rounding is of an operand."""
    roundoff = 2.0 ** -(recipe.input.format.mantissa_bits + 1)
    gap = sum(abs(a - b) for a, b in zip(losses, others, strict=True)) / len(losses)
    check.at_most(f"mean gap to {name}", gap, roundoff * sum(others) / len(others))
