"""Decodes block, MXFP8 and NVFP4 tensors of Transformer Engine as the audit reads their codes."""

import engine_on_cpu  # noqa: F401
import torch

import bitproof
from bitproof.audit.capture.stacks.transformer_engine import matrix_of
from bitproof.backends.transformer_engine.tensors import to_te
from bitproof.quant.layouts import swizzle
from bitproof.recipes import RECIPES

x = torch.randn(160, 384) * torch.logspace(-2, 2, 160)[:, None]
for name in ("current", "block", "mxfp8", "nvfp4"):
    for spec in (RECIPES[name].input, RECIPES[name].weight):
        ours = bitproof.quantize(x, spec)
        theirs = to_te(ours)
        torch.testing.assert_close(matrix_of(theirs).decoded(slice(None)), ours.dequantize())
        if hasattr(theirs, "_with_gemm_swizzled_scales"):
            theirs._rowwise_scale_inv = swizzle(theirs._rowwise_scale_inv)
            theirs._with_gemm_swizzled_scales = True
            torch.testing.assert_close(matrix_of(theirs).decoded(slice(None)), ours.dequantize())
        print(name)
