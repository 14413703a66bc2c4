"""Output buffers."""

import ctypes
import mmap

import torch
from torch import Tensor

_ALWAYS_FRESH = 2**25  # bytes, from which glibc asks the system for new pages every time


def empty(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A large one gets huge pages, since faulting in small ones takes longer than any kernel."""
    out = torch.empty(rows, columns, dtype=dtype, device="cpu")
    if out.nbytes >= _ALWAYS_FRESH and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(out.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(out.nbytes), mmap.MADV_HUGEPAGE)
    return out
