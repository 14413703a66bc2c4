"""Turns the linear layers of a model into quantized ones, and says why it leaves any alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from bitproof.errors import BadInput
from bitproof.quant.elements import INPUT_DTYPES
from bitproof.quant.layers import Linear
from bitproof.recipes import Recipe, as_recipe


@dataclass(frozen=True)
class Conversion:
    recipe: Recipe
    converted: list[str]
    skipped: dict[str, str]  # module name -> why it was left

    def __str__(self) -> str:
        total = len(self.converted) + len(self.skipped)
        head = f"{self.recipe.name}: converted {len(self.converted)} of {total} linear layers"
        return "\n".join([head, *(f"  left {name}: {why}" for name, why in self.skipped.items())])


def convert(model: nn.Module, recipe: Recipe | str, *, skip: Iterable[str] = ()) -> Conversion:
    """Quantize every `nn.Linear` in place, except those whose name matches a glob in `skip`.

    Modules and parameters keep their identity, so hooks, tied weights and optimizers still hold.
    """
    recipe = as_recipe(recipe)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        # Conv1D is the transposed linear layer of GPT-2 in transformers.
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
            names.setdefault(module, []).append(name)

    skipped: dict[nn.Module, str] = {}
    for pattern in patterns:
        hits = [m for m, aliases in names.items() if any(fnmatchcase(a, pattern) for a in aliases)]
        if not hits:
            raise BadInput(f"skip pattern {pattern!r} matches no linear layer")
        skipped |= dict.fromkeys(hits, f"matches skip pattern {pattern!r}")
    for module in names:
        if module not in skipped and (why := _obstacle(module)):
            skipped[module] = why

    converted = [module for module in names if module not in skipped]
    for module in converted:
        module.__class__ = Linear
        assert isinstance(module, Linear)
        module._adopt(recipe)
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer) and parent.linear1 in converted:
            parent.linear1.register_forward_pre_hook(_keep_off_fast_path)
    return Conversion(
        recipe,
        [names[module][0] for module in converted],
        {names[module][0]: why for module, why in skipped.items()},
    )


def _obstacle(module: nn.Module) -> str | None:
    """Why this module cannot be converted, or None if it can."""
    if isinstance(module, Linear):
        return f"already quantized, with {module.recipe.name}"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it"
    if type(module) is not nn.Linear:
        return f"{type(module).__name__} is not a plain nn.Linear, and may compute something else"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if module.weight.dtype not in INPUT_DTYPES:
        return f"its weight is {module.weight.dtype}"
    return None


def _keep_off_fast_path(module: nn.Module, args: object) -> None:
    """In inference, TransformerEncoderLayer bypasses its linear layers unless one has a hook."""
