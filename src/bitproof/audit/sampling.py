"""Reads a few elements of a tensor, without a trace in the run and without any communication.

What is sampled depends on the shape alone. So all ranks, all steps, a weight and its gradient, and
a GEMM and its layer all have the same sample.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Array = NDArray[Any]
SIDE = 8  # the rows that are sampled of a matrix, and its columns
ELEMENTS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float4_e2m1fn_x2: "e2m1",
    torch.int8: "int8",
    torch.uint8: "uint8",
}


@contextmanager
def unobserved() -> Iterator[None]:
    """Operators in here reach no mode of the user's, and leave nothing for autograd."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


@lru_cache(4096)
def lines(length: int, count: int = SIDE) -> Array:
    """Which of so many rows are sampled: the first, the last, and some at random between."""
    if length <= count:
        return np.arange(length)
    inner = 1 + np.random.default_rng(length).choice(length - 2, count - 2, replace=False)
    return np.sort([0, *inner, length - 1])


@lru_cache(4096)
def grid(shape: tuple[int, ...]) -> Array:
    """The flat positions that are sampled. For a matrix, where its rows and columns cross."""
    if len(shape) < 2:
        return lines(math.prod(shape), SIDE**2)
    width = math.prod(shape[1:])
    return (lines(shape[0])[:, None] * width + lines(width)).ravel()


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def has_memory(tensor: Tensor) -> bool:
    """Whether it is a plain, dense tensor that can be read now. Reading an XLA one would run it."""
    dispatch: object = type(tensor).__torch_dispatch__
    return (
        dispatch is Tensor.__torch_dispatch__
        and tensor.device.type not in ("meta", "xla")
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
    )


def plain(tensor: object) -> Tensor | None:
    """The floats inside any wrappers that only hold them. None if there are none to read."""
    if not isinstance(tensor, Tensor) or is_dtensor(tensor) or not tensor.is_floating_point():
        return None
    if has_memory(tensor):
        return tensor if tensor.itemsize > 1 else None
    if type(tensor) in (Tensor, nn.Parameter):
        return None
    if hasattr(tensor, "trigger_wait"):  # the result of a collective
        return plain(tensor.trigger_wait())
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    inner = [getattr(tensor, name) for name in dict.fromkeys([*names, *vars(tensor)])]
    like = tensor.shape, tensor.dtype
    inner = [t for t in inner if isinstance(t, Tensor) and (t.shape, t.dtype) == like]
    return plain(inner[0]) if len(inner) == 1 else None


def local(tensor: Any) -> Tensor | None:
    """This rank's part. A DTensor that still has to be summed has none that means anything."""
    if not is_dtensor(tensor):
        return plain(tensor)
    partial = any(placement.is_partial() for placement in tensor.placements)
    return None if partial else plain(tensor._local_tensor)


def index(positions: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(positions).to(like.device)


def take_rows(matrix: Tensor, rows: Array | None = None) -> Array:
    """Whole rows as float32, by default the sampled ones. One-byte elements come as their codes."""
    with unobserved():
        at = index(lines(len(matrix)) if rows is None else rows, matrix)
        if matrix.itemsize == 1:
            return matrix.view(torch.uint8)[at].cpu().numpy()
        return matrix[at].float().cpu().numpy()


def take(tensor: Tensor, positions: Array) -> Array:
    """Elements of a plain tensor by flat position, as float64. It has NaN for those beyond it."""
    held = (positions >= 0) & (positions < tensor.numel())
    values = np.full(len(positions), np.nan)
    with unobserved():
        values[held] = torch.take(tensor, index(positions[held], tensor)).cpu().double().numpy()
    return values


def sample_local(tensor: object) -> Array | None:
    """The sample of this rank's own part."""
    part = local(tensor)
    return None if part is None else take(part, grid(tuple(part.shape)))


def sample(tensor: Any, positions: Array | None = None, *, summand: bool = False) -> Array | None:
    """The sample of the whole tensor, with NaN for the elements that other ranks hold.

    A `summand` is this rank's share of a sum over all ranks, so a replica counts only in part.
    """
    if not isinstance(tensor, Tensor):
        return None
    if positions is None:
        positions = grid(tuple(tensor.shape))
    if not is_dtensor(tensor):
        part = plain(tensor)
        return None if part is None else take(part, positions)
    part = plain(tensor._local_tensor) if summand else local(tensor)  # type: ignore[attr-defined]
    offsets = _offsets(tensor)
    if part is None or offsets is None:
        return None
    if tensor.ndim:
        at = np.array(np.unravel_index(positions, tensor.shape)) - np.array(offsets)[:, None]
        held = ((at >= 0) & (at < np.array(part.shape)[:, None])).all(axis=0)
        positions = np.full(len(positions), -1)
        if held.any():
            positions[held] = np.ravel_multi_index(tuple(at[:, held]), part.shape)
    return take(part, positions) / (_replicas(tensor) if summand else 1)


def _offsets(tensor: Any) -> list[int] | None:
    """Where a DTensor's shard starts. None if it is not one box, as under FSDP2 with TP."""
    mesh = tensor.device_mesh
    offsets = [0] * tensor.ndim
    sizes = list(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    for count, own, placement in zip(mesh.shape, coordinate, tensor.placements, strict=True):
        if type(placement).__name__ == "Shard":
            chunk = -(-sizes[placement.dim] // count)
            offsets[placement.dim] += own * chunk
            sizes[placement.dim] = max(min(chunk, sizes[placement.dim] - own * chunk), 0)
        elif not (placement.is_replicate() or placement.is_partial()):
            return None
    return offsets


def _replicas(tensor: Any) -> int:
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(count for count, placement in pairs if placement.is_replicate())


def same(a: Array | None, b: Array | None, tolerance: float = 0) -> bool:
    """Whether two samples agree on the elements that both hold, and there are some."""
    if a is None or b is None or a.shape != b.shape:
        return False
    both = np.isfinite(a) & np.isfinite(b)
    return bool(both.any() and (np.abs(a - b)[both] <= tolerance * np.abs(b[both])).all())
