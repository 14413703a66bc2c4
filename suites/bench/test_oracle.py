"""The oracle's tensor cores, against MMA-Sim. Both run on the CPU."""

import ml_dtypes
import numpy as np
import pytest
import torch
from timing import OURS, race

from bitproof.backends import Unsupported
from bitproof.oracle.operand import Operand
from bitproof.oracle.tensor_cores import accumulate, unit_for

# For each unit: the GPU, the elements, and MMA-Sim's class, architecture and instruction.
UNITS = {
    "h100-e4m3": ("h100", "e4m3", "WGMMA", "Hopper", "m64n128k32.f32.e4m3.e4m3"),
    "h100-bf16": ("h100", "bf16", "WGMMA", "Hopper", "m64n128k16.f32.bf16.bf16"),
    "ada-e4m3": ("ada", "e4m3", "MMA", "Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32"),
    "b200-e4m3": (
        "b200",
        "e4m3",
        "TCGen05MMA",
        "Blackwell",
        "m64n128k32.kind::f8f6f4.f32.e4m3.e4m3",
    ),
}
DTYPES = {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "bf16": np.dtype(ml_dtypes.bfloat16)}


@pytest.mark.parametrize("name", UNITS)
def test_tensor_cores(check, backend, name, rng):
    """64 x 128 outputs of 1024 terms each, in one call of each."""
    try:
        from mmasim import nv_ptx
    except ImportError:
        raise Unsupported("its peer is not installed: pip install mmasim") from None
    gpu, element, kind, *instruction = UNITS[name]
    a, b = ((32 * rng.standard_normal((rows, 1024))).astype(DTYPES[element]) for rows in (64, 128))
    x, y = (
        torch.from_numpy(side.astype(np.float32)).to(getattr(torch, side.dtype.name))
        for side in (a, b)
    )
    peer = getattr(nv_ptx, kind)(*instruction)

    def ours():
        left, right = Operand(a, element), Operand(b, element)
        return accumulate(unit_for(gpu, left, right), left, right)

    contenders = {OURS: ours, "mmasim": lambda: peer(x, y.t(), torch.zeros(64, 128))}
    race(check, torch.device("cpu"), contenders, rounds=7)
    check.same_bits("product", ours(), contenders["mmasim"]().numpy())
