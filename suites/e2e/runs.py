"""Runs `bitproof train`, once for each set of flags."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.numpy import load_file
from survey import survey

from bitproof import cli
from bitproof.audit.conclude import conclude
from bitproof.audit.launch import command
from bitproof.audit.launch.settings import Settings
from bitproof.audit.record import read_records
from bitproof.backends import Unsupported
from bitproof.harness import forks
from bitproof.judge.check import Mismatch
from bitproof.report.model import Report
from bitproof.train.config.optimizer_names import PACKAGES
from bitproof.train.config.resolve import load_config
from bitproof.train.config.stand_ins import UNSET, steps_of
from bitproof.train.output.state import SUMMARY, Summary

AUDITED_STEPS = 2  # a stale weight shows only in the second
HIGH_PRECISION = {"fp8": False, "recipe": None}


@dataclass
class Run:
    folder: Path

    @cached_property
    def summary(self):
        return Summary.model_validate_json(self.file(SUMMARY).read_text())

    @property
    def records(self):
        return self.folder.with_name(f"{self.folder.name}-audit")

    @cached_property
    def audit(self):
        return conclude(Report(session="audit", started=""), read_records(self.records))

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
    """The training runs of one config on one backend. Each runs once, and checks share it."""

    def __init__(self, path, backend, options, ranks, scratch, *, audits):
        self.path = path
        self.config = load_config(path).model_copy(update={"unfrozen_parameters": []})
        self.backend = backend
        self.scratch = scratch
        self.ranks = ranks
        self.fresh = not options.forks_trainings
        self.audits = audits
        self.traces_only = options.forks_trainings and not options.config
        self.steps = steps_of(self.config)
        # `stand_ins` tells the user of each of these that overrides their config.
        self.common = dict.fromkeys(" ".join(UNSET.values()).split()) | {
            "backend": backend.name,
            "device": options.device,
            "num_processes": self.ranks,
            "max_steps": self.steps,
            "eval_steps": self.steps,
            "save_steps": max(self.steps // 3, 1),
            "use_tensorboard": True,
            "torch_compile": False,
            "deterministic": self.config.deterministic is not False,
        }
        if options.simulate:
            self.common["simulate"] = options.simulate
        self.processes = {}  # of the runs that checks share, by name
        self.reference = None  # the gradient checks keep their expected values here

    @cached_property
    def survey(self):
        return survey(self.config)

    def low_precision(self, recipe):
        """The flags that select the recipe. A user's `fp8: false` is kept, so that checks fail."""
        flags = {"recipe": recipe.name} if self.config.fp8 else {}
        return flags | (
            {} if self.gathers(recipe) else {"fp8_enable_fsdp_float8_all_gather": False}
        )

    def gathers(self, recipe):
        """Whether the config asks for a quantized all-gather, and the backend offers one."""
        asked = self.config.fp8_enable_fsdp_float8_all_gather
        return asked and not self.backend.why_no_gather(recipe)

    def on_one_rank(self):
        """The flags with which one rank accumulates the micro batches of all."""
        micro_batches = self.ranks * self.config.gradient_accumulation_steps
        return {"num_processes": 1, "gradient_accumulation_steps": micro_batches}

    def main(self, recipe):
        """The low-precision run. With `audits`, its first steps are audited."""
        return self.train(recipe.name, audited=self.audits, **self.low_precision(recipe))

    def twin(self):
        """The same run in high precision."""
        return self.train("twin", **HIGH_PRECISION)

    def start_compiled(self, recipe):
        """Starts the low-precision run under `torch.compile`, and returns its name."""
        name = f"{recipe.name}-compiled"
        if name not in self.processes:
            flags = self.low_precision(recipe) | {"torch_compile": True}
            if self.traces_only:  # every rank would trace the same graph
                flags |= self.on_one_rank()
            self.processes[name] = self.start(name, **flags)
        return name

    def train(self, name, **flags):
        """A run that exits with an error fails each check that needs it, before any comparison."""
        resharded = flags.get("num_processes", self.ranks) != self.ranks and self.config.fsdp_config
        if resharded and "resume_from_checkpoint" in flags and self.config.optimizer in PACKAGES:
            raise Unsupported(f"{self.config.optimizer} resumes only on the same number of shards")
        if name not in self.processes:
            self.processes[name] = self.start(name, **flags)
        self.processes[name].join()
        if code := self.processes[name].exitcode:
            said = self.output(name).rpartition("bitproof: ")[2][-3000:].strip()
            if "does not have a deterministic implementation" in said:
                raise Unsupported(f"set `deterministic: false` in the config: {said[-600:]}")
            raise Mismatch(f"bitproof train ({name}) ended with code {code}: {said}")
        return Run(self.scratch / name)

    def start(self, name, *, audited=False, **flags):
        flags = self.common | {"output_dir": self.scratch / name} | flags
        words = [f"--{k.replace('_', '-')}={_as_flag(v)}" for k, v in flags.items()]
        # A GEMM's bits may depend on the thread count, so a rank gets the same count in every run.
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(_cores() // self.ranks, 1))
        variables = {"OMP_NUM_THREADS": threads}
        if audited:
            records = Run(self.scratch / name).records
            records.mkdir()
            variables |= command.environment(Settings(str(records), last=AUDITED_STEPS), os.environ)
        log = self.scratch / f"{name}.log"
        main = _traced_only if flags["torch_compile"] and self.traces_only else cli.main
        return forks.start(
            main, ["train", str(self.path), *words], log, variables, fresh=self.fresh
        )

    def output(self, name):
        return (self.scratch / f"{name}.log").read_text(errors="replace")


def _traced_only(words):
    """Dynamo and AOTAutograd run. Inductor's C++ is slow to build, and no GPU would run it."""
    torch.compiler.set_stance(force_backend="aot_eager")
    return cli.main(words)


def _as_flag(value):
    return "" if value is None else json.dumps(value) if isinstance(value, list) else value


def _cores():
    return len(os.sched_getaffinity(0))


def check_gap(check, recipe, name, losses, others):
    """The two losses may differ on average by 6.25% under E4M3, and by 25% under E2M1.

    That is the relative size of one rounding. It is a chosen limit, and not a derived bound.
    """
    roundoff = 2.0 ** -(recipe.input.format.mantissa_bits + 1)
    gap = sum(abs(a - b) for a, b in zip(losses, others, strict=True)) / len(losses)
    check.at_most(f"mean gap to {name}", gap, roundoff * sum(others) / len(others))
