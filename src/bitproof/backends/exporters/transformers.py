"""The quantizer behind transformers' FineGrainedFP8Config."""

import torch
import transformers.integrations.finegrained_fp8  # noqa: F401 (so that the backend does not load without it)

from bitproof.backends.exporters.base import Call, Exporter
from bitproof.backends.protocol import Unsupported
from bitproof.formats import E4M3
from bitproof.recipes import FloatScaling, Spec


def export(x: torch.Tensor, scale_fmt: str) -> tuple[torch.Tensor, ...]:
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt=scale_fmt)
    rows, columns = x.shape
    whole = torch.nn.functional.pad(x, (0, -columns % 128, 0, -rows % 128))  # it skips other shapes
    made = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"a.weight": whole})
    return made["a.weight"][:rows, :columns], made["a.weight_scale_inv"].float()


class Transformers(Exporter):
    def define(self, spec: Spec) -> Spec:
        if not (isinstance(spec, FloatScaling) and (spec.format, spec.tile) == (E4M3, (128, 128))):
            raise Unsupported("transformers quantizes only weights, to E4M3 in tiles of 128x128")
        # Rounding to a power of two hides the reciprocal.
        return FloatScaling(
            tile=spec.tile, pow2=spec.pow2, reciprocal=not spec.pow2, edges="values"
        )

    def _call(self, spec: Spec) -> Call:
        self.define(spec)
        return export, {"scale_fmt": "ue8m0" if getattr(spec, "pow2", False) else "float"}
