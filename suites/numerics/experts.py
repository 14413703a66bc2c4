"""Inputs for a layer of experts, and the two kinds of layer: quantized, and plain bf16."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bitproof.backends.protocol import SupportsGroupedMm
from bitproof.judge.gemm import check_gemm
from bitproof.judge.grouped import check_grouped_step
from bitproof.judge.step import GEMMS, check_step
from bitproof.oracle import BF16
from bitproof.oracle.grouped import GroupedLinear
from bitproof.oracle.operand import Operand
from bitproof.oracle.steps import Parameters
from bitproof.recipes import DelayedScaling

# Of neighbouring experts. A scale that two of them share, or a tile that spans both, then shows.
SIZES = (1, 300, 0.003)


class Groups(NamedTuple):
    tokens: list  # of each expert
    padding: int = 0  # rows after the last expert's
    filler: float = 1  # the size of those rows
    hidden: int = 160
    out: int = 96


class Batch(NamedTuple):
    x: np.ndarray
    w: np.ndarray
    ends: np.ndarray
    dy: np.ndarray


def draw(rng, groups, dtype=BF16):
    tokens, padding, filler, hidden, out = groups
    sizes = np.resize(SIZES, len(tokens))
    rows = np.append(np.repeat(sizes, tokens), [filler] * padding)[:, None]
    x, dy = ((rows * rng.standard_normal((len(rows), n))).astype(dtype) for n in (hidden, out))
    w = sizes[::-1, None, None] / 4 * rng.standard_normal((len(tokens), out, hidden))
    return Batch(x, w.astype(dtype), np.array([*accumulate(tokens)], np.int32), dy)


class _Experts:
    has_state, keeps_nan = False, True

    def compare(self, check, batch, got, only=GEMMS):
        def check_expert(expert, x, dy, own):
            if not (len(x) or self.has_state):
                return {}
            names = only if len(x) else ()
            return self._compare_one(check, expert, x, batch.w[expert], dy, own, names)

        return check_grouped_step(check, batch.x, batch.ends.tolist(), batch.dy, got, check_expert)


class Quantized(_Experts):
    def __init__(self, backend, recipe, w):
        self.layer = backend.grouped_linear(w, recipe)
        self.has_state = isinstance(recipe.input, DelayedScaling)
        self.keeps_nan = recipe.grad_output.format.nan_code is not None
        self.references = GroupedLinear(recipe, len(w)).layers
        self.modes = backend.layer_modes(recipe)

    def _compare_one(self, check, expert, x, w, dy, got, only):
        reference = self.references[expert]
        return check_step(check, reference, x, Parameters(w), dy, got, modes=self.modes, only=only)


class Plain(_Experts):
    def __init__(self, backend, mode):
        self.layer = backend.require(SupportsGroupedMm).grouped_mm
        self.mode = mode

    def _compare_one(self, check, expert, x, w, dy, got, only):
        sides = {"y": (x, w), "dgrad": (dy, w.T), "wgrad": (dy.T, x.T)}
        operands = {name: [Operand(side, "bf16") for side in sides[name]] for name in only}
        return {n: check_gemm(check, n, *pair, got[n], self.mode) for n, pair in operands.items()}
