"""Moves bits between NumPy and torch, unchanged."""

import numpy as np
import torch
from torch import Tensor

from bitproof.oracle import Array
from bitproof.oracle.elements import BF16

DTYPES = {"fp32": np.dtype(np.float32), "bf16": BF16, "fp16": np.dtype(np.float16)}


def dtype_name(dtype: np.dtype) -> str:
    return {v: k for k, v in DTYPES.items()}.get(dtype, "u8" if dtype == np.uint8 else dtype.name)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_torch(x: Array, device: torch.device | str = "cpu") -> Tensor:
    """A copy with the same strides, so a non-contiguous input stays so. XLA has no strides."""
    bits = x.view(np.int16) if x.dtype == BF16 else x
    source = torch.from_numpy(np.array(bits, order="C")).view(torch_dtype(x.dtype))
    if x.flags.c_contiguous or min(x.strides) <= 0 or torch.device(device).type == "xla":
        return source.to(device)
    strides = [stride // x.itemsize for stride in x.strides]
    return torch.empty_strided(x.shape, strides, dtype=source.dtype, device=device).copy_(source)


def to_numpy(x: Tensor) -> Array:
    """A copy. One-byte floats come back as their uint8 codes."""
    if x.device.type == "xla":
        import torch_xla

        torch_xla.sync()  # otherwise each read would compile and run the whole graph again
    x = x.detach().to("cpu", copy=True)
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(BF16)
    return (x.view(torch.uint8) if x.element_size() == 1 else x).numpy()
