"""A weight that exists only as codes: what a layer sees after FSDP2's quantized all-gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.quant.ops import quantize, unflatten
from bitproof.quant.tensor import Quantized
from bitproof.recipes import Spec

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default, aten.view.default, aten.as_strided.default)


class QuantizedWeight(Tensor):
    """A tensor with the weight's shape and dtype, which takes its gradient but holds only codes.

    Only a quantized layer can read it.

    `parts` are the flattened rowwise copy, then the flattened columnwise one. For the weight
    of a grouped layer, each part is stacked over the experts.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> "QuantizedWeight":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts[0].device)

    def __init__(self, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> None:
        self.part_names = [f"part{i}" for i in range(len(parts))]
        vars(self).update(zip(self.part_names, parts, strict=True))

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.part_names]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, *rest = args
        if func in _ALIASES and (not rest or tuple(rest[0]) == weight.shape):
            return cls(weight.parts(), weight.shape, weight.dtype)
        if func is aten.transpose.int and weight.ndim == 3 and rest == [1, 2]:
            parts, (experts, rows, columns) = weight.parts(), weight.shape
            half = len(parts) // 2
            return cls(parts[half:] + parts[:half], (experts, columns, rows), weight.dtype)
        if func is aten.zeros_like.default:  # FSDP2 in torch 2.16 makes a missing gradient so
            dtype = (kwargs or {}).get("dtype") or weight.dtype
            return torch.zeros(weight.shape, dtype=dtype, device=weight.device)
        raise BadInput(
            f"{func} was applied to a weight that FSDP2 gathered as codes. Only its own layer "
            "can use it: leave that layer unconverted, or turn the quantized gather off"
        )

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return self.part_names, self.dtype

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]
    ) -> "QuantizedWeight":
        return QuantizedWeight(list(parts.values()), shape, dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight(shape={tuple(self.shape)}, dtype={self.dtype})"


def experts_of(weight: Tensor) -> Sequence[Tensor]:
    """The matrices of a 3-D weight, whether it holds values or codes."""
    if not isinstance(weight, QuantizedWeight):
        return weight.unbind()
    by_expert = zip(*weight.parts(), strict=True)
    return [QuantizedWeight(parts, weight.shape[1:], weight.dtype) for parts in by_expert]


def quantize_weight(
    weight: Tensor, spec: Spec, *, columnwise: bool = False, scale: Tensor | None = None
) -> Quantized:
    """Quantize a weight, or return the copy that a `QuantizedWeight` already holds."""
    if not isinstance(weight, QuantizedWeight):
        return quantize(weight, spec, columnwise=columnwise, scale=scale)
    parts = weight.parts()
    half = 1 + len(spec.scale_names)
    copy = parts[half:] if columnwise else parts[:half]
    return unflatten(copy, spec, weight.shape[0 if columnwise else 1])
