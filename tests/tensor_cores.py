"""A GPU's scaled GEMM with exact sums, which shows where the native path puts its scales.

It finds each scale in memory as cuBLAS documents it, with no code of bitproof's.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
real_scaled_mm = F.scaled_mm


def values(codes):
    if codes.dtype != torch.float4_e2m1fn_x2:
        return codes.double().numpy()
    packed = codes.view(torch.uint8).numpy()
    return np.stack([E2M1[packed & 15], E2M1[packed >> 4]], -1).reshape(len(packed), -1)


def factors(scale, scaling, rows, depth):
    """The scale of each element."""
    memory = scale.as_strided([scale.numel()], [1]).float().double().numpy()
    r, k = np.indices((rows, depth))
    if scaling.name in ("BlockWise1x32", "BlockWise1x16"):
        block = int(scaling.name[-2:])
        c = k // block
        tiles_across = -(-depth // block // 4)
        tile = r // 128 * tiles_across + c // 4
        return memory[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]
    return memory[
        {
            "TensorWise": 0 * r,
            "RowWise": r,
            "BlockWise1x128": k // 128 * rows + r,
            "BlockWise128x128": r // 128 * (-(-depth // 512) * 4) + k // 128,
        }[scaling.name]
    ]


def check_as_on_cuda(*arguments, **options):
    """Apply torch's own rules for shapes, strides and scale layouts on a GPU, with fake tensors."""

    def fake(x):
        if isinstance(x, list):
            return [fake(item) for item in x]
        if not torch.is_tensor(x):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    with FakeTensorMode():
        return real_scaled_mm(*map(fake, arguments), **options)


def scaled_mm(*arguments, output_dtype, **options):
    check_as_on_cuda(*arguments, output_dtype=output_dtype, **options)
    a, b, a_scales, a_scaling, b_scales, b_scaling, *_ = arguments
    if a_scaling[0].name == "RowWise":  # what the CUDA kernel refuses, and its fake does not
        assert output_dtype != torch.float32
        assert b.dtype == torch.float8_e4m3fn
    operands, after = [], []
    for codes, scales, scalings in ((a, a_scales, a_scaling), (b.t(), b_scales, b_scaling)):
        x = values(codes)
        row_factors = np.ones((len(codes), 1))
        for scale, scaling in zip(scales, scalings, strict=True):
            if scaling.name.startswith("Block"):
                x = x * factors(scale, scaling, *x.shape)
            else:
                row_factors = row_factors * factors(scale, scaling, len(x), 1)
        operands.append(x)
        after.append(row_factors.astype(np.float32))
    product = (operands[0] @ operands[1].T).astype(np.float32) * (after[0] * after[1].T)
    return torch.from_numpy(product).to(output_dtype)
