"""An audit reads each of torch's GEMM operators, and each recipe, also on simulated GPUs."""

import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from audits import assert_passed, first_failure, report_of
from parts import E4M3, E5M2, encode, mlp
from parts import train as train_plainly
from torch import nn

import bitproof
from bitproof import simulate
from bitproof.audit.capture import dispatch, gemms, matrices
from bitproof.recipes import RECIPES

OFFSETS = torch.tensor([16, 16, 48, 64], dtype=torch.int32)


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def scaled(left_scale, right_scale, depth=256, **options):
    a, b = rand(128, depth, dtype=E4M3), rand(256, depth, dtype=E4M3)
    return torch._scaled_mm(a, b.t(), left_scale, right_scale, out_dtype=torch.bfloat16, **options)


CALLS = {
    "mm": lambda: rand(24, 64) @ rand(64, 40),
    "fp16": lambda: rand(24, 64, dtype=torch.half) @ rand(64, 40, dtype=torch.half),
    "addmm": lambda: torch.addmm(rand(40), rand(24, 64), rand(64, 40), beta=0.5, alpha=2),
    "odd factors": lambda: torch.addmm(rand(4), rand(6, 8), rand(8, 4), beta=0.2, alpha=0.6),
    "bmm": lambda: rand(3, 24, 64) @ rand(3, 64, 40),
    "grouped rows": lambda: torch._grouped_mm(rand(64, 32), rand(4, 48, 32).mT, OFFSETS),
    "grouped sums": lambda: torch._grouped_mm(rand(64, 32).t(), rand(64, 48), OFFSETS),
    "per tensor": lambda: scaled(torch.tensor(0.3), torch.tensor(1.7)),
    "fast and long": lambda: scaled(torch.ones(()), torch.ones(()), 4096, use_fast_accum=True),
    "rowwise": lambda: scaled(torch.rand(128, 1) + 0.5, torch.rand(1, 256) + 0.5),
    "blocks": lambda: scaled(torch.rand(4, 128).t() + 0.5, torch.rand(2, 4).t() + 0.5, 512),
}


def gemm_cases(tmp_path, call, spoil=None):
    """The verdicts on a call that trains nothing. `spoil` changes its result in place."""
    kernel = dispatch.listening(gemms.TORCHS, lambda name, given: spoil)
    with simulate.installed("h100"), kernel:
        report = report_of(tmp_path, call)
    assert report.exit_code == (1 if spoil else 3)
    return [case for case in report.cases if case.id.startswith("gemm/")]


@pytest.mark.parametrize("name", CALLS)
def test_each_operator_passes_and_fails_with_a_result_2_percent_off(tmp_path, name):
    assert [case.verdict for case in gemm_cases(tmp_path, CALLS[name])] == ["passed"]
    (case,) = gemm_cases(tmp_path, CALLS[name], lambda y: y.mul_(1.02))
    assert "in the forward pass" in case.message


@pytest.mark.parametrize("seed", range(5))
def test_one_wrong_element_is_found_anywhere(tmp_path, seed):
    row, column = torch.randint(700, (2,), generator=torch.Generator().manual_seed(seed)).tolist()
    call = lambda: rand(700, 64) @ rand(64, 700)  # noqa: E731
    (case,) = gemm_cases(tmp_path, call, lambda y: y[row, column].add_(8))
    assert f"{row}, {column}" in case.message


def test_a_wrong_product_of_a_batch_is_found(tmp_path):
    call = lambda: rand(200, 24, 64) @ rand(200, 64, 40)  # noqa: E731
    assert gemm_cases(tmp_path, call, lambda y: y[137].mul_(1.1))[0].failed


@pytest.mark.parametrize("group", range(4))
def test_every_group_is_sampled_the_empty_one_too(tmp_path, group):
    (case,) = gemm_cases(tmp_path, CALLS["grouped sums"], lambda y: y[group].add_(1))
    assert f"in group {group}," in case.message


def test_tiles_of_scales_that_are_as_many_as_the_rows(tmp_path):
    call = lambda: scaled(torch.rand(128, 128).t() + 0.5, torch.rand(2, 128).t() + 0.5, 16384)  # noqa: E731
    assert [case.verdict for case in gemm_cases(tmp_path, call)] == ["passed"]


@pytest.mark.parametrize("beta", [0.98, 0.999])
def test_fused_adamw_passes_with_the_rounding_of_a_gpu(tmp_path, beta):
    model = mlp()
    with simulate.installed("h100"):
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, beta), fused=True)
        assert_passed(report_of(tmp_path, train_plainly, model, optimizer))


