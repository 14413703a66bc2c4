"""A backend's GEMM for one recipe, in one mode of accumulation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitproof import oracle
from bitproof.backends.protocol import Unsupported, has_fast_gemm
from bitproof.judge.arrays import DTYPES
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.gemm import check_gemm
from bitproof.oracle.operand import Operand
from bitproof.recipes import Recipe


@dataclass(frozen=True)
class Kernel:
    backend: BackendUnderTest
    recipe: Recipe
    fast: bool = False

    @property
    def label(self):
        return self.recipe.name + ("-fast" if self.fast else "")

    @property
    def mode(self):
        return self.backend.gemm_mode(self.recipe, fast=self.fast)

    @cached_property
    def dtypes(self):
        """The outputs to ask for, the widest first. Some kernels give only 16 bits."""
        ones = np.ones((128, 128), np.float32)
        try:
            self(*(oracle.quantize(ones, spec) for spec in self.specs("fprop")), DTYPES["fp32"])
        except Unsupported:
            return ("bf16",)
        return "fp32", "bf16"

    def specs(self, gemm):
        x, w, dy = self.recipe.specs
        return {"fprop": (x, w), "dgrad": (dy, w), "wgrad": (dy, x)}[gemm]

    def __call__(self, left, right, dtype):
        return self.backend.gemm(left, right, dtype, fast=self.fast)

    def judge(self, check, left, right, dtype, name="product"):
        sides = Operand.of(left), Operand.of(right)
        return check_gemm(check, name, *sides, self(left, right, dtype), self.mode, dtype=dtype)


def kernels_of(backend, recipe):
    """Only tensor cores have fast accumulation, and not with scales that change along K."""
    has_fast = (
        has_fast_gemm(backend.adapter)
        and backend.arithmetic(recipe) != "emulated"
        and recipe.input.tile[1] is None
    )
    return [Kernel(backend, recipe, fast) for fast in (False, True)[: 1 + has_fast]]
