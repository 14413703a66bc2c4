"""A backend of your own.

From this folder: bitproof check numerics --backend my_backend:MyQuantizer
"""

import torch

from bitproof import Quantized
from bitproof.backends import Unsupported
from bitproof.recipes import FloatScaling, Spec


class MyQuantizer:
    """Per-tensor E4M3, with Transformer Engine's edge cases."""

    def quantize(self, x: torch.Tensor, spec: Spec, columnwise: bool) -> Quantized:
        if spec != FloatScaling() or x.numel() == 0:
            raise Unsupported("only per-tensor E4M3, on tensors with elements")
        x = (x.reshape(-1, x.shape[-1]).t() if columnwise else x).float()
        amax = torch.where(x.isnan(), 0, x.abs()).max()
        scale = (amax.new_tensor(448) / amax).clamp(max=torch.finfo(torch.float32).max)
        scale = torch.where((amax == 0) | amax.isinf(), 1, scale)
        codes = (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return Quantized(codes, {"scale_inv": 1 / scale}, spec, tuple(x.shape))
