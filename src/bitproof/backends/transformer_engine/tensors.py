"""Converts between Transformer Engine's padded layouts and `Quantized`, which has no padding."""

from typing import Any

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor

from bitproof.backends.transformer_engine.recipes import DTYPES
from bitproof.backends.transformer_engine.support import is_block
from bitproof.quant import Quantized
from bitproof.quant.tiles import grid
from bitproof.recipes import MXScaling, NVFP4Scaling, Spec


def from_te(theirs: Any, spec: Spec, shape: tuple[int, int], columnwise: bool) -> Quantized:
    """The rowwise or the columnwise copy of a quantized matrix of this shape."""
    shape = shape[::-1] if columnwise else shape
    side = "columnwise" if columnwise else "rowwise"
    if spec.tile == (None, None):
        codes, scale = theirs._data, theirs._scale_inv.reshape(1, 1)
        if columnwise:  # Blackwell's GEMMs need no transpose, so none is stored there
            codes = codes.t() if theirs._transpose is None else theirs._transpose
    else:
        codes, scale = (getattr(theirs, f"_{side}_{part}") for part in ("data", "scale_inv"))
        if isinstance(spec, MXScaling) and columnwise:  # stored as the rowwise copy is
            codes, scale = codes.t(), scale.t()
        elif spec.tile == (1, 128):
            scale = scale.t()
    down, across = grid(shape, spec.scales[0].tile)
    scales = [scale[:down, :across].contiguous()]
    if isinstance(spec, NVFP4Scaling):
        scales.append(getattr(theirs, f"_amax_{side}").reshape(1, 1))
    named = dict(zip(spec.scale_names, scales, strict=True))
    return Quantized(codes.contiguous(), named, spec, shape)


def to_te(q: Quantized) -> Any:
    """q as a rowwise copy of Transformer Engine's, with its scales not yet swizzled."""
    spec = q.spec
    codes = q.codes.contiguous()
    scale = q.scales[spec.scale_names[0]]
    common: dict[str, Any] = {"quantizer": None, "fake_dtype": torch.float32}
    dtype = DTYPES[spec.format]
    if spec.tile == (None, None):
        return te.Float8TensorStorage(
            data=codes, fp8_scale_inv=scale.reshape(1), fp8_dtype=dtype, **common
        )
    common |= {"rowwise_data": codes, "columnwise_data": None, "columnwise_scale_inv": None}
    if is_block(spec):
        square = spec.tile[0] == 128
        return te.Float8BlockwiseQTensorStorage(
            rowwise_scale_inv=_pad(scale if square else scale.t(), 1, 4),
            fp8_dtype=dtype,
            is_2D_scaled=square,
            **common,
        )
    common |= {"rowwise_scale_inv": _pad(scale, 128, 4), "with_gemm_swizzled_scales": False}
    if isinstance(spec, MXScaling):
        return te.MXFP8TensorStorage(fp8_dtype=dtype, **common)
    return te.NVFP4TensorStorage(
        amax_rowwise=q.scales["amax"].reshape(1),
        amax_columnwise=None,
        fp4_dtype=dtype,
        scale_dtype=te.DType.kFloat8E4M3,
        **common,
    )


def _pad(scale: Tensor, down: int, across: int) -> Tensor:
    return F.pad(scale, (0, -scale.shape[1] % across, 0, -len(scale) % down)).contiguous()
