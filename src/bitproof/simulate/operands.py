"""Reads the operands of a scaled GEMM, with each scale taken from where cuBLAS would look for it.

An operand's codes are [rows, K] here, so the right one is transposed back. A kernel sees only
memory: once a scale's shape and strides have been accepted, they play no further part.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from bitproof import oracle
from bitproof.formats import E2M1, E4M3, E5M2
from bitproof.judge.arrays import to_numpy
from bitproof.oracle import Array, QuantizedArray
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Spec, Tile

FP4 = torch.float4_e2m1fn_x2
FORMATS = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2, FP4: E2M1}


class Scaling(IntEnum):
    """The numbers are those of torch's `ScalingType`, which torch 2.9 lacks."""

    TENSOR = 0
    ROW = 1
    NVFP4 = 2
    MX = 3
    STRIP = 4
    SQUARE = 5


_TILES: dict[Scaling, Tile] = {
    Scaling.TENSOR: (None, None),
    Scaling.ROW: (1, None),
    Scaling.STRIP: (1, 128),
    Scaling.SQUARE: (128, 128),
}
SWIZZLED_BLOCK = {Scaling.MX: 32, Scaling.NVFP4: 16}


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, unit: int) -> int:
    return blocks(size, unit) * unit


@dataclass(frozen=True)
class Operand:
    codes: Tensor
    scaling: Scaling
    scale: Tensor
    tensor_scale: Tensor | None = None  # NVFP4's second level

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.codes.dtype == FP4 else 1)

    def read(self) -> QuantizedArray:
        fmt = FORMATS[self.codes.dtype]
        spec: Spec
        if self.scaling == Scaling.NVFP4:
            spec = NVFP4Scaling(convention="torchao")  # it stores the tensor's factor as it is
            factor = 1.0 if self.tensor_scale is None else self.tensor_scale.item()
            scales = [self._unswizzled(), np.full((1, 1), factor, np.float32)]
        elif self.scaling == Scaling.MX:
            spec = MXScaling(format=fmt)
            scales = [self._unswizzled()]
        else:
            spec = FloatScaling(format=fmt, tile=_TILES[self.scaling])
            scales = [self._float_scales()]
        # A copy: FSDP2 could no longer free a storage that NumPy has seen.
        codes = to_numpy(self.codes.view(torch.uint8).contiguous())
        named = dict(zip(spec.scale_names, scales, strict=True))
        return QuantizedArray(codes, named, spec, self.shape)

    def _float_scales(self) -> Array:
        rows, depth = self.shape
        across = blocks(depth, 128)
        shape, strides = {
            Scaling.TENSOR: ((1, 1), (1, 1)),
            Scaling.ROW: ((rows, 1), (1, 1)),
            Scaling.STRIP: ((rows, across), (1, rows)),
            Scaling.SQUARE: ((blocks(rows, 128), across), (round_up(across, 4), 1)),
        }[self.scaling]
        return to_numpy(self.scale.as_strided(shape, strides).contiguous())

    def _unswizzled(self) -> Array:
        rows, depth = self.shape
        across = blocks(depth, SWIZZLED_BLOCK[self.scaling])
        # For each byte of memory, which scale it holds, counting from 1. Padding holds none.
        holds = oracle.swizzle(np.arange(1, rows * across + 1).reshape(rows, across))
        scales = np.empty(rows * across + 1, np.uint8)
        scales[holds] = to_numpy(self.scale.view(torch.uint8).flatten())
        return scales[1:].reshape(rows, across)
