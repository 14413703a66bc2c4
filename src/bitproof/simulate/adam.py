"""CUDA's fused Adam. It takes both betas as float32, where the CPU's kernel takes them as float64.

At a beta of 0.999, that changes 1 - beta by 1.3e-5 of its value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

_OPERATORS = "_fused_adam_", "_fused_adam_.tensor_lr", "_fused_adamw_", "_fused_adamw_.tensor_lr"


def kernels() -> dict[str, Callable[..., None]]:
    """Each takes the dispatch keys first, and calls the CPU kernel that is registered now."""
    return {
        name: partial(_step, torch.library.get_kernel(f"aten::{name}", "CPU"))
        for name in _OPERATORS
    }


def _step(kernel: Any, keys: Any, *tensors: Any, beta1: float, beta2: float, **rest: Any) -> None:
    betas = {"beta1": float(np.float32(beta1)), "beta2": float(np.float32(beta2))}
    kernel.call_boxed(keys, *tensors, **betas, **rest)
