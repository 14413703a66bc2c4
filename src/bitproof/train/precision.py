"""Puts a backend's low-precision layers into the model, and checks that they really ran."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from torch import nn

from bitproof.backends import Unsupported
from bitproof.backends.protocol import (
    Arithmetic,
    SupportsConvert,
    SupportsLinear,
    arithmetic_of,
    grouped_linear_of,
    offers,
)
from bitproof.errors import BadInput, CannotRun, Failed
from bitproof.quant import experts, shares
from bitproof.train import model as models
from bitproof.train import qat
from bitproof.train.backend import recipe_of
from bitproof.train.config.schema import Config
from bitproof.train.gemm_watcher import GemmWatcher
from bitproof.train.output.state import UNUSED, LayerUse


class Precision:
    def __init__(
        self,
        config: Config,
        backend: object,
        model: nn.Module,
        device: torch.device | None = None,
    ) -> None:
        self.config = config
        self.backend = backend
        self.model = model
        self.recipe = recipe_of(backend, config.recipe) if config.recipe else None
        self.high_precision = "bf16" if config.bf16 else "float32"
        # Why each layer stays in high precision. A layer of experts has the name of its weight.
        self.reasons = models.linear_layers(model, spare_routers=config.rules.quantize_experts)
        self.experts = {name: m for name, m in model.named_modules() if experts.has_experts(m)}
        for name, module in self.experts.items():
            why = experts.obstacle(module)
            if not config.rules.quantize_experts:
                why = "the run began when experts were not quantized"
            elif device and device.type == "xla":
                why = "XLA would compile anew for each size of a group"
            self.reasons |= {f"{name}.{weight}": why for weight in experts.projections(module)}
        if not self.recipe:
            self.reasons = dict.fromkeys(self.reasons, "fp8 is off")
        self.rounding: list[qat.FakeQuantizedLinear] = []
        self.grouped: dict[str, nn.Module] = {}  # the layers of the experts that were converted
        self.weights: dict[str, int] = {}
        self.left: dict[str, str] = {}

    @property
    def quantized(self) -> list[str]:
        return [name for name, why in self.reasons.items() if why is None]

    def _linear(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name.rpartition(".")[0] not in self.experts]

    def convert(self) -> None:
        if settings := self.config.qat:
            layers = qat.convert(self.model, settings)
            self.reasons |= dict.fromkeys(layers, qat.describe(settings))
            self.rounding = list(layers.values())
        self._convert_experts()
        weights = (name if name in self.grouped else f"{name}.weight" for name in self.quantized)
        recipes = dict.fromkeys(weights, self.config.recipe or "")
        reasons = {name: why for name, why in self.reasons.items() if why}
        self.weights, left = shares.count_weights(self.model, recipes, reasons, self.high_precision)
        self.left = left if self.recipe else {}
        self._convert_linear()

    def _convert_experts(self) -> None:
        for name, module in self.experts.items():
            own = {f"{name}.{weight}": weight for weight in experts.projections(module)}
            if not self.recipe or any(map(self.reasons.get, own)):
                continue
            try:
                layer_for = partial(grouped_linear_of, self.backend, recipe=self.recipe)
                experts.convert_experts(module, layer_for)
            except Unsupported as reason:
                self.reasons |= dict.fromkeys(own, str(reason))
                continue
            for key, weight in own.items():
                self.grouped[key] = cast(nn.Module, experts.layer_of(module, weight))

    def _convert_linear(self) -> None:
        if not self.recipe:
            return
        if not self.quantized:
            reasons = {why for why in self.reasons.values() if why}
            raise BadInput(f"fp8: no layer can run in it: {'; '.join(reasons)}")
        skip = self._linear(name for name, why in self.reasons.items() if why)
        gather = self.config.fp8_enable_fsdp_float8_all_gather
        try:
            if offers(self.backend, SupportsConvert):
                self.backend.convert(self.model, self.recipe, skip, gather)
                return
            assert offers(self.backend, SupportsLinear)  # `load_backend` requires one of the two
            for name in self._linear(self.quantized):
                linear = cast(nn.Linear, self.model.get_submodule(name))
                self.model.set_submodule(name, self.backend.linear(linear, self.recipe))
        except Unsupported as reason:
            raise CannotRun(f"{self.recipe.name} on {self.config.backend}: {reason}") from None

    def begin_step(self, number: int) -> None:
        if settings := self.config.qat:
            for layer in self.rounding:
                layer.enabled = number > settings.fake_quant_after_n_steps

    def arithmetic(self, device: torch.device) -> Arithmetic | None:
        return arithmetic_of(self.backend, self.recipe, device) if self.recipe else None

    def watcher(self, *, capture: bool) -> GemmWatcher:
        """With `capture`, it keeps the tensors of the last layer of each name, such as `q_proj`."""
        layers = {name: self.model.get_submodule(name) for name in self._linear(self.reasons)}
        return GemmWatcher(layers, self._linear(self.quantized) if capture else (), self.grouped)

    def require_quantized(self, watcher: GemmWatcher) -> None:
        """Stops the run if a layer that should be quantized fell back to high precision."""
        if plain := [name for name in self.quantized if watcher.counts[name]["plain"]]:
            raise Failed(
                f"low precision did not run: {len(plain)} of the {len(self.quantized)} layers "
                f"meant for {self.config.recipe} multiplied unquantized operands, as {plain[0]}"
            )

    def uses(self, watcher: GemmWatcher) -> dict[str, LayerUse]:
        """Each linear layer's precision and count of quantized GEMMs, for the summary."""
        uses = {}
        for name, why in self.reasons.items():
            if name not in watcher.counts:  # experts that were left
                uses[name] = LayerUse(precision=self.high_precision, why=why)
                continue
            if watcher.called and name not in watcher.called:  # on XLA, nothing is watched
                uses[name] = LayerUse(precision=UNUSED, why="the watched batch did not reach it")
                continue
            seen = watcher.counts[name]
            counts = {k: seen[k] if seen else None for k in ("forward", "backward")}
            precision = self.recipe.name if self.recipe and not why else self.high_precision
            uses[name] = LayerUse(precision=precision, why=why, **counts)
        return uses
