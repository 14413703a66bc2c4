"""Emulated GEMMs: left @ right^T, in the order of operations that each recipe defines.

Float32 matmuls here see at most six significant bits per element, so TF32 changes no product.
"""

import torch
from torch import Tensor

from bitproof.quant.kernels import cpu_kernels_can_read, kernels_know
from bitproof.quant.scales import divide
from bitproof.quant.subnormals import warn_if_flushing
from bitproof.quant.tensor import Quantized
from bitproof.quant.tiles import as_matrix, spread
from bitproof.quant.xla import ieee, no_subnormals
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling


@ieee
def emulate(left: Quantized, right: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """left @ right^T + bias, without tensor cores."""
    warn_if_flushing(left.codes)
    if _fits_kernel(left) and _fits_kernel(right):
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
    if not (kernels_know(q.spec) and cpu_kernels_can_read(q.codes)):
        return False
    if not isinstance(q.spec, MXScaling):
        return True
    from bitproof.quant.cpu.matmul import mxfp8_fits_float32

    return mxfp8_fits_float32(as_matrix(q.codes), q.scales[q.spec.scales[0].name])


def _on_cpu(left: Quantized, right: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The CPU kernel does what the functions below do, except that it sums MXFP8 in float32."""
    from bitproof.quant.cpu import matmul as cpu

    m, depth = left.matrix_shape
    n = right.matrix_shape[0]
    width = left.spec.tile[1]
    # A microscaled element times its block scale is exact, so the scale is applied up front.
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
    block_width = None  # of the blocks along K that are summed on their own
    block_scales = None  # applied to the sum of each block
    final_factors = None  # applied to the rows and the columns of the product
    if isinstance(left.spec, NVFP4Scaling):
        block_width = width
        final_factors = _nvfp4_factor(left, right), a.new_ones(1)
    elif width is None:
        final_factors = _row_factors(left), _row_factors(right)
    elif not microscaled:
        block_width = width
        block_scales = _row_factors(left).expand(m, -1), _row_factors(right).expand(n, -1)
    right_first = _right_first(left, right)
    total = cpu.multiply(a, b, m, depth, block_width, block_scales, right_first=right_first)
    return cpu.finish(total, (m, n), final_factors, bias, dtype)


def _right_first(left: Quantized, right: Quantized) -> bool:
    """Whether the right operand's scale is applied first: a 1xN tile's goes before a square's."""
    return left.spec.tile[0] != 1 and right.spec.tile[0] == 1


def _row_factors(q: Quantized) -> Tensor:
    """The factor that decodes each block of each row: [M, blocks], or [1, blocks] for all rows."""
    return spread(q.block_factors(), (q.spec.tile[0], 1), q.matrix_shape)


def _whole_rows(left: Quantized, right: Quantized) -> Tensor:
    """For scales that are constant along K, and so can be applied after the sum."""
    # In float64, two extreme scales cannot overflow on the way to an ordinary result.
    factors = _row_factors(left).double() * _row_factors(right).double().t()
    return ((left.values() @ right.values().t()) * factors).float()


def _mx(left: Quantized, right: Quantized) -> Tensor:
    # A value times its E8M0 scale can lie outside the range of float32.
    a, b = (q.values() * q.spread(q.block_factors().double()) for q in (left, right))
    return (a @ b.t()).float()


def _blockwise(left: Quantized, right: Quantized, width: int) -> Tensor:
    """Sum each block of K, scale that sum, and add it to the total with one fused multiply-add."""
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
    scale = left.spec.scales[1]
    if scale == right.spec.scales[1]:
        # The stored values are multiplied first, and their unit is divided out afterwards.
        both = left.scales[scale.name] * right.scales[scale.name]
        return divide(both, scale.unit**2, like=both)
    return left.tensor_factor().float() * right.tensor_factor().float()
