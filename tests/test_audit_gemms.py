"""An audit reads each of torch's GEMM operators, and each recipe, also on simulated GPUs."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from audits import assert_passed, first_failure, report_of
from parts import E4M3, E5M2, encode, mlp
from parts import train as train_plainly
from torch import nn

import bitproof
from bitproof import simulate
from bitproof.audit.operators import Gemm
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
    "bmm": lambda: rand(3, 24, 64) @ rand(3, 64, 40),
    "grouped rows": lambda: torch._grouped_mm(rand(64, 32), rand(4, 48, 32).mT, OFFSETS),
    "grouped sums": lambda: torch._grouped_mm(rand(64, 32).t(), rand(64, 48), OFFSETS),
    "per tensor": lambda: scaled(torch.tensor(0.3), torch.tensor(1.7)),
    "fast and long": lambda: scaled(torch.ones(()), torch.ones(()), 4096, use_fast_accum=True),
    "rowwise": lambda: scaled(torch.rand(128, 1) + 0.5, torch.rand(1, 256) + 0.5),
    "blocks": lambda: scaled(torch.rand(4, 128).t() + 0.5, torch.rand(2, 4).t() + 0.5, 512),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_operator_passes_and_fails_with_a_result_2_percent_off(tmp_path, monkeypatch, name):
    read = Gemm.read_result
    with simulate.installed("h100"):
        report = report_of(tmp_path, CALLS[name])
        assert_passed(report)
        assert not report.survey.unseen
        monkeypatch.setattr(Gemm, "read_result", lambda own, parts, y: read(own, parts, y * 1.02))
        assert "in the forward pass" in first_failure(report_of(tmp_path, CALLS[name]))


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


class EngineLinear(nn.Linear):
    """A stand-in for Transformer Engine's layer: it has its attributes, and torch sees no GEMM."""

    fp8, gain = True, 1

    def __init__(self, *sizes):
        super().__init__(*sizes)
        recipe = SimpleNamespace(fp8_format=SimpleNamespace(name="HYBRID"), delayed=lambda: False)
        self.fp8_meta = {"recipe": recipe}

    def forward(self, x):
        return HiddenMatmul.apply(x, self.weight, self.gain) + self.bias


def test_a_layer_whose_gemms_bypass_torch_is_judged_as_a_whole(tmp_path):
    model = mlp(EngineLinear)
    optimizer = torch.optim.AdamW(model.parameters())
    report = report_of(tmp_path, train_plainly, model, optimizer)
    assert_passed(report)
    assert set(report.survey.flops) == {"e4m3", "e4m3 x e5m2"}
    model[2].gain = 0.5
    failure = first_failure(report_of(tmp_path, train_plainly, model, optimizer))
    assert failure.startswith("step 1, 2: wgrad is")
