"""Puts a backend's low-precision layers into the model, and checks that they really ran."""

from typing import cast

import torch
from torch import nn

from bitproof.backends import Unsupported
from bitproof.backends.protocol import (
    Arithmetic,
    SupportsConvert,
    SupportsLinear,
    arithmetic_of,
    offers,
)
from bitproof.errors import BadInput, CannotRun, Failed
from bitproof.train import model as models
from bitproof.train import qat
from bitproof.train.backend import recipe_of
from bitproof.train.config import Config
from bitproof.train.gemm_watcher import GemmWatcher
from bitproof.train.state import UNUSED, LayerUse


class Precision:
    def __init__(self, config: Config, backend: object, model: nn.Module) -> None:
        self.config = config
        self.backend = backend
        self.model = model
        self.recipe = recipe_of(backend, config.recipe) if config.recipe else None
        self.reasons = models.linear_layers(model)  # why each layer stays in high precision
        if not self.recipe:
            self.reasons = dict.fromkeys(self.reasons, "fp8 is off")
        self.quantized = [name for name, why in self.reasons.items() if why is None]
        self.rounding: list[qat.FakeQuantizedLinear] = []

    def convert(self) -> None:
        if settings := self.config.qat:
            layers = qat.convert(self.model, settings)
            self.reasons |= dict.fromkeys(layers, qat.describe(settings))
            self.rounding = list(layers.values())
        if not self.recipe:
            return
        if not self.quantized:
            reasons = {why for why in self.reasons.values() if why}
            raise BadInput(f"fp8: no layer can run in it: {'; '.join(reasons)}")
        skip = [name for name, why in self.reasons.items() if why]
        gather = self.config.fp8_enable_fsdp_float8_all_gather
        try:
            if offers(self.backend, SupportsConvert):
                self.backend.convert(self.model, self.recipe, skip, gather)
                return
            assert offers(self.backend, SupportsLinear)  # `load_backend` requires one of the two
            for name in self.quantized:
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
        layers = {name: self.model.get_submodule(name) for name in self.reasons}
        return GemmWatcher(layers, self.quantized if capture else ())

    def require_quantized(self, watcher: GemmWatcher) -> None:
        """Stops the run if a layer that should be quantized fell back to high precision."""
        if plain := [name for name in self.quantized if watcher.counts[name]["plain"]]:
            raise Failed(
                f"low precision did not run: {len(plain)} of the {len(self.quantized)} layers "
                f"meant for {self.config.recipe} multiplied unquantized operands, as {plain[0]}"
            )

    def uses(self, watcher: GemmWatcher) -> dict[str, LayerUse]:
        """Each linear layer's precision and count of quantized GEMMs, for the summary."""
        high_precision = "bf16" if self.config.bf16 else "float32"
        uses = {}
        for name, why in self.reasons.items():
            if watcher.called and name not in watcher.called:  # on XLA, nothing is watched
                uses[name] = LayerUse(precision=UNUSED, why="the watched batch did not reach it")
                continue
            seen = watcher.counts[name]
            counts = {k: seen[k] if seen else None for k in ("forward", "backward")}
            precision = self.recipe.name if self.recipe and not why else high_precision
            uses[name] = LayerUse(precision=precision, why=why, **counts)
        return uses
