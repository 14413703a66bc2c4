"""GEMMs on tensor cores, through torch's `scaled_mm`: left @ right^T.

`supports` looks at the specs and the device alone, never at a shape or a value, so what a report
says of a recipe holds for each of its GEMMs. Shapes are padded with zeros to what the kernels take.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.devices import compute_capability, cuda_version
from bitproof.formats import E2M1, E5M2
from bitproof.quant.elements import FP8_DTYPES
from bitproof.quant.layouts import swizzle
from bitproof.quant.tensor import Quantized
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Recipe, Spec

# The tiles for which tensor cores take float32 scales.
_TENSOR = (None, None)
_ROW = (1, None)
_STRIP = (1, 128)
_SQUARE = (128, 128)
# Compute capabilities.
_ADA = (8, 9)
_HOPPER = (9, 0)
_BLACKWELL = (10, 0)


def supports(left: Spec, right: Spec, device: torch.device) -> bool:
    """Whether this device has a kernel for operands of these specs."""
    capability = compute_capability(device)
    if capability is None or not hasattr(F, "scaled_mm"):  # that function is new in torch 2.10
        return False
    if not all(isinstance(s, NVFP4Scaling) or s.format in FP8_DTYPES for s in (left, right)):
        return False
    if left.format == right.format == E5M2:
        return False
    tiles = {left.tile, right.tile}
    if isinstance(left, MXScaling | NVFP4Scaling):
        return capability >= _BLACKWELL
    if tiles <= {_TENSOR, _ROW}:
        return capability >= _ADA
    is_block = tiles in ({_STRIP}, {_STRIP, _SQUARE})
    return is_block and capability[0] == _HOPPER[0] and cuda_version(device) >= (12, 9)


def supports_recipe(recipe: Recipe, device: torch.device) -> bool:
    x, w, dy = recipe.specs
    return all(supports(left, right, device) for left, right in ((x, w), (dy, w), (dy, x)))


def gemm(
    left: Quantized, right: Quantized, bias: Tensor | None, dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """As `matmul.emulate`, but the hardware chooses the order and the precision of the sum.

    `fast` asks for fast accumulation, which kernels with block scales do not have.
    """
    # The kernels round a bias to 16 bits, so it is added here, to a float32 product.
    # Transformer Engine asks cuBLAS for no float16 product of FP4, and neither does this.
    widened = bias is not None or (left.spec.format == E2M1 and dtype == torch.float16)
    product_dtype = torch.float32 if widened else dtype
    if left.spec.tile[1] is not None or _kernel_scales_rows(left.spec, right.spec, product_dtype):
        product = _multiply(operand_of(left), operand_of(right, right=True), product_dtype, fast)
        product = corner(product, left, right)
    else:
        product = _multiply(_unscaled(left), _unscaled(right), torch.float32, fast)
        factors = left.block_factors().double() * right.block_factors().double().t()
        product = (corner(product, left, right) * factors).float()
    product = (product if bias is None else product + bias.float()).to(dtype)
    return _pad(product, *product.shape)  # a corner of a wider matrix is not contiguous


def _kernel_scales_rows(left: Spec, right: Spec, dtype: torch.dtype) -> bool:
    """Whether the kernel can apply these per-tensor or per-row scales itself.

    Except on Hopper, the rowwise kernel gives no float32, and takes no E5M2 on the right.
    """
    if left.tile == right.tile == _ROW:
        return dtype != torch.float32 and right.format != E5M2
    return left.tile == right.tile


@dataclass(frozen=True)
class _Operand:
    codes: Tensor  # [rows, K], padded
    scales: list[Tensor]
    scaling: list[str]  # for each scale, a name in torch's ScalingType
    swizzled: bool = False


def _multiply(a: _Operand, b: _Operand, dtype: torch.dtype, fast: bool) -> Tensor:
    def layout(operand: _Operand) -> tuple[list[Any], list[Any]]:
        orders = [F.SwizzleType.NO_SWIZZLE] * len(operand.scales)
        if operand.swizzled:
            orders[0] = F.SwizzleType.SWIZZLE_32_4_4
        return [getattr(F.ScalingType, name) for name in operand.scaling], orders

    a_scaling, a_order = layout(a)
    b_scaling, b_order = layout(b)
    return F.scaled_mm(
        a.codes,
        b.codes.t(),
        a.scales,
        a_scaling,
        b.scales,
        b_scaling,
        a_order,
        b_order,
        output_dtype=dtype,
        use_fast_accum=fast,
    )


def operand_of(q: Quantized, *, right: bool = False) -> _Operand:
    """q in the layout that `scaled_mm` takes for its kind of scale."""
    codes = _codes(q)
    spec = q.spec
    if spec.tile == _TENSOR:
        return _Operand(codes, [_pad(q.block_factors(), 1, 1)], ["TensorWise"])
    if spec.tile == _ROW:
        scales = _pad(q.block_factors(), len(codes), 1)
        return _Operand(codes, [scales.reshape(1, -1) if right else scales], ["RowWise"])
    block = spec.scales[0]
    depth = codes.shape[1] * spec.format.codes_per_byte
    blocks = depth // (block.tile[1] or depth)
    if isinstance(spec, FloatScaling):
        if spec.tile == _STRIP:  # [rows, blocks], column-major
            scales = _pad(q.block_factors().t(), blocks, len(codes)).t()
            return _Operand(codes, [scales], ["BlockWise1x128"])
        # [blocks padded to 4, tiles down], column-major
        scales = _pad(q.block_factors(), len(codes) // 128, _round_up(blocks, 4)).t()
        return _Operand(codes, [scales], ["BlockWise128x128"])
    scales = swizzle(_pad(q.scales[block.name], len(codes), blocks))
    if isinstance(spec, MXScaling):
        return _Operand(codes, [scales.view(torch.float8_e8m0fnu)], ["BlockWise1x32"], True)
    levels = [scales.view(torch.float8_e4m3fn), q.tensor_factor().float()]
    return _Operand(codes, levels, ["BlockWise1x16", "TensorWise"], True)


def _unscaled(q: Quantized) -> _Operand:
    return _Operand(_codes(q), [q.codes.new_ones(1, 1, dtype=torch.float32)], ["TensorWise"])


def _codes(q: Quantized) -> Tensor:
    """The codes, with both sides padded to a multiple of 16, or of 128 under block scaling."""
    rows, depth = q.matrix_shape
    fmt = q.spec.format
    unit = 16 if q.spec.tile[1] is None else 128
    shape = _round_up(rows, unit), fmt.packed_bytes(_round_up(depth, unit))
    return _pad(as_matrix(q.codes), *shape).view(
        torch.float4_e2m1fn_x2 if fmt == E2M1 else FP8_DTYPES[fmt]
    )


def _round_up(size: int, unit: int) -> int:
    """The next multiple of `unit`, and never 0: some kernels take no empty matrix."""
    return max(1, -(-size // unit)) * unit


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Pad with zeros, and give row-major strides: kernels check those of a size-1 dimension too."""
    aligned = matrix.storage_offset() * matrix.itemsize % 16 == 0
    if aligned and matrix.shape == (rows, columns) and matrix.stride() == (columns, 1):
        return matrix
    padded = F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))
    return padded.flatten().view(rows, columns)


def corner(product: Tensor, left: Quantized, right: Quantized) -> Tensor:
    """The product without its padding."""
    return product.narrow(0, 0, left.matrix_shape[0]).narrow(1, 0, right.matrix_shape[0])
