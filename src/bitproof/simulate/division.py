"""CUDA's division by a Python number. It multiplies by the reciprocal, and so can be an ulp off.

torch hands such a number to a Python kernel as it was given. The true division is the overload
that takes a rounding mode, which is not replaced.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def _reciprocal(dividend: object, divisor: object) -> float | None:
    """What CUDA multiplies by, or None where it divides."""
    if not (isinstance(dividend, Tensor) and isinstance(divisor, int | float)):
        return None
    return 1 / divisor if divisor else math.copysign(math.inf, divisor)


def _div(a: Tensor, b: Tensor | float, out: Tensor | None = None) -> Tensor:
    if (factor := _reciprocal(a, b)) is None:
        return torch.div(a, b, rounding_mode=None, out=out)
    return torch.mul(a, factor, out=out)


def _div_in_place(a: Tensor, b: Tensor | float) -> Tensor:
    if (factor := _reciprocal(a, b)) is None:
        return a.div_(b, rounding_mode=None)
    return a.mul_(factor)


KERNELS: dict[str, Callable[..., Tensor]] = {
    "div.Tensor": _div,
    "div.out": _div,
    "div_.Tensor": _div_in_place,
}
