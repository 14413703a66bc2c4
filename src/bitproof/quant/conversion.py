"""Quantizes the linear layers and the experts of a model, and says why it leaves any alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from bitproof.errors import BadInput
from bitproof.quant import experts, shares
from bitproof.quant.elements import INPUT_DTYPES
from bitproof.quant.grouped import GroupedLinear
from bitproof.quant.layers import Linear
from bitproof.recipes import Recipe, as_recipe


@dataclass(frozen=True)
class Conversion:
    recipe: Recipe
    converted: list[str]
    skipped: dict[str, str]  # module name -> why it was left
    weights: dict[str, int] = field(default_factory=dict)  # a recipe or dtype -> elements in it
    left: dict[str, str] = field(default_factory=dict)  # a large weight's name -> why it was left

    def __str__(self) -> str:
        total = len(self.converted) + len(self.skipped)
        head = f"{self.recipe.name}: converted {len(self.converted)} of {total} linear layers"
        layers = (f"  left {name}: {why}" for name, why in self.skipped.items())
        others = {
            n: why for n, why in self.left.items() if n.rpartition(".")[0] not in self.skipped
        }
        return "\n".join([head, *layers, *shares.describe(self.weights, others)])


def convert(
    model: nn.Module, recipe: Recipe | str, *, skip: Iterable[str] = (), routers: bool = False
) -> Conversion:
    """Quantize in place each `nn.Linear` and module of experts, unless a glob in `skip` names it.

    Modules and parameters keep their identity, so hooks, tied weights and optimizers still hold.
    The layers that choose among experts are quantized only with `routers`.
    """
    recipe = as_recipe(recipe)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        # Conv1D is the transposed linear layer of GPT-2 in transformers.
        is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if is_linear or experts.has_experts(module):
            names.setdefault(module, []).append(name)

    skipped: dict[nn.Module, str] = {}
    for pattern in patterns:
        hits = [m for m, aliases in names.items() if any(fnmatchcase(a, pattern) for a in aliases)]
        if not hits:
            raise BadInput(f"skip pattern {pattern!r} matches no linear layer")
        skipped |= dict.fromkeys(hits, f"matches skip pattern {pattern!r}")
    for module, (name, *_) in names.items():
        is_spared = not routers and experts.is_router(name, model)
        why = "it is a router" if is_spared else _obstacle(module)
        if why and module not in skipped:
            skipped[module] = why

    converted = [module for module in names if module not in skipped]
    for module in converted:
        if experts.has_experts(module):
            experts.convert_experts(module, lambda w: GroupedLinear(len(w), recipe, w.device))
            continue
        module.__class__ = Linear
        assert isinstance(module, Linear)
        module._adopt(recipe)
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer) and parent.linear1 in converted:
            parent.linear1.register_forward_pre_hook(_keep_off_fast_path)
    reasons = {names[module][0]: why for module, why in skipped.items()}
    recipes = {
        f"{name}.{weight}".removeprefix("."): own.name
        for name, module in model.named_modules()
        for weight, own in quantized_weights(module).items()
    }
    counts = shares.count_weights(model, recipes, reasons)
    return Conversion(recipe, [names[module][0] for module in converted], reasons, *counts)


def quantized_weights(module: nn.Module) -> dict[str, Recipe]:
    """The recipe of each of the module's own weights that the runtime quantizes."""
    if isinstance(module, Linear):
        return {"weight": module.recipe}
    names = experts.projections(module) if experts.has_experts(module) else ()
    layers = {name: experts.layer_of(module, name) for name in names}
    return {name: each.recipe for name, each in layers.items() if isinstance(each, GroupedLinear)}


def _obstacle(module: nn.Module) -> str | None:
    """Why this module cannot be converted, or None if it can."""
    if experts.has_experts(module):
        return experts.obstacle(module)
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
