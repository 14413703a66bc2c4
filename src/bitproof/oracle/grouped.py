"""A grouped layer is one linear layer for each expert. No scale or tile spans two of them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bitproof.oracle.elements import Array
from bitproof.oracle.layers import Linear
from bitproof.recipes import Recipe


def spans_of(ends: Sequence[int]) -> list[slice]:
    """Each expert's rows. Those past the last end are padding, and take no part."""
    return [slice(*pair) for pair in pairwise([0, *ends])]


class GroupedLinear:
    def __init__(self, recipe: Recipe | str, experts: int) -> None:
        self.layers = [Linear(recipe) for _ in range(experts)]

    def step(self, x: Array, w: Array, ends: Sequence[int], dy: Array) -> dict[str, Array]:
        """The results for padding are zero, and so is the gradient of an expert with no token."""
        shapes = {"y": dy.shape, "dgrad": x.shape, "wgrad": w.shape}
        results = {name: np.zeros(shape, dy.dtype) for name, shape in shapes.items()}
        for expert, (layer, span) in enumerate(zip(self.layers, spans_of(ends), strict=True)):
            for name, value in layer.step(x[span], w[expert], None, dy[span]).items():
                results[name][expert if name == "wgrad" else span] = value
        return results
