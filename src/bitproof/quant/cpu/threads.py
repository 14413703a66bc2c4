"""Runs compiled code on torch's OpenMP threads.

Threads of our own would compete for the cores with torch's, which spin while they are idle.
"""

import ctypes
import os
from functools import partial
from typing import Any

import torch

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_OMP_PAUSE_SOFT = 1  # from omp.h: end the threads, and keep the settings
_openmp = ctypes.CDLL(torch._C.__file__)

# The function behind `#pragma omp parallel`. A torch without OpenMP has none.
_parallel = getattr(_openmp, "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes = Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    _parallel.restype = None

# GNU OpenMP in a forked child would wait for its parent's threads. So these end before a fork, and
# each process starts new ones when it next needs them.
if hasattr(_openmp, "omp_pause_resource_all") and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=partial(_openmp.omp_pause_resource_all, _OMP_PAUSE_SOFT))


def run_on_all(entry: Any, argument: Any) -> None:
    """Call `entry(argument)` once on each thread, and wait for all of them."""
    count = torch.get_num_threads()
    if _parallel is not None and count > 1:
        _parallel(entry, argument, count, 0)
    else:
        entry(argument)
