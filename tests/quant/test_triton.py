"""The CUDA kernels with no GPU: run by Triton's interpreter, and compiled for three generations."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.xla  # PyPI's torch brings Triton, and the CPU build does not

INTERPRETED = """
import torch
from bitproof.quant import cuda, plain, quantizers
from bitproof.recipes import RECIPES, FloatScaling, NVFP4Scaling

specs = {spec: None for recipe in RECIPES.values() for spec in recipe.specs}
specs |= {NVFP4Scaling(convention="torchao"): None, FloatScaling(tile=(3, 48)): None}
x = torch.randn(45, 151) * 2.0 ** torch.randint(-20, 20, (45, 1))
x[3], x[5, 7], x[40, 150], x[9, :20] = 0, torch.nan, -torch.inf, 1e-41
for spec in specs:
    for matrix, columnwise in (x, False), (x.nan_to_num(1, 1, 1).bfloat16(), True):
        results = []
        for kernels in (cuda, plain):
            quantizers.kernels_for = quantizers.kernels_for_spec = lambda *_: kernels
            torch.manual_seed(0)
            results.append(quantizers.quantize_matrix(matrix, spec, columnwise, None))
        for got, want in zip(*results, strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=str(spec))
"""
COMPILED = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from bitproof.formats import E2M1, E4M3
from bitproof.quant import cuda

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}
POINTERS |= {torch.uint8: "*u8", torch.int32: "*i32"}

class Compiling:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *values):
        pairs = list(zip(self.kernel.params, values, strict=True))
        fixed = {p.name: v for p, v in pairs if p.is_constexpr or v is None}
        types = {p.name: POINTERS[v.dtype] if torch.is_tensor(v) else "i32" for p, v in pairs}
        source = ASTSource(self.kernel, types | dict.fromkeys(fixed, "constexpr"), fixed)
        for capability in (89, 90, 100):
            ptx = triton.compile(source, GPUTarget("cuda", capability, 32)).asm["ptx"]
            assert ".ftz" not in ptx and ".approx" not in ptx

cuda._amax, cuda._encode = Compiling(cuda._amax), Compiling(cuda._encode)
x, one = torch.ones(32, 32).bfloat16(), torch.ones(1, 1)
cuda.tile_amax(x, (1, 16), skip_nan=True)
cuda.encode(x, one, (None, None), E4M3)
cuda.encode(x.float(), one, (16, 16), E2M1, x.byte(), keep_zeros=True)
"""


@pytest.mark.parametrize(
    ("script", "interpret"), [(INTERPRETED, "1"), (COMPILED, "0")], ids=["bits", "ptx"]
)
def test_kernels(script, interpret, tmp_path):
    assert find_spec("triton")
    settings = {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
