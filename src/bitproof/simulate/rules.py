"""What torch and cuBLAS refuse of a scaled GEMM on CUDA. Each rule raises a RuntimeError.

They are read from ScaledBlas.cpp and RowwiseScaledMM.cu of torch. Where its releases differ, the
stricter rule is here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitproof.simulate.operands import (
    FORMATS,
    FP4,
    SWIZZLED_BLOCK,
    Operand,
    Scaling,
    blocks,
    round_up,
)

Capability = tuple[int, int]
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_HALVES = (torch.bfloat16, torch.float16)
_ADA, _HOPPER, _BLACKWELL = (8, 9), (9, 0), (10, 0)
_SWIZZLED = 1  # in torch's SwizzleType
# The pairs that have a kernel, in the order in which `_scaled_mm` tries them.
_PAIRS = (
    (Scaling.TENSOR, Scaling.TENSOR),
    (Scaling.ROW, Scaling.ROW),
    (Scaling.SQUARE, Scaling.STRIP),
    (Scaling.STRIP, Scaling.SQUARE),
    (Scaling.STRIP, Scaling.STRIP),
    (Scaling.MX, Scaling.MX),
    (Scaling.NVFP4, Scaling.NVFP4),
)


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise RuntimeError(f"{complaint} (a rule of the simulated GPU)")


def check_matrices(a: Tensor, b: Tensor, capability: Capability) -> None:
    """`a` is [M, K] and `b` is [K, N], as the operator takes them."""
    require(capability >= _ADA, "a scaled GEMM needs compute capability 8.9 or more")
    require(a.ndim == b.ndim == 2, "both operands must be matrices")
    sizes = f"{a.shape[0]}x{a.shape[1]} by {b.shape[0]}x{b.shape[1]}"
    require(a.shape[1] == b.shape[0], f"cannot multiply {sizes}")
    require(b.shape[0] % 16 == b.shape[1] % 16 == 0, f"K and N must be divisible by 16 in {sizes}")
    require({a.dtype, b.dtype} <= FORMATS.keys(), f"no kernel takes {a.dtype} by {b.dtype}")
    require(not a.dtype == b.dtype == torch.float8_e5m2, "no kernel takes E5M2 by E5M2")
    for side, rows in (("left", a), ("right", b.t())):
        if rows.numel():
            order = "row-major" if side == "left" else "column-major"
            require(rows.stride(1) == 1, f"the {side} operand must be {order}")
            aligned = rows.storage_offset() % 16 == 0 and (
                len(rows) == 1 or rows.stride(0) % 16 == 0
            )
            require(aligned, f"the {side} operand must be aligned to 16 bytes along K")


def inferred(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> tuple[Operand, Operand]:
    """The operands of `_scaled_mm`, which tells the kind of a scale from its dtype and shape."""
    for a_scaling, b_scaling in _PAIRS:
        upright = b_scale if b_scaling in SWIZZLED_BLOCK or b_scale.ndim != 2 else b_scale.t()
        left, right = Operand(a, a_scaling, a_scale), Operand(b.t(), b_scaling, upright)
        if _fits(left) and _fits(right):
            return left, right
    shown = " and ".join(map(_describe, (a_scale, b_scale)))
    raise RuntimeError(f"Invalid scaling configuration: {shown} (a rule of the simulated GPU)")


def declared(
    codes: Tensor,
    scales: Sequence[Tensor],
    kinds: Sequence[int],
    swizzles: Sequence[int],
    *,
    right: bool,
) -> Operand:
    """An operand of `_scaled_mm_v2`, which is told the kind of each scale."""
    two_levels = list(kinds) == [Scaling.NVFP4, Scaling.TENSOR]
    require(len(scales) == len(kinds) == 1 + two_levels, "Invalid scaling configuration")
    scaling = Scaling(kinds[0])
    scale = scales[0]
    if scaling in SWIZZLED_BLOCK:
        swizzled = len(swizzles) == len(scales) and swizzles[0] == _SWIZZLED
        require(swizzled, "MX and NVFP4 scales must be swizzled, and each scale must say if it is")
    if two_levels:
        single = scales[1].numel() == 1 and scales[1].dtype == torch.float32
        require(single, "NVFP4's scale of the tensor must be one float32")
    if scale.ndim == 2 and (scaling == Scaling.SQUARE or (right and scaling == Scaling.ROW)):
        scale = scale.t()
    operand = Operand(codes.t() if right else codes, scaling, scale, *scales[1:])
    complaint = f"{_describe(scales[0])} is no {scaling.name} scale for {operand.shape}"
    require(_fits(operand, padded=True), f"Invalid scaling configuration: {complaint}")
    return operand


def check_kernel(
    left: Operand, right: Operand, dtype: torch.dtype, capability: Capability, *, fast: bool
) -> None:
    """The GPU has a kernel for these scales, this output and this mode of accumulation."""
    pair = left.scaling, right.scaling
    named = f"{left.scaling.name} by {right.scaling.name} scales"
    same_levels = (left.tensor_scale is None) == (right.tensor_scale is None)
    require(pair in _PAIRS and same_levels, f"Invalid scaling configuration: {named}")
    require(dtype in (*FP8, *_HALVES, torch.float32), f"no kernel gives {dtype}")
    require(not (fast and left.codes.dtype == FP4), "FP4 has no fast accumulation")
    require((left.codes.dtype == FP4) == (right.codes.dtype == FP4), "no kernel mixes FP4 and FP8")
    require(dtype not in FP8 or left.scaling == Scaling.TENSOR, f"{named} give no FP8 output")
    if dtype == torch.float8_e5m2:
        require(dtype in (left.codes.dtype, right.codes.dtype), "E5M2 output needs an E5M2 operand")
    if left.scaling == Scaling.TENSOR:
        offsets = left.scale.storage_offset(), right.scale.storage_offset()
        require(not any(own % 4 for own in offsets), f"{named} must be aligned to 16 bytes")
    if left.scaling in SWIZZLED_BLOCK:
        require(capability >= _BLACKWELL, f"{named} need compute capability 10.0 or more")
    elif Scaling.STRIP in pair:
        require(capability[0] == _HOPPER[0], f"{named} need compute capability 9.0")
        require(len(left.codes) % 4 == 0, f"{named} need M to be divisible by 4")
    elif left.scaling == Scaling.ROW and capability[0] != _HOPPER[0]:  # CUTLASS, and not cuBLAS
        require(dtype in _HALVES, "only 16-bit output types are supported for row-wise scaling")
        require(right.codes.dtype == torch.float8_e4m3fn, f"{named} need E4M3 on the right")


def check_bias(bias: Tensor, columns: int, dtype: torch.dtype) -> None:
    require(bias.numel() == columns, f"the bias has {bias.numel()} elements, and not {columns}")
    require(dtype != torch.float32, "a float32 output takes no bias")
    allowed = (dtype,) if dtype in _HALVES else _HALVES
    require(bias.dtype in allowed, f"an output of {dtype} takes no bias of {bias.dtype}")


def _fits(operand: Operand, *, padded: bool = False) -> bool:
    """Whether the scale has the dtype, shape and strides of its kind. Its rows are the codes'.

    With `padded`, the rows of 128x128 scales are padded to 4, as cuBLAS reads them. Without, they
    have to be that long already.
    """
    rows, depth = operand.shape
    scale = operand.scale
    is_fp4 = operand.codes.dtype == FP4
    if block := SWIZZLED_BLOCK.get(operand.scaling):
        is_mx = operand.scaling == Scaling.MX
        return (
            (is_mx or is_fp4)
            and scale.dtype == (torch.float8_e8m0fnu if is_mx else torch.float8_e4m3fn)
            and scale.numel() == round_up(rows, 128) * round_up(blocks(depth, block), 4)
            and scale.is_contiguous()
        )
    if is_fp4 or scale.dtype != torch.float32:
        return False
    across = blocks(depth, 128)
    match operand.scaling:
        case Scaling.TENSOR:
            return scale.numel() == 1
        case Scaling.ROW:
            return scale.shape == (rows, 1) and scale.is_contiguous()
        case Scaling.STRIP:
            return scale.shape == (rows, across) and scale.t().is_contiguous()
    whole = padded or across % 4 == 0 or rows <= 128
    shape = blocks(rows, 128), round_up(across, 4) if padded else across
    return whole and scale.shape == shape and scale.is_contiguous()


def _describe(scale: Tensor) -> str:
    return f"{scale.dtype} {list(scale.shape)} with strides {list(scale.stride())}"
