"""Warns when the CPU is set to treat subnormal floats as zero, since no result is exact then."""

import sys
import warnings

import torch
from torch import Tensor


def is_flushing() -> bool:
    """Whether this thread is in that mode. Python's floats obey it just as torch's do."""
    return sys.float_info.min / 2 == 0


def warn_if_flushing(x: Tensor) -> None:
    """Warn if this thread would flush subnormals while it computes on x."""
    if not torch.compiler.is_compiling() and is_flushing() and x.is_cpu:
        warn_of_flushing("this thread flushes")


def warn_of_flushing(who: str) -> None:
    warnings.warn(
        f"{who} subnormal floats to zero, so bitproof's results are not exact for very small or "
        "very large values. The cause is a call of torch.set_flush_denormal(True), or a library "
        "that was built with -ffast-math",
        RuntimeWarning,
        stacklevel=1,
    )
