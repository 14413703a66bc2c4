"""The orders in which GEMM kernels read scales. Padding is always zero: kernels do read it."""

import torch.nn.functional as F
from torch import Tensor


def swizzle(scales: Tensor) -> Tensor:
    """MXFP8 and NVFP4 scale bytes, padded to 128x4 tiles and flattened for the GEMM."""
    rows, columns = scales.shape
    padded = F.pad(scales, (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def transpose_scales(scales: Tensor) -> Tensor:
    """1x128 scales [M, blocks] as [blocks, M], with M padded to a multiple of 4."""
    return F.pad(scales.t(), (0, -len(scales) % 4)).contiguous()
