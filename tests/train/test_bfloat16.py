"""The trainer's bf16 linear layer is a bf16 GEMM with one rounding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bitproof.train import bfloat16


@pytest.mark.parametrize("bias", [True, False])
def test_it_rounds_exact_sums_once(bias, monkeypatch):
    monkeypatch.setattr(bfloat16, "_SLOW_CPU", True)
    layer = nn.Linear(300, 40, bias=bias, dtype=torch.bfloat16)
    x, dy = (torch.randint(-9, 10, (2, 70, n)).bfloat16() for n in (300, 40))
    for parameter in layer.parameters():
        parameter.data.copy_(torch.randint(-9, 10, parameter.shape))
    bfloat16.speed_up(layer)
    inputs = [x.requires_grad_(), *layer.parameters()]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    y, exact = layer(x), F.linear(*wide)
    assert [saved.dtype for saved in y.grad_fn.saved_tensors] == [torch.bfloat16] * 2
    got = y, *torch.autograd.grad(y, inputs, dy)
    want = exact, *torch.autograd.grad(exact, wide, dy.double())
    for ours, right in zip(got, want, strict=True):
        assert torch.equal(ours, right.bfloat16())
