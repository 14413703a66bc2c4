"""`_scaled_mm` and `_scaled_mm_v2`, with CUDA's rules and the arithmetic of the oracle's model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitproof import oracle
from bitproof.devices import SIMULATED_GPUS
from bitproof.judge.arrays import to_numpy
from bitproof.oracle import operand, schedules
from bitproof.simulate import rules
from bitproof.simulate.operands import FORMATS, Operand


def kernels(gpu: str) -> dict[str, Callable[..., Tensor]]:
    """By the name of each overload that this torch has. `_scaled_mm_v2` is new in 2.10."""
    found: dict[str, Callable[..., Tensor]] = {}
    for name, kernel in (("_scaled_mm", _scaled_mm), ("_scaled_mm_v2", _scaled_mm_v2)):
        if hasattr(torch.ops.aten, name):
            found[name] = partial(kernel, gpu)
            found[f"{name}.out"] = partial(_with_out, found[name])
    return found


def _scaled_mm(
    gpu: str,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    output_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    fast: bool = False,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    rules.check_matrices(a, b, SIMULATED_GPUS[gpu])
    left, right = rules.inferred(a, b, a_scale, b_scale)
    if output_scale is not None:
        single = output_scale.numel() == 1 and output_scale.dtype == torch.float32
        rules.require(single, "scale_result must be one float32")
    return multiply(gpu, left, right, bias, dtype or out_dtype or a.dtype, fast, output_scale)


def _scaled_mm_v2(
    gpu: str,
    a: Tensor,
    b: Tensor,
    a_scales: Sequence[Tensor],
    a_kinds: Sequence[int],
    a_swizzles: Sequence[int],
    b_scales: Sequence[Tensor],
    b_kinds: Sequence[int],
    b_swizzles: Sequence[int],
    bias: Tensor | None,
    dtype: torch.dtype | None,
    contraction: Sequence[int] = (),
    fast: bool = False,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    rules.check_matrices(a, b, SIMULATED_GPUS[gpu])
    rules.require(list(contraction) in ([], [1, 0]), "the sum runs over K, as in a @ b")
    left = rules.declared(a, a_scales, a_kinds, a_swizzles, right=False)
    right = rules.declared(b, b_scales, b_kinds, b_swizzles, right=True)
    return multiply(gpu, left, right, bias, dtype or out_dtype or a.dtype, fast)


def _with_out(kernel: Callable[..., Tensor], *arguments: Any, out: Tensor) -> Tensor:
    product = kernel(*arguments, out_dtype=out.dtype)
    rules.require(product.dtype == out.dtype, "out_dtype must be the dtype of out")
    return out.resize_(product.shape).copy_(product)


@np.errstate(all="ignore")
def multiply(
    gpu: str,
    left: Operand,
    right: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
    output_scale: Tensor | None = None,
) -> Tensor:
    rules.check_kernel(left, right, dtype, SIMULATED_GPUS[gpu], fast=fast)
    if bias is not None:
        rules.check_bias(bias, right.shape[0], dtype)
    if not (left.codes.numel() and right.codes.numel()):  # torch returns before it adds the bias
        return torch.zeros(left.shape[0], right.shape[0], dtype=dtype, device="cpu")
    a, b = (operand.Operand.of(side.read()) for side in (left, right))
    added = None if bias is None else to_numpy(bias.float().flatten())
    product = schedules.multiply(a, b, schedules.usual_schedule(gpu, a, b, fast=fast), added)
    product = np.ascontiguousarray(product)
    if dtype not in rules.FP8:
        return _in_torch_memory(product).to(dtype)
    if output_scale is not None:
        product *= np.float32(output_scale.item())
    return _in_torch_memory(oracle.cast(product, FORMATS[dtype])).view(dtype)


def _in_torch_memory(x: oracle.Array) -> Tensor:
    """A copy, since NumPy's memory is not aligned as torch's is, and cannot be resized."""
    return torch.from_numpy(x).clone()
