"""Runs transformers' modules with each linear map replaced, and follows what flows into each.

A mark names a tensor that calibration has changed. It passes from the arguments of each operator to
its result, up to the next linear map. So the readers of a tensor are found from the model itself.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bitproof.exports.sites import Site

Marks = frozenset[str]
NO_MARKS: Marks = frozenset()
# It takes the input [tokens, K] and the bias, and the marks of the input.
Multiply = Callable[[Site, Tensor, Tensor | None, Marks], tuple[Tensor, Marks]]
Look = Callable[[Tensor, Marks], None]
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm")


class Flow(TorchFunctionMode):
    def __init__(
        self, sites: Mapping[int, Site], multiply: Multiply, softmax: Look | None = None
    ) -> None:
        """`sites` are by the address of their weights. `softmax` is shown the input of each."""
        super().__init__()
        self._sites = sites
        self._multiply = multiply
        self._softmax = softmax
        self._marks: dict[int, tuple[Tensor, Marks]] = {}  # a tensor that is kept keeps its id

    def mark(self, tensor: Tensor, marks: Marks) -> None:
        if marks:
            self._marks[id(tensor)] = tensor, marks | self.marks_of(tensor)

    def marks_of(self, tensor: Tensor) -> Marks:
        return self._marks.get(id(tensor), (None, NO_MARKS))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is F.linear and (site := self._site(args[1])):
            return self._linear(site, args[0], args[2] if args[2:] else kwargs.get("bias"))
        if name == "addmm" and not kwargs and (site := self._site(args[2].mT)):
            return self._linear(site, args[1], args[0])
        if name in _PRODUCTS and args[1].ndim == 2 and (site := self._site(args[1].mT)):
            return self._linear(site, args[0], None)
        if name in _PRODUCTS and args[1].ndim == args[0].ndim == 3 and self._site(args[1][0].mT):
            return self._batched(*args)
        if name == "softmax" and self._softmax:
            self._softmax(args[0], self.marks_of(args[0]))
        result = func(*args, **kwargs)
        if self._marks and not (name.endswith("_like") or name.startswith("new_")):
            # These take only a shape or a dtype from their other arguments.
            given = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
            marks = NO_MARKS.union(*map(self.marks_of, _tensors(given)))
            for tensor in _tensors(args[0] if name == "__setitem__" else result):
                self.mark(tensor, marks)
        return result

    def _site(self, weight: Tensor) -> Site | None:
        site = self._sites.get(weight.data_ptr())
        fits = site and (site.weight.shape, site.weight.stride()) == (weight.shape, weight.stride())
        return site if fits else None

    def _linear(self, site: Site, x: Tensor, bias: Tensor | None) -> Tensor:
        y, marks = self._multiply(site, x.reshape(-1, x.shape[-1]), bias, self.marks_of(x))
        self.mark(y := y.reshape(*x.shape[:-1], -1), marks)
        return y

    def _batched(self, x: Tensor, weights: Tensor) -> Tensor:
        parts = []
        for own, weight in zip(x, weights, strict=True):
            self.mark(own, self.marks_of(x))
            parts.append(self._linear(self._sites[weight.data_ptr()], own, None))
        self.mark(y := torch.stack(parts), NO_MARKS.union(*map(self.marks_of, parts)))
        return y


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