def train(recipe, compiled=False):
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).bfloat16()
    bitproof.convert(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    run = torch.compile(model, backend="aot_eager") if compiled else model
    for _ in range(3):
        run(rand(128, 128)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("gpu", [None, "h100", "b200"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_of_our_runtime_is_judged_at_its_own_precision(tmp_path, recipe, gpu):
    with simulate.installed(gpu) if gpu else nullcontext():
        report = report_of(tmp_path, train, recipe)
    assert_passed(report)
    element = RECIPES[recipe].weight.format.name
    assert [element in layer.gemms["y"] for layer in report.survey.layers.values()] == [True] * 2
    assert {"gemm", "layer", "gradient", "update"} <= {c.id.split("/")[0] for c in report.cases}
    assert "bf16" not in report.survey.flops


def test_compiled_gemms_are_judged(tmp_path):
    report = report_of(tmp_path, train, "current", True)
    assert_passed(report)
    assert set(report.survey.flops) == {"e4m3", "e4m3 x e5m2"}


def hidden_gemm(a, b, left=E4M3):
    (a, a_scale), (b, b_scale) = encode(a, left), encode(b)
    return torch.from_numpy(a.float().numpy() @ b.float().numpy()) / (a_scale * b_scale)


class HiddenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, gain):
        ctx.saved = x.detach(), weight.detach(), gain
        return hidden_gemm(x.detach(), weight.detach().t())

    @staticmethod
    def backward(ctx, dy):
        x, weight, gain = ctx.saved
        return hidden_gemm(dy, weight, E5M2), gain * hidden_gemm(dy.t(), x, E5M2), None


class HiddenLinear(nn.Linear):
    """torch sees none of its GEMMs, and no adapter knows its kernel."""

    gain = 1

    def forward(self, x):
        return HiddenMatmul.apply(x, self.weight, self.gain) + self.bias


def test_a_layer_whose_gemms_bypass_torch_is_judged_as_a_whole(tmp_path):
    model = mlp(HiddenLinear)
    optimizer = torch.optim.AdamW(model.parameters())
    report = report_of(tmp_path, train_plainly, model, optimizer)
    assert_passed(report)
    model[2].gain = 0.5
    failure = first_failure(report_of(tmp_path, train_plainly, model, optimizer))
    assert failure.startswith("step 1, 2: wgrad is")


@pytest.mark.parametrize("size", [1.0, 1e-3])
def test_a_layer_that_is_2_percent_above_its_own_gemm_fails(tmp_path, size):
    """At a small size, tanh gives its input back, and must not pass for the cause."""

    class TooLarge(bitproof.Linear):
        def forward(self, x):
            return 1.02 * super().forward(x)

    model = mlp(partial(TooLarge, bias=False))
    model[0].weight.data *= size
    failure = first_failure(
        report_of(tmp_path, train_plainly, model, torch.optim.SGD(model.parameters()))
    )
    assert re.match(r"step 1, 0: y is 1.02\d* times too large", failure)


@pytest.mark.parametrize(("device", "rounding"), [("cuda", "tf32"), ("cpu", None)])
def test_an_extension_multiplies_float32_as_tf32_on_a_gpu(monkeypatch, device, rounding):
    """On an H200, Transformer Engine does so while torch's own setting is off."""
    monkeypatch.setattr(gemms.ExtensionGemm, "device", torch.device(device))
    side = matrices.of_tensor(torch.ones(2, 2))
    assert gemms.ExtensionGemm("generic_gemm", side, side, None).float32_as == rounding


@pytest.mark.parametrize(
    ("allowed", "factor", "verdict"),
    [("tf32", 1, "passed"), ("tf32", 1.01, "failed"), (None, 1, "failed")],
)
def test_tf32_excuses_its_own_rounding_and_no_more(tmp_path, monkeypatch, allowed, factor, verdict):
    monkeypatch.setattr(gemms.Multiplication, "float32_as", allowed)
    a, b = torch.randn(24, 64), torch.randn(64, 40)
    left, right = ((side.view(torch.int32) & -(2**13)).view(torch.float32) for side in (a, b))
    truncated = factor * (left @ right)
    with dispatch.listening(gemms.TORCHS, lambda name, given: lambda y: y.copy_(truncated)):
        report = report_of(tmp_path, lambda: a @ b)
    assert [case.verdict for case in report.cases if case.id.startswith("gemm/")] == [verdict]
