"""The quantized tensors of NVIDIA's Model Optimizer."""

import modelopt.torch.quantization.qtensor  # noqa: F401 (so that the backend does not load without it)
import torch

from bitproof.backends.exporters.base import Call, Exporter
from bitproof.backends.protocol import Unsupported
from bitproof.formats import E2M1, E4M3
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Spec, Tile

_FP8_TILES: dict[Tile, dict[str, object]] = {
    (None, None): {},
    (1, None): {"axis": 0},
    (128, 128): {"block_sizes": {-1: 128, -2: 128}},
}


def export_fp8(x: torch.Tensor, **tiles: object) -> tuple[torch.Tensor, ...]:
    from modelopt.torch.quantization.qtensor import FP8QTensor

    q, scale = FP8QTensor.quantize(x, **tiles)
    return q._quantized_data, scale.float()


def export_mx(x: torch.Tensor, bits: int) -> tuple[torch.Tensor, ...]:
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor

    q, scale = MXFP8QTensor.quantize(x) if bits == 8 else MXFP4QTensor.quantize(x, 32)
    return q._quantized_data, scale.view(len(x), -1)


def export_nvfp4(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    q, scale, tensor_scale = NVFP4QTensor.quantize(x, 16)
    return q._quantized_data, scale, tensor_scale


class ModelOpt(Exporter):
    def define(self, spec: Spec) -> Spec:
        match spec:
            case FloatScaling() if spec.format == E4M3 and spec.tile in _FP8_TILES:
                return FloatScaling(
                    tile=spec.tile, order="divide", precision="input", edges="values"
                )
            case MXScaling() if spec.format == E4M3:
                return MXScaling(on_inf="saturate", edges="values")
            case MXScaling() if spec.format == E2M1:
                return MXScaling(format=E2M1, edges="values")
            case NVFP4Scaling():
                return NVFP4Scaling(
                    convention="torchao", order="divide", floor=2.0**-9, filler=1.0, edges="values"
                )
        raise Unsupported("ModelOpt has no such quantized tensor")

    def _call(self, spec: Spec) -> Call:
        match self.define(spec):
            case FloatScaling():
                return export_fp8, _FP8_TILES[spec.tile]
            case MXScaling():
                return export_mx, {"bits": spec.format.bits}
        return export_nvfp4, {}
