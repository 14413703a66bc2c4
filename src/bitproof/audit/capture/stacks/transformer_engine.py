"""Asks a layer of Transformer Engine for its precision, since torch never sees its GEMMs.

This has not run on a GPU.
"""

from typing import Any

from torch import nn

from bitproof.audit.capture import host
from bitproof.audit.events import Array

_SCALES = {"x": ("scaling_fwd", 0), "w": ("scaling_fwd", 1), "dy": ("scaling_bwd", 0)}


def is_layer(module: nn.Module) -> bool:
    return "fp8_meta" in vars(module)


def is_split(module: nn.Module) -> bool:
    return is_layer(module) and getattr(module, "tp_size", 1) > 1


def rounding(module: Any, tensor: str) -> tuple[str | None, Array | None]:
    """What x, w or dy is rounded to, and under delayed scaling the multiplier that is in force."""
    if not (is_layer(module) and module.fp8):
        return None, None
    recipe = module.fp8_meta["recipe"]
    if getattr(recipe, "nvfp4", bool)():
        return "e2m1", None
    element = "e5m2" if tensor == "dy" and recipe.fp8_format.name == "HYBRID" else "e4m3"
    side, index = _SCALES[tensor]
    return element, host.download(module.fp8_meta[side].scale[index]) if recipe.delayed() else None
