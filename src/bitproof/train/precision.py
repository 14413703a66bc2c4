"""Puts a backend's low-precision layers into the model, and holds the run to that."""

from typing import Any

import torch
from torch import nn

from bitproof.backends import Unsupported
from bitproof.errors import BadInput, CannotRun, Failed
from bitproof.train import model as models
from bitproof.train.audit import Audit
from bitproof.train.config import Config
from bitproof.train.state import LayerUse


class Precision:
    def __init__(self, config: Config, backend: Any, model: nn.Module) -> None:
        self.config, self.backend, self.model = config, backend, model
        self.recipe = models.recipe_of(backend, config.recipe) if config.recipe else None
        self.reasons = models.linear_layers(model)
        if not self.recipe:
            self.reasons = dict.fromkeys(self.reasons, "fp8 is off")
        self.quantized = [name for name, why in self.reasons.items() if why is None]

    def convert(self) -> None:
        if not self.recipe:
            return
        if not self.quantized:
            raise BadInput(f"fp8: no layer can run in it: {'; '.join({*self.reasons.values()})}")  # type: ignore[arg-type]
        skip = [name for name, why in self.reasons.items() if why]
        gather = self.config.fp8_enable_fsdp_float8_all_gather
        try:
            if hasattr(self.backend, "convert"):
                self.backend.convert(self.model, self.recipe, skip, gather)
                return
            for name in self.quantized:
                layer = self.backend.linear(self.model.get_submodule(name), self.recipe)
                self.model.set_submodule(name, layer)
        except Unsupported as reason:
            raise CannotRun(f"{self.recipe.name} on {self.config.backend}: {reason}") from None

    def arithmetic(self, device: torch.device) -> str | None:
        if not self.recipe:
            return None
        if not hasattr(self.backend, "is_native"):
            return "emulated" if device.type == "cpu" else "undeclared"
        return "native" if self.backend.is_native(self.recipe, device) else "emulated"

    def audit(self, *, capture: bool) -> Audit:
        """Captures the last layer of each kind, which is one decoder block's worth."""
        last = {name.rpartition(".")[2]: name for name in self.quantized if capture}
        return Audit({name: self.model.get_submodule(name) for name in self.reasons}, last.values())

    def uses(self, audit: Audit) -> dict[str, LayerUse]:
        """What the audit saw. A layer that fell back to high precision stops the run."""
        uses, high = {}, "bf16" if self.config.bf16 else "float32"
        for name, why in self.reasons.items():
            seen = audit.counts[name]
            counts = {k: seen[k] if seen else None for k in ("forward", "backward")}
            precision = self.recipe.name if self.recipe and not why else high
            uses[name] = LayerUse(precision=precision, why=why, **counts)
        if plain := [name for name in self.quantized if audit.counts[name]["plain"]]:
            raise Failed(
                f"low precision did not run: {len(plain)} of the {len(self.quantized)} layers "
                f"meant for {self.config.recipe} multiplied unquantized operands, as {plain[0]}"
            )
        return uses
