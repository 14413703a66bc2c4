"""What torch offers: casts to FP8, scaled and grouped GEMMs and clipping, but no quantizer."""

import re
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from bitproof.backends.protocol import Unsupported
from bitproof.devices import compute_capability
from bitproof.formats import Format
from bitproof.quant import Quantized, native
from bitproof.quant.elements import FP8_DTYPES
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import DelayedScaling, FloatScaling, Recipe, Spec

# How torch says that a kernel is missing from its release. Any other error fails the case.
_LACKS_KERNEL = re.compile("only supports per-tensor scaling|output types are supported for row")


class StockTorch:
    formats = tuple(FP8_DTYPES)
    clip_grad_norm = staticmethod(torch.nn.utils.clip_grad_norm_)

    def define(self, spec: Spec) -> Spec:
        if isinstance(spec, DelayedScaling):
            raise Unsupported("torch has no delayed scaling. Its GEMM is that of `current`")
        # The GEMM takes the scales that decode.
        return replace(spec, convention="te") if isinstance(spec, FloatScaling) else spec

    def is_native(self, recipe: Recipe, device: torch.device) -> bool:
        return compute_capability(device) is not None

    def fast_accumulation(self, recipe: Recipe) -> Collection[str]:
        return ()

    def cast(self, x: Tensor, fmt: Format, stochastic: bool) -> Tensor:
        """The clamp is torch's too. Its cast alone does not saturate in every format or release."""
        if stochastic or fmt not in FP8_DTYPES:
            raise Unsupported("torch casts to E4M3 and E5M2 only, and to the nearest value")
        return x.clamp(-fmt.max, fmt.max).to(FP8_DTYPES[fmt]).view(torch.uint8)

    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        if left.spec.tile[1] is None:
            return _scaled_mm(left, right, dtype)
        if not native.supports(left.spec, right.spec, left.codes.device):
            raise Unsupported("torch has no GEMM for these block scales on this device")
        return native.gemm(left, right, None, dtype)  # this lays out the scales for `scaled_mm`

    def fast_gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        return _scaled_mm(left, right, dtype, fast=True)

    def gemm_to_fp8(self, left: Quantized, right: Quantized, fmt: Format, scale: Tensor) -> Tensor:
        return _scaled_mm(left, right, FP8_DTYPES[fmt], output_scale=scale).view(torch.uint8)

    def grouped_mm(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        if not (x.is_cpu or (compute_capability(x.device) or (0, 0)) >= (8, 0)):
            raise Unsupported("torch's grouped GEMM needs a CPU, or compute capability 8.0 or more")
        if x.is_cuda and (ends % 8).any():
            raise Unsupported("on a GPU, wgrad takes only groups of a multiple of 16 bytes")
        return torch._grouped_mm(x, weight.transpose(1, 2), ends)


def _scaled_mm(
    left: Quantized,
    right: Quantized,
    dtype: torch.dtype,
    *,
    fast: bool = False,
    output_scale: Tensor | None = None,
) -> Tensor:
    """For scales of the tensor or of each row. Nothing is padded, so torch meets the real shape."""
    _check_device(left.codes.device, right.matrix_shape)
    a, b = (as_matrix(q.codes).view(FP8_DTYPES[q.spec.format]) for q in (left, right))
    a_scale, b_scale = left.block_factors().reshape(-1, 1), right.block_factors().reshape(1, -1)
    try:
        return torch._scaled_mm(
            a,
            b.t(),
            a_scale,
            b_scale,
            scale_result=output_scale,
            out_dtype=dtype,
            use_fast_accum=fast,
        )
    except (RuntimeError, ValueError) as error:
        if _LACKS_KERNEL.search(str(error)):
            raise Unsupported(f"torch refuses: {str(error).splitlines()[0]}") from None
        raise


def _check_device(device: torch.device, right_shape: tuple[int, int]) -> None:
    capability = compute_capability(device)
    if capability is None and device.type != "cpu":
        raise Unsupported("this adapter drives torch's scaled GEMM on CPUs and NVIDIA GPUs only")
    if capability and capability < (8, 9):
        raise Unsupported("torch's scaled GEMM needs compute capability 8.9 or more")
    if capability and any(size % 16 for size in right_shape):
        raise Unsupported("on a GPU, torch's scaled GEMM takes N and K only in multiples of 16")
