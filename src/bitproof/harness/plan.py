"""What a run covers: backends, their recipes, and the user's files. Fails before any case runs."""

import os

import pytest
import torch
from _pytest.mark import ParameterSet

from bitproof.backends import BUILT_IN
from bitproof.devices import find_xla, open_device, xla_platform
from bitproof.errors import BadInput, CannotRun, unknown
from bitproof.harness.golden.folder import read_golden
from bitproof.harness.options import SUITES, Options
from bitproof.harness.subject import Subject, open_subjects
from bitproof.harness.tensors import list_tensors
from bitproof.recipes import RECIPES, Recipe

MAX_CPU_DEVICES = 16


def param(
    *values: object,
    backend: str,
    recipe: str | None,
    label: str = "",
    ranks: int = 0,
    devices: int = 0,
) -> ParameterSet:
    """Parameters of a case, with its id, its cell in the report, and the ranks that run it.

    `devices` is for ranks on XLA, which the case starts itself, through the `xla_ranks` fixture.
    """
    size = f"{ranks or devices}ranks" if ranks or devices else ""
    case_id = "-".join(filter(None, (backend, label or recipe, size)))
    marks = [pytest.mark.about(backend, recipe), pytest.mark.ranks(ranks, devices)]
    return pytest.param(*values, id=case_id, marks=marks)


class Plan:
    def __init__(self, options: Options) -> None:
        self.options, suite = options, SUITES[options.suite]
        names = (options.recipe or RECIPES) if "quantize" in suite.methods else ()
        self.recipes = [recipe for recipe in RECIPES.values() if recipe.name in names]
        self.tensors = list_tensors(options.tensors) if options.tensors else []
        self.golden = read_golden(options.golden) if options.golden else []
        self.worlds: list[int] = []
        self.xla_worlds: list[int] = []  # counts of XLA devices, which torchrun does not start
        if options.suite == "xla" or (options.suite == "grad-norm" and "xla" in options.device):
            self.xla_worlds, options.device = _xla_worlds(options), "xla"
            device = torch.device("xla")  # not opened: a TPU serves one process
        else:
            device = open_device(options.device)
            self.worlds = _worlds(options, device) if suite.ranks else []
        subjects, self.absent = open_subjects(options.backend, device, suite)
        self.subjects = {subject.name: subject for subject in subjects}
        self.offered: list[tuple[Subject, Recipe]] = []
        # (backend, recipe) -> why it is not offered
        self.unavailable = {
            (name, recipe.name): reason
            for name, reason in self.absent.items()
            for recipe in self.recipes
        }
        for subject in subjects:
            for recipe in self.recipes if hasattr(subject.backend, "quantize") else ():
                reason = subject.unavailable(recipe)
                if not reason and options.suite == "e2e-fp8":
                    reason = subject.untrainable(recipe)
                if reason:
                    self.unavailable[subject.name, recipe.name] = reason
                else:
                    self.offered.append((subject, subject.recipe(recipe)))
        self._enforce_requirements()

    def _enforce_requirements(self) -> None:
        required = set(self.options.require)
        known = ["all", "native", *BUILT_IN, *RECIPES, *self.options.backend]
        selected = {"all", "native", *self.subjects, *self.absent, *(r.name for r in self.recipes)}
        for name in sorted(required - selected - (set() if self.recipes else set(RECIPES))):
            if name in known:
                raise BadInput(f"--require {name}, but --backend or --recipe leaves it out")
            raise unknown("requirement", name, known)
        # An image lists the backends that it promises.
        promised = set(os.environ.get("BITPROOF_PROMISES", "").split(","))
        for name in sorted((required | promised) & self.absent.keys()):
            raise CannotRun(f"{name} is required here, but {self.absent[name]}")
        offering = {subject.name for subject, _ in self.offered}
        for (backend, recipe), reason in self.unavailable.items():
            idle = backend not in offering and backend in (*required, *self.options.backend)
            if idle or required & {"all", recipe}:
                raise CannotRun(f"{recipe} on {backend} is required but unavailable: {reason}")
        for subject, offered in self.offered if "native" in required else []:
            if (how := subject.arithmetic(offered)) != "native":
                raise CannotRun(f"--require native, but {offered.name} on {subject.name} is {how}")


def _worlds(options: Options, device: torch.device) -> list[int]:
    """The world sizes to run. Each rank needs a GPU of its own."""
    nodes, usual = options.cluster.nnodes, SUITES[options.suite].ranks
    if device.type == "cpu":
        return options.ranks or ([nodes] if nodes > 1 else list(usual))
    if device.type == "xla":
        raise BadInput(f"{options.suite} checks FSDP2, which does not run on XLA: see nox -s xla")
    if options.device != "cuda":
        raise BadInput("ranks take --device cpu or cuda: choose GPUs with CUDA_VISIBLE_DEVICES")
    gpus = nodes * torch.cuda.device_count()
    worlds = options.ranks or ([gpus] if nodes > 1 else [n for n in usual if n <= gpus])
    if (needed := max(worlds, default=min(usual))) > gpus:
        raise CannotRun(f"{needed} ranks need {needed} GPUs, and there are {gpus}")
    return worlds


def _xla_worlds(options: Options) -> list[int]:
    """The CPU makes as many XLA devices as it is asked for. A TPU host runs on all of its own."""
    if options.device not in ("xla", "cpu") or options.cluster.nnodes > 1:
        raise BadInput(f"on XLA, {options.suite} takes --device xla and one machine")
    find_xla()
    if xla_platform() == "CPU":
        if max(options.ranks, default=0) > MAX_CPU_DEVICES:
            raise BadInput(f"--ranks: at most {MAX_CPU_DEVICES} XLA devices share one CPU")
        return options.ranks or ([1, 2, 3, 4] if options.full else [1, 2, 4])
    from torch_xla._internal import tpu

    here = tpu.num_available_devices()
    if set(options.ranks) - {here}:
        raise BadInput(f"a TPU host runs on all of its {here} devices: leave out --ranks")
    return [here]
