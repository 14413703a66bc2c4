"""IEEE float32 on XLA devices, so that the plain torch code gives the same bits there.

XLA flushes subnormals, fuses a multiply with an add, skips roundings between casts, and drops NaN
from a maximum. Under `ieee`, each float32 operation runs in float64 instead, between conversions
that are done on the bits. With 53 >= 2 * 24 + 2 bits, rounding twice gives what rounding once does.
All of it stays on the device, where torch-xla would take `view(dtype)` and `signbit` to the host.

This needs a true float64, which XLA's CPU devices have. A TPU emulates a narrower one.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache, reduce, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bitproof.devices import xla_platform
from bitproof.errors import brief

P = ParamSpec("P")
R = TypeVar("R")
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_ARITHMETIC = {"add", "sub", "mul", "div", "rsub", "rdiv", "reciprocal", "amax", "max", "clamp"}
_STEP = 2.0**-149  # the distance between two float32 subnormals
_NO_FLOAT64 = (
    "a TPU has no IEEE float64, so bitproof's codes and scales may differ from the oracle's there: "
    "in the last bit of a scale, and for very small or very large values"
)
_active = ContextVar("active", default=False)


def on_xla(value: Any) -> bool:
    if isinstance(value, Tensor) and value.is_cpu:  # this is much faster than naming the device
        return False
    return hasattr(value, "device") and value.device.type == "xla"


def ieee(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function's float32 arithmetic exact on XLA. It has no effect on any other device."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not any(map(on_xla, (*args, *kwargs.values()))) or _active.get():
            return function(*args, **kwargs)
        if xla_platform() != "CPU":
            warnings.warn(_NO_FLOAT64, RuntimeWarning, stacklevel=1)
        token = _active.set(True)
        try:
            with _Float32():
                return function(*args, **kwargs)
        finally:
            _active.reset(token)

    return wrapper


def no_subnormals() -> AbstractContextManager[object]:
    """Suspend `ieee` for sums that meet no subnormal: XLA gets them right, and compiles faster."""
    return torch._C.DisableTorchFunction() if _active.get() else nullcontext()


def why_inexact(device: torch.device) -> str | None:
    """Try the arithmetic of `ieee` on a device, and describe the first result that is wrong."""
    # Each float32 exponent, subnormals included, meets small and large ones.
    rng = np.random.default_rng(0)
    bits = rng.integers(1, 255 << 23, (2, 4096), dtype=np.int32)
    a, b = bits.view(np.float32)
    with np.errstate(all="ignore"):
        wanted = {"*": a * b, "/": a / b, "+": a + b}
    try:
        on_device = (torch.from_numpy(row).to(device) for row in bits)
        results = _arithmetic(*on_device).cpu().numpy().view(np.float32)
    except RuntimeError as error:
        return f"its float64 arithmetic does not run ({brief(error)})"
    for (sign, want), got in zip(wanted.items(), results, strict=True):
        for i in np.flatnonzero(got.view(np.int32) != want.view(np.int32))[:1]:
            return f"{a[i]!s} {sign} {b[i]!s} gives {got[i]!s} there, and not {want[i]!s}"
    return None


@ieee
def _arithmetic(a_bits: Tensor, b_bits: Tensor) -> Tensor:
    a, b = a_bits.view(torch.float32), b_bits.view(torch.float32)
    return torch.stack([result.view(torch.int32) for result in (a * b, a / b, a + b)])


class _Float32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        x = args[0] if args else None
        if not (isinstance(x, Tensor) and on_xla(x)):
            return func(*args, **kwargs)
        if name == "view" and isinstance(args[-1], torch.dtype):
            return _bitcast(x, args[-1])
        if not x.is_floating_point():
            return func(*args, **kwargs)
        if name == "signbit":
            return _bitcast(_single(x), torch.int32) < 0
        if name == "float":
            return _single(x)
        if name == "double":
            return _double(x)
        if (pure := name.strip("_")) not in _ARITHMETIC | _COMPARISONS:
            return func(*args, **kwargs)
        in_place = name == f"{pure}_"
        result = _in_float64(getattr(Tensor, pure) if in_place else func, args, kwargs)
        return x.copy_(result) if in_place else result


def _in_float64(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))

    def operand(value: Any) -> Any:
        if isinstance(value, float) and dtype != torch.float64:
            return torch.tensor(value, dtype=torch.float32).item()
        return _double(value) if isinstance(value, Tensor) else value

    result = func(*map(operand, args), **{key: operand(value) for key, value in kwargs.items()})
    if func.__name__ == "clamp":
        result = result.masked_fill(args[0].isnan(), math.nan)
    elif func.__name__ in ("amax", "max"):
        result = result.masked_fill(args[0].isnan().any(*args[1:], **kwargs), math.nan)
    return (
        result
        if dtype == torch.float64 or result.dtype == torch.bool
        else _single(result).to(dtype)
    )


def _single(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        return _operation(_narrow)(x)
    return _operation(_from_bfloat16)(x) if x.dtype == torch.bfloat16 else x.float()


def _double(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else _operation(_widen)(_single(x))


def _bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    from torch_xla.core.xla_builder import Op

    return _operation(_reinterpret)(x, to=Op.from_torch_type(dtype))


@cache
def _operation(build: Callable[..., Any]) -> Callable[..., Tensor]:
    """Register `build`, a function of torch-xla's symbolic `Op`, as one node of the graph."""
    from torch_xla.core.xla_op_registry import register

    return register(f"bitproof{build.__name__}", build)


def _reinterpret(x: Any, to: str) -> Any:
    return x.bitcast(to)


def _from_bfloat16(x: Any) -> Any:
    """Widen on the bits. XLA would cancel a plain cast against the earlier rounding to bf16."""
    bits = x.bitcast("s16").cast("s32")
    return (bits << bits.scalar_like(16)).bitcast("f32")


def _widen(x: Any) -> Any:
    """float32 to float64, keeping subnormals."""
    bits = x.bitcast("s32")
    usual = x.cast("f64")  # this cast flushes a subnormal to a zero of the same sign
    size = bits & bits.scalar_like(2**31 - 1)
    tiny = size.cast("f64") * usual.scalar_like(_STEP)
    signed = (bits < bits.zeros_like()).select(-tiny, tiny)
    return (size < bits.scalar_like(2**23)).select(signed, usual)


def _narrow(x: Any) -> Any:
    """float64 to float32, rounding to the nearest subnormal where XLA would flush to zero."""
    usual = x.cast("f32").bitcast("s32")
    steps = x.max(-x) * x.scalar_like(1 / _STEP)
    whole, rest = steps.floor().cast("s32"), steps - steps.floor()
    odd = (whole & whole.ones_like()) == whole.ones_like()
    half = x.scalar_like(0.5)
    nearest = whole + ((rest > half) | ((rest == half) & odd)).cast("s32")
    sign = usual & usual.scalar_like(-(2**31))
    subnormal = (steps > x.zeros_like()) & (steps < x.scalar_like(2.0**23))
    return subnormal.select(sign | nearest, usual).bitcast("f32")
