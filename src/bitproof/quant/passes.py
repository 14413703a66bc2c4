"""Chooses the code that passes over a matrix. Every choice gives the bits of `plain`."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.quant import plain
from bitproof.quant.cpu import quantizers as cpu
from bitproof.quant.cpu.lanes import LANES
from bitproof.recipes import Tile

_TRACERS = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
_TRITON = bool(torch.version.cuda and find_spec("triton"))


def passes_for(x: Tensor, tile: Tile = (None, None)) -> Any:
    """A module with the functions of `plain`. A kernel's vector must lie inside one tile."""
    if not has_memory(x) or (tile[1] or 0) % LANES:
        return plain
    if x.is_cuda and _TRITON:
        from bitproof.quant import cuda

        return cuda
    return cpu if x.is_cpu else plain


def has_memory(x: Tensor) -> bool:
    """Whether a kernel may read x by its address: it has elements, and nobody is tracing it."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, nn.Parameter)
        and x.numel() > 0
        and not (x.is_neg() or torch._C._functorch.is_functorch_wrapped_tensor(x))
        and not (torch.jit.is_tracing() or any(map(torch._C._get_dispatch_mode, _TRACERS)))
    )
