"""p-norms in float64 that neither overflow nor underflow, on one rank and across ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from bitproof.quant.kernels import cpu_kernels_can_read
from bitproof.quant.subnormals import warn_if_flushing

_KERNEL_DTYPES = torch.float32, torch.bfloat16
# How many elements are widened to float64 at a time.
_CPU_CHUNK = 2**17  # 1 MiB, which stays in the cache
_DEVICE_CHUNK = 2**24  # enough to keep a GPU busy
# Up to this power, every float32 stays a normal float64: 2^(-149 * 6) > 2^-1022.
_SAFE_POWER = 6
# A rank sends a nonzero norm^p as at least _TINY, so that a sum of 0 means that every norm is 0.
_TINY = 1e-300
# A sum above _SMALL is not changed by that floor. One below it is computed again, rescaled.
_SMALL = 1e-280


def norm_of(norms: Iterable[float], p: float) -> float:
    """The norm of a whole, from the norms of its parts."""
    parts = np.fromiter(norms, np.float64)
    top = parts.max(initial=0)
    if p == math.inf or not 0 < top < math.inf:
        return float(top)
    with np.errstate(all="ignore"):
        return float(top * ((parts / top) ** p).sum() ** (1 / p))


def local_norm(tensors: Iterable[Tensor], p: float) -> float:
    """The p-norm of all these tensors together. It synchronizes with each device only once."""
    parts: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        warn_if_flushing(tensor)
        dense = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach()
        if not dense.is_contiguous():  # in memory order, a transposed gradient needs no copy
            dense = dense.permute(sorted(range(dense.ndim), key=dense.stride, reverse=True))
        flat = dense.reshape(-1)
        if p == 2 and flat.dtype in _KERNEL_DTYPES and cpu_kernels_can_read(flat):
            from bitproof.quant.cpu.norms import squares

            parts[flat.device].append(squares(flat).sum().sqrt())
        elif flat.numel():
            chunks = flat.split(_CPU_CHUNK if flat.is_cpu else _DEVICE_CHUNK)
            parts[flat.device] += [_chunk_norm(chunk, p) for chunk in chunks]
    return norm_of((norm for some in parts.values() for norm in torch.stack(some).tolist()), p)


def _chunk_norm(x: Tensor, p: float) -> Tensor:
    wide = x.to(torch.complex128).abs() if x.is_complex() else x.double()
    if p <= _SAFE_POWER and x.element_size() <= 4:
        return torch.linalg.vector_norm(wide, p)
    top = wide.abs().max()
    if p == math.inf:
        return top
    scaled = top * torch.linalg.vector_norm(wide / top, p)
    return torch.where(top.isfinite() & (top > 0), scaled, top)


def all_reduce_norm(local: float, p: float, groups: Sequence[ProcessGroup]) -> float:
    """The norm of all ranks' parts, by one all-reduce of a scalar on each group in turn.

    Only a result that is infinite, or at the edge of float64, takes further rounds. Every rank
    sees the same result, so all of them take those rounds or none does.
    """
    if not groups:
        return local
    if p == math.inf:
        # MAX may drop a NaN, so it travels as infinity. A sum then tells the two apart.
        top = _all_reduce(math.inf if math.isnan(local) else local, ReduceOp.MAX, groups)
        return _all_reduce(local, ReduceOp.SUM, groups) if top == math.inf else top
    power = _power(local, p)
    total = _all_reduce(max(power, _TINY) if local > 0 else power, ReduceOp.SUM, groups)
    if not (0 < total < _SMALL or total == math.inf):
        return _power(total, 1 / p)
    top = _all_reduce(local, ReduceOp.MAX, groups)
    if top == math.inf:
        return top
    return top * _power(_all_reduce(_power(local / top, p), ReduceOp.SUM, groups), 1 / p)


def _power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return math.inf


def _all_reduce(value: float, op: ReduceOp.RedOpType, groups: Sequence[ProcessGroup]) -> float:
    for group in groups:
        scalar = torch.tensor(value, dtype=torch.float64, device=_wire_device(group))
        dist.all_reduce(scalar, op=op, group=group)
        value = scalar.item()
    return value


def _wire_device(group: ProcessGroup) -> torch.device:
    """Where this group communicates. Gradients cannot tell: they may be offloaded or absent."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (type(group) is ProcessGroup and "gloo" in dist.get_backend(group)):
        return torch.device("cpu")
    return accelerator
