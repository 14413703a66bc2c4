"""A simulated GPU has CUDA's rules and the oracle's tensor cores, below torch's dispatcher."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import bitproof
from bitproof import cli, simulate
from bitproof.devices import compute_capability
from bitproof.errors import BadInput
from bitproof.oracle.operand import Operand
from bitproof.oracle.schedules import Schedule, multiply
from bitproof.oracle.tensor_cores import UNITS
from bitproof.recipes import NVFP4Scaling

CPU = torch.device("cpu")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ONE = torch.ones(())
needs_v2 = pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="torch is older than 2.10")


def ones(rows, columns, dtype=E4M3):
    return torch.ones(rows, columns).to(dtype)


def test_the_cpu_gets_its_own_kernels_back():
    x = torch.arange(1.0, 100.0)
    with simulate.installed("ada"):
        assert compute_capability(CPU) == (8, 9)
        assert not torch.equal(x / 3, x / torch.tensor(3.0))
    assert compute_capability(CPU) is None
    assert torch.equal(x / 3, x / torch.tensor(3.0))
    assert (
        torch._scaled_mm(ones(3, 5), ones(7, 5).t(), ONE, ONE, out_dtype=torch.float32)[0, 0] == 5
    )
    with pytest.raises(BadInput, match="Did you mean 'h100'"):
        simulate.install("h10")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_division_by_a_number_multiplies_by_its_float32_reciprocal(dtype):
    x = torch.arange(1.0, 257.0).to(dtype)
    want = torch.from_numpy(x.float().numpy() * (np.float32(1) / np.float32(2688))).to(dtype)
    true = x / 2688
    with simulate.installed("a100"):
        for got in (x / 2688, x.clone().div_(2688.0), torch.div(x, 2688, out=torch.empty_like(x))):
            assert torch.equal(got, want)
        assert torch.equal(x / torch.full_like(x, 2688), true)
        assert (x / -0.0)[0] == -torch.inf
        assert (torch.tensor([3]) / 2).tolist() == [1.5]
        leaf = x.clone().requires_grad_()
        (leaf / 4).sum().backward()
        assert leaf.grad.unique().tolist() == [0.25]


@pytest.mark.parametrize("reciprocal", [False, True])
def test_the_runtime_and_the_oracle_agree_on_nvfp4_with_either_division(reciprocal):
    spec = NVFP4Scaling(convention="torchao", reciprocal=reciprocal)
    scales = []
    for amax in range(1, 40):
        x = np.linspace(-amax, amax, 64, dtype=np.float32).reshape(2, 32)
        want, got = bitproof.oracle.quantize(x, spec), bitproof.quantize(torch.from_numpy(x), spec)
        assert np.array_equal(got.codes, want.codes)
        assert all(np.array_equal(got.scales[name], want.scales[name]) for name in want.scales)
        scales.append(want.scales["tensor_scale"].item())
    assert np.array_equal(scales, np.arange(1, 40, dtype=np.float32) / 2688) != reciprocal


@pytest.mark.parametrize(
    ("gpu", "fast", "interval"),
    [("ada", False, 128), ("h100", False, 128), ("h100", True, None), ("b200", False, None)],
)
def test_the_sum_is_that_of_the_gpus_tensor_cores(gpu, fast, interval):
    a, b = torch.rand(2, 16, 1024, generator=torch.Generator().manual_seed(0)).to(E4M3)
    with simulate.installed(gpu):
        got = torch._scaled_mm(a, b.t(), 3 * ONE, ONE, out_dtype=torch.float32, use_fast_accum=fast)
        out = torch._scaled_mm(a, b.t(), 3 * ONE, ONE, use_fast_accum=fast, out=torch.empty(0))
    left, right = Operand(a.float().numpy(), "e4m3", scale=3), Operand(b.float().numpy(), "e4m3")
    assert np.array_equal(got, multiply(left, right, Schedule(UNITS[gpu, "fp8"], interval)))
    assert torch.equal(out, got)


def test_bias_and_the_output_scale_follow_the_input_scales():
    a, bias = ones(16, 16), torch.full((16,), 8.0, dtype=torch.bfloat16)
    with simulate.installed("h100"):
        for dtype, want in ((torch.bfloat16, 40), (E4M3, 20)):
            got = torch._scaled_mm(a, a.t(), 2 * ONE, ONE, bias, ONE / 2, dtype)
            assert (got.dtype, got.float().unique().tolist()) == (dtype, [want])


ROWS = {"scale_a": torch.ones(16, 1), "scale_b": torch.ones(1, 16)}
STRIPS = {"scale_a": torch.ones(2, 16).t(), "scale_b": torch.ones(2, 16)}
MX = dict.fromkeys(ROWS, torch.ones(1024).to(torch.float8_e8m0fnu))


@pytest.mark.parametrize(
    ("gpu", "changes", "refusal"),
    [
        ("a100", {}, "8.9"),
        ("h100", {"mat2": ones(17, 256).t()}, "divisible by 16"),
        ("h100", {"input": ones(16, 24), "mat2": ones(16, 24).t()}, "divisible by 16"),
        ("h100", {"mat2": ones(256, 16)}, "column-major"),
        ("h100", {"input": ones(256, 16).t()}, "row-major"),
        ("h100", {"input": ones(16, 264)[:, 8:]}, "aligned"),
        ("h100", {"input": ones(16, 256, E5M2), "mat2": ones(16, 256, E5M2).t()}, "E5M2 by E5M2"),
        ("h100", {"input": ones(16, 256, torch.bfloat16)}, "no kernel takes"),
        ("h100", {"bias": torch.ones(16).bfloat16()}, "takes no bias"),
        ("h100", {"bias": torch.ones(16), "out_dtype": torch.bfloat16}, "takes no bias"),
        ("h100", {"scale_a": torch.ones(16, 1)}, "Invalid scaling"),
        ("h100", {"scale_a": ONE.double()}, "Invalid scaling"),
        ("h100", {"scale_b": torch.ones(2)[1]}, "aligned to 16 bytes"),
        ("h100", ROWS, None),
        ("ada", ROWS, "16-bit output"),
        ("b200", ROWS | {"out_dtype": torch.bfloat16}, None),
        ("h100", STRIPS, None),
        ("h100", STRIPS | {"scale_a": torch.ones(16, 2)}, "Invalid scaling"),
        ("b200", STRIPS, "9.0"),
        ("b200", MX, None),
        ("h100", MX, "10.0"),
        ("b200", MX | {"scale_a": MX["scale_a"][:128]}, "Invalid scaling"),
    ],
)
def test_what_cuda_refuses(gpu, changes, refusal):
    usual = {"input": ones(16, 256), "mat2": ones(16, 256).t(), "scale_a": ONE, "scale_b": ONE}
    arguments = usual | {"out_dtype": torch.float32} | changes
    with simulate.installed(gpu):
        if refusal:
            with pytest.raises(RuntimeError, match=refusal):
                torch._scaled_mm(**arguments)
        else:
            assert torch._scaled_mm(**arguments).unique().tolist() == [256]


@needs_v2
def test_block_scales_must_be_declared_as_swizzled():
    a, scale, kind = ones(16, 256), MX["scale_a"], F.ScalingType.BlockWise1x32
    with simulate.installed("b200"), pytest.raises(RuntimeError, match="swizzled"):
        F.scaled_mm(a, a.t(), scale, kind, scale, kind)


def test_a_dispatch_mode_sees_the_operators_and_nothing_inside_them():
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(str(operator))
            return operator(*arguments, **options or {})

    a = ones(16, 16)
    b = a.t()
    with simulate.installed("h100"), Watcher():
        torch._scaled_mm(a, b, ONE, ONE, out_dtype=torch.float32) / 3
    assert seen == ["aten._scaled_mm.default", "aten.div.Tensor"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("check numerics --simulate h10", "Did you mean 'h100'"),
        ("check numerics --simulate h100 --device cuda", "give --device cpu"),
        ("check bench --simulate h100", "needs the real device"),
        ("doctor --simulate h100 --device xla", "give --device cpu"),
        ("train config.yaml --simulate v100", "unknown GPU"),
    ],
)
def test_wrong_use_is_refused_with_its_cause(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(words.split()) == 2
    assert cause in "".join(capsys.readouterr())


def test_operands_can_be_freed_afterwards_as_fsdp2_does():
    a, b, bias = ones(16, 32), ones(16, 32), torch.ones(16).bfloat16()
    scales = torch.ones(16, 1), torch.ones(1, 16)
    with simulate.installed("h100"):
        torch._scaled_mm(a, b.t(), *scales, bias, out_dtype=torch.bfloat16)
    assert all(tensor.untyped_storage().resizable() for tensor in (a, b, bias, *scales))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_fused_adam_takes_its_betas_as_float32(kind):
    def second_moment():
        weight = torch.nn.Parameter(torch.ones(64))
        weight.grad = torch.ones(64)
        optimizer = kind([weight], fused=True)
        optimizer.step()
        return optimizer.state[weight]["exp_avg_sq"][0].item()

    assert second_moment() == pytest.approx(1e-3, rel=1e-6)
    with simulate.installed("h100"):
        assert second_moment() == pytest.approx(1 - float(np.float32(0.999)), rel=1e-6)
