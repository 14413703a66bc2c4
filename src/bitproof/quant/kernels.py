"""Chooses who reads and writes a whole matrix: a CPU kernel, a Triton kernel, or plain torch.

Every choice gives the bits of `plain`. The kernels serve only the formats and specs that are named
here, so a new format runs on the plain path and needs no kernel.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from bitproof.formats import E2M1, E4M3, E5M2, Format
from bitproof.quant import plain
from bitproof.quant.cpu import LANES
from bitproof.quant.cpu.loading import why_no_cpu_kernels
from bitproof.quant.memory import has_memory
from bitproof.recipes import NVFP4Scaling, Spec

_FP8 = E4M3, E5M2
_LARGEST_TILE = 2**31  # elements on a side; the kernels' indices could overflow on a larger tile
_HAS_TRITON = bool(torch.version.cuda and find_spec("triton"))


def kernels_know(spec: Spec) -> bool:
    """Whether the spec is NVFP4, or has E4M3 or E5M2 elements. MX with E2M1, for one, is not."""
    height, width = spec.tile
    if max(height or 0, width or 0) > _LARGEST_TILE:
        return False
    return isinstance(spec, NVFP4Scaling) or spec.format in _FP8


def kernels_for(x: Tensor) -> Any:
    """The fastest module that has the functions of `plain` and can read x."""
    if cpu_kernels_can_read(x):
        return _loaded("bitproof.quant.cpu.quantizers")
    if _HAS_TRITON and x.is_cuda and has_memory(x):
        return _loaded("bitproof.quant.cuda")
    return plain


@cache
def _loaded(module: str) -> Any:
    """These modules need optional packages, and so are imported on first use."""
    return import_module(module)


def kernels_for_format(x: Tensor, fmt: Format) -> Any:
    """As `kernels_for`, to round x to a format with no scale."""
    return kernels_for(x) if fmt in (*_FP8, E2M1) else plain


def kernels_for_spec(x: Tensor, spec: Spec) -> Any:
    """As `kernels_for`, to encode or decode x under a spec."""
    # A kernel applies one scale to a whole vector, so no vector may cross the edge of a tile.
    holds_whole_vectors = (spec.tile[1] or 0) % LANES == 0
    return kernels_for(x) if holds_whole_vectors and kernels_know(spec) else plain


def cpu_kernels_can_read(x: Tensor) -> bool:
    """Whether x is in host memory and the CPU kernels work here. The first call loads them."""
    return x.is_cpu and has_memory(x) and why_no_cpu_kernels() is None
