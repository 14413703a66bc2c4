"""compressed-tensors, called as llm-compressor's min-max observer calls it."""

from dataclasses import replace

import compressed_tensors  # noqa: F401 (so that the backend does not load without it)
import torch

from bitproof.backends.exporters.base import Call, Exporter
from bitproof.backends.protocol import Unsupported
from bitproof.formats import E4M3, E5M2
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Spec

_FP8_PRESETS = {(None, None): "FP8", (1, None): "FP8_DYNAMIC", (128, 128): "FP8_BLOCK"}


def export(x: torch.Tensor, preset: str) -> tuple[torch.Tensor, ...]:
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = preset_name_to_scheme(preset, ["Linear"]).weights
    height = len(x) if args.strategy == "tensor" else 1
    height, width = args.block_structure or (height, args.group_size or x.shape[1])
    tiles = torch.nn.functional.pad(x, (0, -x.shape[1] % width, 0, -len(x) % height))
    tiles = tiles.view(len(tiles) // height, height, -1, width)
    whole = [generate_gparam(x.min(), x.max())] if preset == "NVFP4" else []
    scale, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, *whole)
    with torch.compiler.set_stance("force_eager"):
        values = quantize(x, scale, None, args, global_scale=whole[0] if whole else None)
        codes = pack_fp4_to_uint8(values) if args.num_bits == 4 else values.to(torch.float8_e4m3fn)
    if preset.startswith("MX"):
        from compressed_tensors.compressors.mx_utils import compress_mx_scale

        return codes, compress_mx_scale(scale, torch.uint8)
    return codes, scale.to(torch.float8_e4m3fn if whole else torch.float32), *whole


class CompressedTensors(Exporter):
    def define(self, spec: Spec) -> Spec:
        match spec:
            case FloatScaling() if spec.format == E4M3 and spec.tile in _FP8_PRESETS:
                return FloatScaling(
                    tile=spec.tile, order="divide", precision="input", edges="values"
                )
            case MXScaling() if spec.format != E5M2:
                return replace(spec, rule="even", threshold=1.75, edges="values")
            case NVFP4Scaling():
                return NVFP4Scaling(
                    convention="compressed_tensors",
                    order="divide",
                    reciprocal=True,
                    precision="input_scales",
                    filler=0.125,
                    edges="values",
                )
        raise Unsupported("compressed-tensors has no such scheme for weights")

    def _call(self, spec: Spec) -> Call:
        if isinstance(self.define(spec), FloatScaling):
            return export, {"preset": _FP8_PRESETS[spec.tile]}
        preset = f"MXFP{spec.format.bits}" if isinstance(spec, MXScaling) else "NVFP4"
        return export, {"preset": preset}
