"""Emulated GEMMs: left @ right^T, in the order of operations that each recipe defines.

Float32 matmuls here see at most six significant bits per element, so TF32 changes no product.
"""

import torch
from torch import Tensor

from bitproof.quant.cpu import matmul as cpu
from bitproof.quant.passes import has_memory
from bitproof.quant.scales import divide
from bitproof.quant.tensor import NVFP4_RANGE, Quantized
from bitproof.quant.tiles import as_matrix, spread
from bitproof.quant.xla import ieee, no_subnormals
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling


@ieee
def emulate(left: Quantized, right: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if all(map(_fits_kernel, (left, right))):
        return _on_cpu(left, right, bias, dtype)
    with torch.autocast(left.codes.device.type, enabled=False):
        match left.spec:
            case NVFP4Scaling():
                product = _nvfp4(left, right)
            case MXScaling():
                product = _mx(left, right)
            case FloatScaling(tile=(_, int(width))):
                product = _blockwise(left, right, width)
            case _:
                product = _whole_rows(left, right)
    return (product if bias is None else product + bias.float()).to(dtype)


def _fits_kernel(q: Quantized) -> bool:
    if not (q.codes.is_cpu and has_memory(q.codes)):
        return False
    return "scale_e8m0" not in q.scales or cpu.mx_fits_float32(
        as_matrix(q.codes), q.scales["scale_e8m0"]
    )


def _on_cpu(left: Quantized, right: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The same operations as below, in one kernel. Only MXFP8 differs: it sums in float32."""
    (m, depth), (n, _), width = left.matrix_shape, right.matrix_shape, left.spec.tile[1]
    microscaled = isinstance(left.spec, MXScaling | NVFP4Scaling)
    a, b = (
        cpu.panels(
            as_matrix(q.codes),
            depth,
            q.spec.format,
            q.block_factors() if microscaled else None,
            (1, width),
            left=is_left,
        )
        for q, is_left in ((left, True), (right, False))
    )
    runs, scales, factors = None, None, None
    if isinstance(left.spec, NVFP4Scaling):
        runs, factors = width, (_nvfp4_factor(left, right), a.new_ones(1))
    elif width is None:
        factors = _row_factors(left), _row_factors(right)
    elif not microscaled:
        runs, scales = width, (_row_factors(left).expand(m, -1), _row_factors(right).expand(n, -1))
    total = cpu.multiply(a, b, m, depth, runs, scales, right_first=_right_first(left, right))
    return cpu.finish(total, (m, n), factors, bias, dtype)


def _right_first(left: Quantized, right: Quantized) -> bool:
    """The scale of a strip is applied before that of a square."""
    return left.spec.tile[0] != 1 and right.spec.tile[0] == 1


def _row_factors(q: Quantized) -> Tensor:
    """[M or 1, blocks]."""
    return spread(q.block_factors(), (q.spec.tile[0], 1), q.matrix_shape)


def _whole_rows(left: Quantized, right: Quantized) -> Tensor:
    # In float64, two extreme scales cannot overflow on the way to an ordinary result.
    factors = _row_factors(left).double() * _row_factors(right).double().t()
    return ((left.values() @ right.values().t()) * factors).float()


def _mx(left: Quantized, right: Quantized) -> Tensor:
    # A code times its scale spans more binades than float32 has.
    a, b = (q.values() * q.spread(q.block_factors().double()) for q in (left, right))
    return (a @ b.t()).float()


def _blockwise(left: Quantized, right: Quantized, width: int) -> Tensor:
    a, b = left.values(), right.values()
    a_scales, b_scales = _row_factors(left), _row_factors(right)
    total = a.new_zeros(len(a), len(b))
    for block, k in enumerate(range(0, a.shape[1], width)):
        first, second = a_scales[:, block, None], b_scales[None, :, block]
        if _right_first(left, right):
            first, second = second, first
        partial = (a[:, k : k + width] @ b[:, k : k + width].t()).mul_(first)
        if all(isinstance(q.spec, FloatScaling) and q.spec.pow2 for q in (left, right)):
            total += partial.mul_(second)  # the product is exact, so this is the fma
        else:
            total = fma(partial, second, total)
    return total


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a * b + c on float32, rounded once: the float64 sum is rounded to odd before narrowing."""
    product = a.double() * b
    total = product + c
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    bits = total.view(torch.int64)
    nudge = total.isfinite() & (lost != 0) & (bits & 1 == 0)
    odd = bits + torch.where((lost > 0) == (total > 0), 1, -1)
    return torch.where(nudge, odd.view(torch.float64), total).float()


def _nvfp4(left: Quantized, right: Quantized) -> Tensor:
    a, b = (q.values() * q.spread(q.block_factors()) for q in (left, right))
    total = a.new_zeros(len(a), len(b))
    with no_subnormals():
        for k in range(0, a.shape[1], 16):
            total += a[:, k : k + 16] @ b[:, k : k + 16].t()  # a block's sum is exact in any order
    return total * _nvfp4_factor(left, right)


def _nvfp4_factor(left: Quantized, right: Quantized) -> Tensor:
    if "amax" in left.scales and "amax" in right.scales:
        both = left.scales["amax"] * right.scales["amax"]
        return divide(both, NVFP4_RANGE**2, like=both)
    return left.tensor_factor().float() * right.tensor_factor().float()
