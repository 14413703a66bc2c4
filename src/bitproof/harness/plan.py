"""What a run covers: backends, their recipes, world sizes and the user's files.

Whatever is wrong with these is found here, before any case runs.
"""

import os
from typing import Any

import pytest
import torch
from _pytest.mark import ParameterSet

from bitproof import simulate
from bitproof.backends import BUILT_IN
from bitproof.backends.protocol import SupportsGemm
from bitproof.backends.runtime import Runtime
from bitproof.devices import open_device, require_shared_gpu, xla_warnings
from bitproof.errors import BadInput, CannotRun, unknown
from bitproof.exports.gate import Gate
from bitproof.harness import worlds
from bitproof.harness.model_shapes import model_gemms
from bitproof.harness.options import Options
from bitproof.judge.backend import BackendUnderTest, open_backends
from bitproof.judge.findings import with_own
from bitproof.judge.results import Coverage
from bitproof.quant.xla import why_inexact
from bitproof.recipes import RECIPES, Recipe
from bitproof.stored.checkpoint.export import Export
from bitproof.stored.checkpoint.loading import require_loader
from bitproof.stored.findings import read_findings, stock_findings
from bitproof.stored.golden.folder import read_golden
from bitproof.stored.tensors import list_tensors, not_judged

_SIMULATED = (
    "the {} is simulated on a CPU. This run shows nothing of streams, NCCL, Triton or "
    "Transformer Engine's kernels"
)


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
        self.model_gemms = model_gemms(options.model, options.full) if options.model else []
        self.gate = None
        if options.quantized and options.original:
            export = Export(options.quantized, options.original)
            self.gate = Gate(export, open_device(options.device))
            self.warnings += export.warnings
            if options.load:
                require_loader(export.quantization.method)
        # JSON that takes long to work out while collecting. Ranks get the leading process's.
        self.memo: dict[str, Any] = {}
        self.worlds: list[int] = []
        self.xla_worlds: list[int] = []  # counts of XLA devices, which torchrun does not start
        if options.simulate:
            simulate.install(options.simulate)
            self.warnings.append(_SIMULATED.format(options.simulate))
        device = self._choose_device()
        stock = [] if options.no_findings else stock_findings()
        opened, self.absent = open_backends(
            options.backend, suite.backends, suite.methods, device, stock
        )
        self.backends = {backend.name: backend for backend in opened}
        # Each recipe that a backend offers, in that backend's own definition.
        self.offered: list[tuple[BackendUnderTest, Recipe]] = []
        # For the name of a backend and of a recipe that it does not offer, the reason.
        self.unavailable = {
            (name, recipe): reason
            for name, reason in self.absent.items()
            for recipe in options.recipes
        }
        # The same two for a backend with GEMMs and no quantizer. `--require` asks nothing of these.
        self.bare_gemms: list[tuple[BackendUnderTest, Recipe]] = []
        self.no_bare_gemm: dict[tuple[str, str], str] = {}
        for backend in opened:
            backend.findings = with_own(backend.findings, own_findings, backend.name, device.type)
            if device.type == "xla" and not self.xla_worlds:
                _require_exact(backend)
            if backend.quantizes:
                self._probe_recipes(backend)
            elif backend.offers(SupportsGemm):
                self._probe_gemms(backend)
            self.warnings += backend.warnings()
        self._enforce_requirements()

    def needs(self) -> dict[str, Coverage]:
        """For each backend, what shows that it was checked. Some have no quantizer."""
        suite = self.options.definition
        return {
            name: "casts" if suite.has_recipes and not b.quantizes else suite.needs
            for name, b in self.backends.items()
        }

    def _choose_device(self) -> torch.device:
        """Also settles the world sizes, which depend on the device."""
        options = self.options
        suite = options.definition
        if options.has_xla_ranks:
            self.xla_worlds = worlds.on_xla(options)
            self.warnings += xla_warnings()
            options.device = "xla"
            return torch.device("xla")  # the ranks open it, since a TPU serves only one process
        if suite.ranks or suite.one_world:
            self.worlds = worlds.under_torchrun(options)
            self.warnings += worlds.warnings(options, self.worlds)
        device = open_device(options.device)
        if suite.one_world and device.type == "cuda":
            require_shared_gpu()  # other suites' ranks refuse for themselves, as they start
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

    def _probe_gemms(self, backend: BackendUnderTest) -> None:
        for recipe in self.recipes:
            if reason := backend.why_no_gemm(recipe):
                self.no_bare_gemm[backend.name, recipe.name] = reason
            else:
                self.bare_gemms.append((backend, backend.recipe(recipe)))

    def _enforce_requirements(self) -> None:
        required = set(self.options.require)
        known = ["all", "native", *BUILT_IN, *RECIPES, *self.options.backend]
        selected = {"all", "native", *self.backends, *self.absent, *(r.name for r in self.recipes)}
        for name in sorted(required - selected):
            if name in known:
                raise BadInput(f"--require {name}, but --backend or --recipe leaves it out")
            raise unknown("requirement", name, known)
        if "native" in required and (gpu := self.options.simulate):
            raise CannotRun(f"--require native, but the {gpu} is simulated")
        # An image lists the backends that it promises.
        promised = set(os.environ.get("BITPROOF_PROMISES", "").split(","))
        for name in sorted((required | promised) & self.absent.keys()):
            raise CannotRun(f"{name} is required here, but {self.absent[name]}")
        offering = {backend.name for backend, _ in self.offered}
        for (name, recipe), reason in self.unavailable.items():
            if required & {recipe, "all"}:
                raise CannotRun(f"{recipe} on {name} is required but unavailable: {reason}")
        for name in [n for n in (*self.options.backend, *sorted(required)) if n not in offering]:
            if why := {r: text for (of, r), text in self.unavailable.items() if of == name}:
                reasons = "; ".join(dict.fromkeys(why.values()))
                raise CannotRun(f"{name} offers none of {', '.join(why)}: {reasons}")
        for backend, offered in [*self.offered, *self.bare_gemms] if "native" in required else []:
            how = backend.arithmetic(offered)
            if how != "native":
                raise CannotRun(f"--require native, but {offered.name} on {backend.name} is {how}")


def _require_exact(backend: BackendUnderTest) -> None:
    """Without a true float64, the runtime's cases would fail on a sound device."""
    if isinstance(backend.adapter, Runtime) and (why := why_inexact(backend.device)):
        raise CannotRun(
            f"{backend.name} cannot match the oracle's bits on this device: {why}. "
            "--backend torch_xla checks the device's own casts"
        )
