"""Recognises a linear layer by its parameters, whichever library or script defines it."""

import inspect
from dataclasses import dataclass

from torch import Tensor, nn

from bitproof.audit.capture import internals
from bitproof.audit.capture.stacks.deepspeed import shape_of

NORM = ("layer_norm_weight", "layer_norm_bias")  # as Transformer Engine and bitproof name them


@dataclass(frozen=True)
class Linear:
    """The names of a layer's parameters. FSDP2 changes the tensors under them."""

    weight_name: str
    bias_name: str | None = None
    normed: bool = False  # it normalizes its input first

    def weight(self, module: nn.Module) -> Tensor:
        return getattr(module, self.weight_name)

    def bias(self, module: nn.Module) -> Tensor | None:
        return getattr(module, self.bias_name) if self.bias_name else None


def is_stock(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is nn.Linear.forward


def has_no_gemm(module: nn.Module | None) -> bool:
    """Whether it is one of torch's modules that have a matrix, and run no GEMM operator on it."""
    convolutions = nn.Conv1d | nn.ConvTranspose1d
    return isinstance(module, nn.Embedding | nn.EmbeddingBag | convolutions)


def as_linear(module: nn.Module) -> Linear | None:
    """Any module with one matrix and at most one vector may be one. Its calls will show."""
    own = internals.own_parameters(module)
    if not own or has_no_gemm(module) or any(map(nn.parameter.is_lazy, own.values())):
        return None
    if is_stock(module) and "weight" in vars(module):  # pruning computes it in a hook
        return Linear("weight", "bias")
    dimensions = {name: len(shape_of(parameter)) for name, parameter in own.items()}
    matrices = [name for name, count in dimensions.items() if count > 1]
    vectors = [name for name, count in dimensions.items() if count == 1 and name not in NORM]
    if len(matrices) != 1 or dimensions[matrices[0]] != 2 or len(vectors) > 1:
        return None
    if any(True for child in internals.children(module).values() for _ in child.parameters()):
        return None
    return Linear(matrices[0], vectors[0] if vectors else None, normed=NORM[0] in own)


def is_transposed(module: nn.Module) -> bool:
    """transformers' Conv1D stores [in, out], which a square weight does not show."""
    return type(module).__name__ == "Conv1D"
