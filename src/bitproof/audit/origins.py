"""Follows quantized values through a layer, so that an emulated GEMM shows its real precision.

A float tensor counts as quantized if it was computed from codes, or from a rounding, of about its
own size. That is evidence and not proof: it may still have full precision.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bitproof.audit.sampling import ELEMENTS, has_memory

_ROUNDINGS = {
    f"aten::{name}{in_place}"
    for name in ("round", "floor", "trunc", "sign", "bucketize", "searchsorted", "argmin")
    for in_place in ("", "_")
}


class _Origin(NamedTuple):
    size: int  # the number of codes
    element: str


class Origins:
    def __init__(self) -> None:
        self._by_storage = WeakIdKeyDictionary()

    def element(self, tensor: Tensor) -> str:
        """What the tensor was rounded to: a quantized format, or else its own dtype."""
        origin = self._origin(tensor)
        return origin.element if origin else ELEMENTS.get(tensor.dtype, str(tensor.dtype))

    def follow(self, operator: str, args: Any, result: Any) -> None:
        origins = [origin for tensor in _tensors(args) if (origin := self._origin(tensor))]
        origin = max(origins, key=lambda origin: origin.size, default=None)
        for tensor in _tensors((result,)):
            size = tensor.numel()
            # Scales are far fewer than the elements, and two 4-bit codes share a byte.
            inherited = origin if origin and 4 * origin.size >= size else None
            if operator in _ROUNDINGS:
                inherited = inherited or _Origin(size, "rounded")
            elif _is_codes(tensor) and tensor.is_floating_point():
                inherited = _Origin(size, ELEMENTS[tensor.dtype])
            if inherited and has_memory(tensor) and tensor.dtype != torch.bool:
                self._by_storage[tensor.untyped_storage()] = inherited

    def _origin(self, tensor: Tensor) -> _Origin | None:
        if not has_memory(tensor):
            return None
        known = self._by_storage.get(tensor.untyped_storage())
        if _is_codes(tensor) and (tensor.is_floating_point() or not known):
            return _Origin(tensor.numel(), ELEMENTS[tensor.dtype])
        return known


def _is_codes(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 and tensor.dtype in ELEMENTS


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))
