"""What torch-xla itself offers: casts to FP8, and gradient clipping."""

import torch
import torch_xla  # noqa: F401 (replaces torch's clip_grad_norm_)
from torch import Tensor, nn

from bitproof.backends.protocol import Unsupported
from bitproof.formats import Format
from bitproof.quant.elements import FP8_DTYPES


class TorchXLA:
    formats = tuple(FP8_DTYPES)
    clip_grad_norm = staticmethod(torch.nn.utils.clip_grad_norm_)

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        """The clamp runs on the host. On the device, XLA would fuse it into a different cast."""
        if stochastic or fmt not in FP8_DTYPES:
            raise Unsupported("torch-xla casts to E4M3 and E5M2 only, and to the nearest value")
        return x.cpu().clamp(-fmt.max, fmt.max).to(x.device).to(FP8_DTYPES[fmt])

    def xla_clip_grad_norm(self, model: nn.Module, max_norm: float, norm_type: float) -> Tensor:
        """The FSDP wrapper's own method."""
        if norm_type == torch.inf:
            raise Unsupported("torch-xla's inf norm reads values to the host in mid-graph")
        return model.clip_grad_norm_(max_norm, norm_type)  # type: ignore[operator]
