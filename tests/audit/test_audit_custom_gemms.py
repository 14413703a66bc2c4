"""A Function or custom operator multiplies by a weight, and is wrong in both passes alike."""

import re

import pytest
import torch
import torch.nn.functional as F
from audits import assert_passed, first_failure, report_of
from steps import fit
from torch import nn

WIDTH = 256


def function_of(forward):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.args = args
            return forward(*args)

        @staticmethod
        def backward(ctx, dy):
            args = [a.detach().requires_grad_() if torch.is_tensor(a) else a for a in ctx.args]
            with torch.enable_grad():
                y = forward(*args)
            found = iter(torch.autograd.grad(y, list(filter(torch.is_tensor, args)), dy))
            return tuple(next(found) if torch.is_tensor(arg) else None for arg in args)

    return Fused.apply


def in_fp8(x):
    scale = 448 / x.detach().abs().max()
    return x + ((x.detach() * scale).to(torch.float8_e4m3fn).float() / scale - x.detach())


def normed(x, w, gamma):
    return F.linear(F.rms_norm(x, x.shape[-1:], gamma), w)


# Each is a forward pass, what it is given after x, and the size of x.
SOUND = {
    "plain": (F.linear, lambda own: [own.weight], 1),
    "biased": (F.linear, lambda own: [own.weight, own.bias], 1),
    "transposed": (torch.mm, lambda own: [own.weight.t()], 1),
    "scaled": (lambda x, w, s: s * F.linear(x, w), lambda own: [own.weight, 0.3], 1),
    "gated": (lambda x, w, g: g * F.linear(x, w), lambda own: [own.weight, own.gamma], 1),
    "fp8": (lambda x, w, _: F.linear(in_fp8(x), in_fp8(w)), lambda own: [own.weight, 1.5], 1),
    "small gelu": (lambda x, w: F.gelu(F.linear(x, w)), lambda own: [own.weight], 1e-3),
    "normed": (normed, lambda own: [own.weight, own.gamma], 0.1),
}


def train(name, factor):
    forward, arguments, size = SOUND[name]
    torch.manual_seed(0)
    layer = nn.Linear(WIDTH, WIDTH)
    layer.gamma = nn.Parameter(torch.full((WIDTH,), 0.7))
    given = {id(own) for own in arguments(layer)} | {id(layer.weight)}
    for own in layer.parameters():
        own.requires_grad_(id(own) in given)
    apply = function_of(lambda *args: factor * forward(*args))
    optimizer = torch.optim.SGD([own for own in layer.parameters() if own.requires_grad], 1e-3)

    def loss():
        x = size * F.normalize(torch.randn(32, WIDTH)) * WIDTH**0.5
        return (apply(x, *arguments(layer)) - 1).square().mean()

    fit(layer, loss, optimizer)


@pytest.mark.parametrize("name", SOUND)
def test_what_explains_a_factor_is_no_cover_for_another(tmp_path, name):
    assert_passed(report_of(tmp_path, lambda: train(name, 1)))
    problem = first_failure(report_of(tmp_path, lambda: train(name, 1.5)))
    assert "Fused multiplies by its weight, and the result is" in problem


def test_a_custom_operator_that_doubles_every_gemm_fails(tmp_path):
    @torch.library.custom_op("bitproof_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return 2 * x @ w.t()

    doubled.register_autograd(
        lambda ctx, dy: (None, doubled(dy.t(), ctx.saved_tensors[0].t())),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    model = nn.Linear(64, 64, bias=False).bfloat16()

    def loss():
        return doubled(torch.randn(32, 64).bfloat16(), model.weight).square().mean()

    problem = first_failure(report_of(tmp_path, lambda: fit(model, loss)))
    assert re.search(r"doubled multiplies .* (2|1.99.) times too large", problem)


@pytest.mark.parametrize(("outside", "code"), [(0.5, 0), (1, 3)])
def test_in_a_layer_of_ones_own_a_factor_may_be_meant(tmp_path, outside, code):
    apply = function_of(lambda x, w: 2 * F.linear(x, w))

    class Own(nn.Linear):
        def forward(self, x):
            return outside * apply(x, self.weight)

    model = Own(64, 64, bias=False)
    report = report_of(tmp_path, lambda: fit(model, lambda: model(torch.randn(32, 64)).var()))
    assert report.exit_code == code
    assert not code or ("2 times too large" in report.cause and "--allow" in report.cause)
