"""Allocates the output buffers of the kernels."""

import ctypes
import mmap

import torch
from torch import Tensor

_LARGE = 2**22  # bytes; a buffer of this size holds a whole 2 MiB huge page wherever it starts
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A large buffer asks for huge pages: faulting in small ones takes longer than any kernel."""
    out = torch.empty(rows, columns, dtype=dtype, device="cpu")
    if _madvise and out.nbytes >= _LARGE:
        start = ctypes.c_void_p(out.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        _madvise(start, ctypes.c_size_t(out.nbytes), mmap.MADV_HUGEPAGE)
    return out
