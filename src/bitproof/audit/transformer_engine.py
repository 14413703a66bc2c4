"""Asks a layer of Transformer Engine for its precision, since torch never sees its GEMMs.

This has not run on a GPU.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    parallel: bool
    elements: dict[str, str] = field(default_factory=dict)  # of x, w and dy. Empty without FP8
    scales: dict[str, float] = field(default_factory=dict)  # those in force under delayed scaling


def read_settings(module: Any, forward: Settings | None = None) -> Settings:
    """Before the backward pass, give the `forward` settings: their scales have moved on since."""
    meta = module.fp8_meta
    if forward is not None:
        if not forward.scales:
            return forward
        scales = forward.scales | {"dy": float(meta["scaling_bwd"].scale[0])}
        return Settings(forward.parallel, forward.elements, scales)
    parallel = getattr(module, "tp_size", 1) > 1
    if not module.fp8:
        return Settings(parallel)
    recipe = meta["recipe"]
    if getattr(recipe, "nvfp4", bool)():
        return Settings(parallel, dict.fromkeys(("x", "w", "dy"), "e2m1"))
    hybrid = recipe.fp8_format.name == "HYBRID"
    elements = {"x": "e4m3", "w": "e4m3", "dy": "e5m2" if hybrid else "e4m3"}
    in_force = meta["scaling_fwd"].scale.tolist() if recipe.delayed() else []
    return Settings(parallel, elements, dict(zip(("x", "w"), in_force, strict=False)))
