"""What a run covers: backends, their recipes, world sizes and the user's files.

Whatever is wrong with these is found here, before any case runs.
"""

import os

import pytest
import torch
from _pytest.mark import ParameterSet

from bitproof.backends import BUILT_IN
from bitproof.backends.protocol import SupportsQuantize
from bitproof.devices import find_xla, open_device, xla_platform
from bitproof.errors import BadInput, CannotRun, unknown
from bitproof.harness.options import Options
from bitproof.judge.backend import BackendUnderTest, open_backends
from bitproof.judge.findings import with_own
from bitproof.judge.results import Coverage
from bitproof.recipes import RECIPES, Recipe
from bitproof.stored.findings import read_findings, stock_findings
from bitproof.stored.golden.folder import read_golden
from bitproof.stored.tensors import list_tensors, not_judged

MAX_CPU_DEVICES = 16


def param(
    *values: object,
    backend: str,
    recipe: str | None,
    label: str = "",
    ranks: int = 0,
    devices: int = 0,
) -> ParameterSet:
    """The parameters of a case, with its id, its backend and recipe, and the ranks that run it.

    `devices` is for ranks on XLA, which the case starts itself, through the `xla_ranks` fixture.
    """
    size = f"{ranks or devices}ranks" if ranks or devices else ""
    case_id = "-".join(filter(None, (backend, label or recipe, size)))
    marks = [pytest.mark.about(backend, recipe), pytest.mark.ranks(ranks, devices)]
    return pytest.param(*values, id=case_id, marks=marks)


class Plan:
    def __init__(self, options: Options) -> None:
        self.options = options
        suite = options.definition
        own_findings = read_findings(options.findings) if options.findings else []
        self.recipes = [RECIPES[name] for name in options.recipes]
        self.tensors = list_tensors(options.tensors) if options.tensors else []
        self.warnings = not_judged(options.tensors, self.tensors) if options.tensors else []
        self.golden = read_golden(options.golden) if options.golden else []
        self.worlds: list[int] = []
        self.xla_worlds: list[int] = []  # counts of XLA devices, which torchrun does not start
        device = self._choose_device()
        opened, self.absent = open_backends(
            options.backend, suite.backends, suite.methods, device, stock_findings()
        )
        self.backends = {backend.name: backend for backend in opened}
        # Each recipe that a backend offers, in that backend's own definition.
        self.offered: list[tuple[BackendUnderTest, Recipe]] = []
        # For the name of a backend and of a recipe that it does not offer, the reason.
        self.unavailable = {
            (name, recipe.name): reason
            for name, reason in self.absent.items()
            for recipe in self.recipes
        }
        for backend in opened:
            backend.findings = with_own(backend.findings, own_findings, backend.name, device.type)
            if backend.offers(SupportsQuantize):
                self._probe_recipes(backend)
            self.warnings += backend.warnings()
        self._enforce_requirements()

    def needs(self) -> dict[str, Coverage]:
        """For each backend, what shows that it was checked. torch-xla has casts and no recipes."""
        suite = self.options.definition
        return {
            name: "casts" if suite.has_recipes and not b.offers(SupportsQuantize) else suite.needs
            for name, b in self.backends.items()
        }

    def _choose_device(self) -> torch.device:
        """Also settles the world sizes, which depend on the device."""
        options = self.options
        xla_ranks = options.definition.xla_ranks
        if xla_ranks == "always" or (xla_ranks == "on_request" and "xla" in options.device):
            self.xla_worlds = _xla_worlds(options)
            options.device = "xla"
            return torch.device("xla")  # the ranks open it, since a TPU serves only one process
        device = open_device(options.device)
        if options.definition.ranks:
            self.worlds = _worlds(options, device)
            usual = options.definition.ranks
            if not options.ranks and options.cluster.nnodes == 1 and len(self.worlds) < len(usual):
                most = max(self.worlds)
                self.warnings.append(f"{most} GPUs are visible, so no case runs on more ranks")
        return device

    def _probe_recipes(self, backend: BackendUnderTest) -> None:
        for recipe in self.recipes:
            reason = backend.why_no_recipe(recipe)
            if not reason and self.options.definition.needs_layers:
                reason = backend.why_no_layer(recipe)
            if reason:
                self.unavailable[backend.name, recipe.name] = reason
            else:
                self.offered.append((backend, backend.recipe(recipe)))

    def _enforce_requirements(self) -> None:
        required = set(self.options.require)
        known = ["all", "native", *BUILT_IN, *RECIPES, *self.options.backend]
        selected = {"all", "native", *self.backends, *self.absent, *(r.name for r in self.recipes)}
        for name in sorted(required - selected):
            if name in known:
                raise BadInput(f"--require {name}, but --backend or --recipe leaves it out")
            raise unknown("requirement", name, known)
        # An image lists the backends that it promises.
        promised = set(os.environ.get("BITPROOF_PROMISES", "").split(","))
        for name in sorted((required | promised) & self.absent.keys()):
            raise CannotRun(f"{name} is required here, but {self.absent[name]}")
        offering = {backend.name for backend, _ in self.offered}
        for (name, recipe), reason in self.unavailable.items():
            idle = name not in offering and name in (*required, *self.options.backend)
            if idle or required & {"all", recipe}:
                raise CannotRun(f"{recipe} on {name} is required but unavailable: {reason}")
        for backend, offered in self.offered if "native" in required else []:
            if (how := backend.arithmetic(offered)) != "native":
                raise CannotRun(f"--require native, but {offered.name} on {backend.name} is {how}")


def _worlds(options: Options, device: torch.device) -> list[int]:
    """The world sizes to run. Each rank needs a GPU of its own."""
    nodes = options.cluster.nnodes
    usual = options.definition.ranks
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
