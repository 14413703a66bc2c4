"""The native GEMMs, as far as they run with no GPU."""

from dataclasses import replace

import pytest
import tensor_cores
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import bitproof
from bitproof import simulate
from bitproof.formats import E5M2
from bitproof.quant import Quantized, native
from bitproof.quant.matmul import emulate
from bitproof.recipes import RECIPES, FloatScaling, MXScaling

pytestmark = pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="torch is older than 2.10")

GEMMS = {
    f"{name}-{gemm}": (recipe.specs[i], recipe.specs[j])
    for name, recipe in RECIPES.items()
    if name != "mxfp4"  # the runtime emulates it on every device
    for gemm, (i, j) in {"fprop": (0, 1), "dgrad": (2, 1), "wgrad": (2, 0)}.items()
    if gemm == "fprop" or name in ("current", "block")  # elsewhere the three have one layout
} | {
    "squares-left": (RECIPES["block"].weight, RECIPES["block"].input),
    "rows-by-tensor": (FloatScaling(tile=(1, None), pow2=True), FloatScaling(pow2=True)),
    "rows-e5m2-right": (RECIPES["rowwise"].input, replace(RECIPES["rowwise"].input, format=E5M2)),
}
SIZES = [(128, 128, 128), (131, 17, 151), (1, 260, 640), (0, 3, 5), (3, 0, 5), (3, 5, 0)]
each_size = pytest.mark.parametrize("sizes", SIZES, ids=str)


def operands(specs, sizes):
    """Each tile has a magnitude of its own, so that a scale in the wrong place shows."""
    m, n, k = sizes
    return [
        bitproof.quantize(
            torch.randn(rows, k)
            * 2.0 ** (torch.arange(rows)[:, None] % 3 + torch.arange(rows)[:, None] // 128)
            * 2.0 ** (torch.arange(k) // 16 % 3 + torch.arange(k) // 128),
            spec,
        )
        for rows, spec in zip((m, n), specs, strict=True)
    ]


def check_against_emulation(left, right, cut=0.0):
    """`cut` is what a narrow accumulator may lose, as a share of the sum of magnitudes."""
    size = left.dequantize().abs() @ right.dequantize().abs().t()
    bias = torch.randn(right.shape[0])
    for given, dtype in ((None, torch.float32), (None, torch.bfloat16), (bias, torch.bfloat16)):
        got, want = native.gemm(left, right, given, dtype), emulate(left, right, given, dtype)
        assert (got.dtype, got.shape, got.is_contiguous()) == (dtype, want.shape, True)
        slack = ((left.shape[1] + 8) * 2.0**-23 + cut) * size + torch.finfo(dtype).eps * want.abs()
        assert ((got.float() - want.float()).abs() <= slack).all()


@each_size
@pytest.mark.parametrize("gemm", [name for name, specs in GEMMS.items() if not specs[0].tile[1]])
def test_torchs_cpu_kernel_gives_the_emulated_product(gemm, sizes):
    check_against_emulation(*operands(GEMMS[gemm], sizes))


@each_size
@pytest.mark.parametrize("gemm", GEMMS)
def test_each_scale_is_where_cublas_reads_it(gemm, sizes, monkeypatch):
    monkeypatch.setattr(F, "scaled_mm", tensor_cores.scaled_mm)
    check_against_emulation(*operands(GEMMS[gemm], sizes))


@pytest.mark.parametrize("sizes", [(131, 17, 151), (1, 260, 640), (3, 5, 0)], ids=str)
@pytest.mark.parametrize("gemm", GEMMS)
def test_a_simulated_gpu_takes_each_call_and_reads_the_same_scales(gemm, sizes):
    on_hopper = GEMMS[gemm][0].tile[1] == 128
    with simulate.installed("h100" if on_hopper else "b200"):
        check_against_emulation(*operands(GEMMS[gemm], sizes), cut=2.0**-9 * on_hopper)


def test_cublas_is_asked_for_no_float16_product_of_fp4(monkeypatch):
    asked = []
    real = F.scaled_mm
    monkeypatch.setattr(F, "scaled_mm", lambda *a, **k: asked.append(k) or real(*a, **k))
    with simulate.installed("b200"):
        y = native.gemm(*operands(GEMMS["nvfp4-fprop"], (16, 16, 32)), None, torch.float16)
    assert (y.dtype, [call["output_dtype"] for call in asked]) == (torch.float16, [torch.float32])


@pytest.mark.parametrize("name", [name for name in RECIPES if f"{name}-fprop" in GEMMS])
def test_fake_cuda_operands_stay_on_the_device(name):
    real = operands(GEMMS[f"{name}-fprop"], (128, 256, 384))
    with FakeTensorMode():

        def fake(x):
            return torch.empty(x.shape, dtype=x.dtype, device="cuda")

        left, right = (
            Quantized(fake(q.codes), {k: fake(v) for k, v in q.scales.items()}, q.spec, q.shape)
            for q in real
        )
        product = native.gemm(left, right, None, torch.bfloat16)
    assert (product.device.type, product.shape) == ("cuda", (128, 256))


@pytest.mark.parametrize(
    ("capability", "cuda", "recipes"),
    [
        ((8, 0), "13.0", ""),
        ((8, 9), "13.0", "delayed current rowwise"),
        ((9, 0), "12.8", "delayed current rowwise"),
        ((9, 0), "12.10", "delayed current rowwise block"),
        ((10, 0), "13.0", "delayed current rowwise mxfp8 nvfp4"),
        ((12, 0), "13.0", "delayed current rowwise mxfp8 nvfp4"),
        ((9, 4), None, ""),  # ROCm
    ],
)
def test_what_each_gpu_runs_natively(capability, cuda, recipes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert not native.supports(MXScaling(), MXScaling(format="e2m1"), torch.device("cuda"))
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert [n for n, r in RECIPES.items() if native.supports_recipe(r, gpu)] == recipes.split()
    assert not any(native.supports_recipe(recipe, cpu) for recipe in RECIPES.values())
    for no_kernel in (
        FloatScaling(format=E5M2),
        RECIPES["block"].weight,
        FloatScaling(tile=(1, 8)),
        MXScaling(format="e2m1"),
    ):
        assert not native.supports(no_kernel, no_kernel, gpu)


def test_a_kernel_that_fails_is_not_replaced_by_emulation(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(native, "supports", lambda *_: True)
    monkeypatch.setattr(F, "scaled_mm", broken)
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS"):
        bitproof.Linear(32, 32, recipe="current")(torch.ones(32, 32))


def test_a_scale_that_is_one_of_several_experts_is_aligned_for_cublas():
    q = bitproof.quantize(torch.randn(16, 16), "current")
    ((name, scale),) = q.scales.items()
    second = replace(q, scales={name: torch.stack([scale, scale])[1]})
    with simulate.installed("h100"):
        got, want = (native.gemm(q, right, None, torch.float32) for right in (second, q))
    assert torch.equal(got, want)
