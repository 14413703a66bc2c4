"""The GEMMs of all experts in one call of torch's `_scaled_grouped_mm`.

Each group is padded as `native` pads one operand, so that its swizzled scales are whole tiles.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from bitproof.devices import compute_capability
from bitproof.formats import E4M3
from bitproof.quant import native
from bitproof.quant.tensor import Quantized
from bitproof.recipes import MXScaling, Spec


def supports(left: Spec, right: Spec, dtype: torch.dtype, device: torch.device) -> bool:
    """The kernels give bf16 from E4M3: with a scale for each row on Hopper, and MX on Blackwell."""
    if not (left.format == right.format == E4M3 and dtype == torch.bfloat16):
        return False
    major, _ = compute_capability(device) or (0, 0)
    has_kernel = major == 10 if isinstance(left, MXScaling) else major == 9 and not left.tile[1]
    return has_kernel and native.supports(left, right, device)


def gemm(
    lefts: Sequence[Quantized], rights: Sequence[Quantized], *, along_depth: bool
) -> list[Tensor]:
    (a, a_scales), (b, b_scales) = (
        zip(*map(_parts, side), strict=True) for side in (lefts, rights)
    )
    sizes = [codes.shape[along_depth] for codes in a]
    ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=a[0].device)
    is_mx = isinstance(lefts[0].spec, MXScaling)

    def joined(codes: tuple[Tensor, ...], scales: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        matrix = torch.cat(codes, int(along_depth))
        return matrix, torch.cat(scales).view(len(matrix), -1) if is_mx else torch.cat(scales)

    left, left_scales = joined(a, a_scales)
    right, right_scales = joined(b, b_scales) if along_depth else map(torch.stack, (b, b_scales))
    scale_type = torch.float8_e8m0fnu if is_mx else torch.float32
    product = torch._scaled_grouped_mm(
        left.view(torch.float8_e4m3fn),
        right.view(torch.float8_e4m3fn).transpose(-2, -1),
        left_scales.view(scale_type),
        right_scales.view(scale_type),
        ends,
        out_dtype=torch.bfloat16,
    )
    padded = product.unbind() if along_depth else product.split(sizes)
    return [native.corner(*each) for each in zip(padded, lefts, rights, strict=True)]


def _parts(q: Quantized) -> tuple[Tensor, Tensor]:
    """The padded codes as bytes, and the scales as a vector: swizzled, or one for each row."""
    operand = native.operand_of(q)
    scales = operand.scales[0].flatten()
    scales = scales.view(torch.uint8) if operand.swizzled else scales.expand(len(operand.codes))
    return operand.codes.view(torch.uint8), scales
