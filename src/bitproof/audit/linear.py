"""Recognises a linear layer by its parameters, whichever library or script defines it."""

from dataclasses import dataclass

from torch import Tensor, nn

NORM = ("layer_norm_weight", "layer_norm_bias")  # as Transformer Engine and bitproof name them


@dataclass(frozen=True)
class Linear:
    """The names of a layer's parameters. FSDP2 changes the tensors under them."""

    weight_name: str
    bias_name: str | None
    normed: bool = False  # it normalizes its input first

    def weight(self, module: nn.Module) -> Tensor:
        return getattr(module, self.weight_name)

    def bias(self, module: nn.Module) -> Tensor | None:
        return getattr(module, self.bias_name) if self.bias_name else None


def is_stock(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)


def is_transformer_engine(module: nn.Module) -> bool:
    return hasattr(module, "fp8_meta")


def as_linear(module: nn.Module) -> Linear | None:
    """Any module with one matrix and at most one vector may be one. Its calls will show."""
    own = {name: p for name, p in module._parameters.items() if p is not None and p.ndim}
    if not own or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return None
    if is_stock(module) and "weight" in vars(module):  # pruning computes it in a hook
        return Linear("weight", None if module.bias is None else "bias")
    matrices = [name for name, p in own.items() if p.ndim > 1]
    vectors = [name for name in own if name not in (*matrices, *NORM)]
    if len(matrices) != 1 or own[matrices[0]].ndim != 2 or len(vectors) > 1:
        return None
    if any(True for child in module.children() for _ in child.parameters()):
        return None
    return Linear(matrices[0], vectors[0] if vectors else None, normed=NORM[0] in own)
