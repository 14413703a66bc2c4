"""The CPU's kernels give the bits of the plain path, on any CPU and any number of threads."""

import platform
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import get_args
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import bitproof
from bitproof.errors import BadInput
from bitproof.parallel.norms import local_norm
from bitproof.quant import gemm, kernels
from bitproof.quant.cpu import jit, norms, strips
from bitproof.quant.ops import flatten
from bitproof.recipes import RECIPES, FloatScaling, MXRule, MXScaling, NVFP4Scaling

ON_INF = "nan", "saturate"
SPECS = [
    *dict.fromkeys(spec for recipe in RECIPES.values() for spec in recipe.specs),
    *(FloatScaling(tile=(3, 48)), FloatScaling(tile=(None, 16), convention="torchao")),
    *(MXScaling(rule="even", format="e5m2"), NVFP4Scaling(convention="torchao")),
]


@contextmanager
def plain():
    """Run as if the kernels were not installed, and fail if one is called all the same."""
    with (
        patch.object(kernels, "why_no_cpu_kernels", lambda: "turned off"),
        patch.object(jit.Kernel, "__call__", side_effect=AssertionError("a kernel ran")),
    ):
        yield


@pytest.fixture
def kernels_run(monkeypatch):
    """The names of the kernels that the test has run so far."""
    names = set()
    run = jit.Kernel.__call__

    def noted(kernel, *arguments, **constants):
        names.add(kernel.body.__name__)
        run(kernel, *arguments, **constants)

    monkeypatch.setattr(jit.Kernel, "__call__", noted)
    return names


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"mxfp4"}))  # that takes the plain path
def test_every_recipe_runs_on_the_kernels(name, kernels_run):
    """Otherwise the tests below would compare the plain path with itself."""
    for spec in RECIPES[name].specs:
        kernels_run.clear()
        q = bitproof.quantize(torch.randn(32, 256), spec)
        assert ("_quantize" if spec.tile[0] == 1 else "_encode") in kernels_run
        q.dequantize()
        gemm(q, q)
        assert {"_decode", "_multiply"} <= kernels_run


def test_casts_and_norms_run_on_the_kernels(kernels_run):
    bitproof.cast(torch.randn(100), "e2m1")
    local_norm([torch.randn(100)], 2)
    assert kernels_run == {"_encode", "_squares"}


def test_a_spec_that_the_kernels_do_not_know_takes_the_plain_path(kernels_run):
    x = torch.randn(32, 256)
    known = bitproof.quantize(x, "mxfp8")
    kernels_run.clear()
    q = bitproof.quantize(x, MXScaling(format="e2m1"))
    q.dequantize()
    gemm(q, q)
    gemm(q, known)
    assert kernels_run <= {"_look_up"}  # which reads only the E8M0 scales


