"""torchao's quantizers in plain torch, as source code for a bug report."""

from bitproof.backends.protocol import Unsupported
from bitproof.backends.torchao.support import PER_ROW, is_block
from bitproof.recipes import FloatScaling, MXScaling, Spec

_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn_x2"}
_FLOAT8 = """\
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

q = hp_tensor_to_float8_dynamic(x, {dtype}, None, round_scales_to_power_of_2={pow2}{rows})
codes, scales = q._data, [q._scale]"""
_ROWS = ", scaling_granularity=ScalingGranularity.AXISWISE, axiswise_dim=-1"
_MX = """\
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

*scales, codes = to_mx(x, {dtype}, 32, ScaleCalculationMode.{rule})"""
_NVFP4 = """\
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

tensor_scale = per_tensor_amax_to_scale(x.abs().max())
block_scales, codes = nvfp4_quantize(x, 16, tensor_scale)
scales = [block_scales, tensor_scale]"""


def for_spec(spec: Spec) -> str:
    dtype = f"torch.{_DTYPES[spec.format.name]}"
    if is_block(spec):
        raise Unsupported("its block scaling is GPU kernels")
    if isinstance(spec, FloatScaling):
        return _FLOAT8.format(dtype=dtype, pow2=spec.pow2, rows=_ROWS * (spec.tile == PER_ROW))
    return (
        _MX.format(dtype=dtype, rule=spec.rule.upper()) if isinstance(spec, MXScaling) else _NVFP4
    )