def same(got, want):
    for a, b in zip(got, want, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(a.nan_to_num().signbit(), b.nan_to_num().signbit())


def round_trip(x, spec, columnwise=False):
    torch.manual_seed(1)
    q = bitproof.quantize(x, spec, columnwise=columnwise)
    return [*flatten(q), q.dequantize(), q.dequantize(torch.bfloat16)]


@settings(max_examples=120)
@given(
    spec=st.sampled_from(SPECS),
    shape=st.tuples(st.integers(1, 140), st.integers(1, 270) | st.sampled_from([16, 128, 256])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    exponent=st.sampled_from([0, -14, -130, -145, 120]),
    special=st.sampled_from([0.0, -0.0, torch.inf, torch.nan]),
    columnwise=st.booleans(),
    transposed=st.booleans(),
)
def test_quantizers(spec, shape, dtype, exponent, special, columnwise, transposed):
    torch.manual_seed(0)
    x = (torch.randn(shape).double() * 2.0**exponent).to(dtype)
    x[torch.rand(shape) < 0.01] = special
    x = x.t() if transposed else x
    got = round_trip(x, spec, columnwise)
    with plain():
        same(got, round_trip(x, spec, columnwise))


STRIPS = [
    *(MXScaling(rule=rule, on_inf=on_inf) for rule in get_args(MXRule) for on_inf in ON_INF),
    *(MXScaling(format="e5m2"), NVFP4Scaling(), NVFP4Scaling(stochastic=True)),
    *(RECIPES[name].input for name in ("rowwise", "block")),
    *(FloatScaling(tile=(1, 16), epsilon=1e-3), FloatScaling(tile=(1, 32), convention="torchao")),
]


@pytest.mark.parametrize("spec", STRIPS, ids=lambda spec: spec.key)
def test_one_pass_gives_the_plain_scales_for_any_amax(spec):
    """The amax takes every exponent, with mantissas at and beside those where a rule rounds up."""
    steps = torch.tensor([0, 0x400000, 0x600000, 0x700000, 0x780000, 0x7FFFFF])
    bits = (torch.arange(256)[:, None, None] << 23) + steps[:, None] + torch.tensor([-1, 0, 1])
    # One is dropped, so that the kernel's last group of strips is not full.
    amax = bits.flatten().clamp(0, 2**31 - 1).int().view(torch.float32)[:-1]
    x = amax[:, None] * torch.linspace(-1, 0.5, spec.tile[1] or 144)
    assert strips.fits(x, spec)
    for part in (x, x[amax < 1e-36], x[amax < 1e3]):  # NVFP4 depends on the tensor's amax too
        got = round_trip(part, spec)
        with plain():
            same(got, round_trip(part, spec))


def test_processes_share_compiled_kernels(tmp_path, monkeypatch):
    def fresh_process():
        monkeypatch.setattr(norms._squares, "variants", {})
        return norms.squares(torch.full((100,), 2.0)).item()

    monkeypatch.setenv("BITPROOF_KERNELS", str(tmp_path / "gone"))
    assert fresh_process() == 400
    monkeypatch.setenv("BITPROOF_KERNELS", str(tmp_path))
    assert fresh_process() == 400
    monkeypatch.setattr(jit.Kernel, "_trace", lambda *_: pytest.fail("traced again"))
    assert fresh_process() == 400


def small_integers(*shape):
    """Values whose sums are exact in any order, under the scales of any recipe."""
    x = torch.randint(-2, 3, shape) * 2.0 ** torch.randint(2, (shape[0], 1))
    x[:, ::16] = 7 * 2.0 ** torch.randint(3, (shape[0], 1))
    return x


@pytest.mark.parametrize("sizes", [(1, 1, 1), (9, 33, 130), (129, 257, 700)], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_gemms(name, sizes):
    m, n, k = sizes
    recipe = RECIPES[name]
    a = bitproof.quantize(small_integers(m, k), recipe.input)
    b = bitproof.quantize(small_integers(n, k), recipe.weight)
    for bias, dtype in ((None, torch.float32), (torch.randn(n), torch.bfloat16)):
        got = gemm(a, b, bias, dtype), gemm(b, a, None, dtype)
        with plain():
            same(got, (gemm(a, b, bias, dtype), gemm(b, a, None, dtype)))


@pytest.mark.parametrize("name", ["rowwise", "block", "mxfp8", "nvfp4"])
def test_unrolling_changes_no_bit(name, monkeypatch):
    a, b = (bitproof.quantize(torch.randn(rows, 300), name) for rows in (9, 33))
    want = gemm(a, b)
    monkeypatch.setattr("bitproof.quant.cpu.matmul._UNROLL_ABOVE", 0)
    same([gemm(a, b)], [want])


def test_extreme_mx_scales_are_multiplied_in_float64():
    a, b = (bitproof.quantize(torch.ones(2, 64), "mxfp8") for _ in range(2))
    a.scales["scale_e8m0"].fill_(254)
    b.scales["scale_e8m0"].fill_(0)
    assert gemm(a, b).tolist() == [[64 * 256.0**2] * 2] * 2


def everything():
    x = torch.randn(300, 530, generator=torch.Generator().manual_seed(0)).bfloat16()
    results = [torch.tensor(local_norm([x, x.float().t()], 2))]
    results += [t for name in ("rowwise", "mxfp8") for t in round_trip(x[:, :512], name)]
    for spec in (FloatScaling(tile=(1, 128)), RECIPES["nvfp4"].grad_output):
        results += round_trip(x, spec, columnwise=True)
        results.append(gemm(*[bitproof.quantize(x, spec)] * 2))
    return results


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 CPUs")
@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"], ids=["sse2", "avx2"])
def test_older_cpus_give_the_same_bits(cpu, monkeypatch):
    if cpu != "x86-64" and "+avx2" not in jit.target()[1]:
        pytest.skip("this CPU has no AVX2")
    want = everything()
    monkeypatch.setattr(jit, "target", lambda: (cpu, ""))
    same(everything(), want)


def test_threads_change_no_bit():
    before = torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(everything())
    torch.set_num_threads(before)
    same(*results)


def test_python_threads_may_call_at_once():
    x = torch.randn(512, 512)
    spec = FloatScaling(tile=(5, 80))  # no other test compiles a kernel for this tile
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: flatten(bitproof.quantize(x, spec)), range(8)))
    with plain():
        for result in results:
            same(result, flatten(bitproof.quantize(x, spec)))


def test_a_tracer_sees_torch_operators():
    traced = make_fx(lambda x: bitproof.cast(x, "e4m3"))(torch.ones(4, 4))
    x = torch.randn(4, 4)
    assert torch.equal(traced(x), bitproof.cast(x, "e4m3"))


def test_parts_that_do_not_fit_are_refused_before_a_kernel_reads_them():
    q = bitproof.quantize(torch.ones(64, 64), "mxfp8")
    short = replace(q, scales={"scale_e8m0": q.scales["scale_e8m0"][:1]})
    for use in (short.dequantize, lambda: gemm(q, short)):
        with pytest.raises(
            BadInput, match=r"scale_e8m0 is torch.uint8 \[1, 2\].*needs .*\[64, 2\]"
        ):
            use()
