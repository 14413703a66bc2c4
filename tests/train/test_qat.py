"""A layer under `qat` computes what torchao's own layer does, which axolotl uses."""

import copy

import pytest
import torch
from torch import nn
from torchao.prototype.qat import MXFakeQuantizeConfig
from torchao.quantization import quantize_
from torchao.quantization.qat import QATConfig
from torchao.quantization.qat import fake_quantize_config as configs

import bitproof
from bitproof.errors import BadInput
from bitproof.recipes import RECIPES
from bitproof.train import qat
from bitproof.train.config.schema import Qat

FP8 = configs.Float8FakeQuantizeConfig(torch.float8_e4m3fn)
THEIRS = {
    ("int4", "int8"): (
        configs.Int4WeightFakeQuantizeConfig(32, torch.bfloat16),
        configs.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
    ),
    ("int4", "fp8"): (configs.Int4WeightFakeQuantizeConfig(32), FP8),
    ("int4", None): (configs.Int4WeightFakeQuantizeConfig(32), None),
    ("fp8", "fp8"): (FP8, FP8),
    ("mxfp4", "mxfp4"): (MXFakeQuantizeConfig(), MXFakeQuantizeConfig()),
}


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.linspace(-1, 1, y.numel()).view_as(y))
    return y, x.grad, model[0].weight.grad


@pytest.mark.parametrize(("weight", "activation"), THEIRS)
def test_a_step_is_torchaos(weight, activation):
    ours = nn.Sequential(nn.Linear(64, 32, bias=False))
    theirs, plain = copy.deepcopy(ours), copy.deepcopy(ours)
    qat.convert(ours, Qat(weight_dtype=weight, activation_dtype=activation))
    weights, inputs = THEIRS[weight, activation]
    quantize_(theirs, QATConfig(weight_config=weights, activation_config=inputs))
    x = torch.randn(2, 8, 64)
    got = step(ours, x)
    torch.testing.assert_close(got, step(theirs, x))
    assert not torch.allclose(got[0], plain(x), atol=1e-3)


def test_nvfp4_rounds_as_the_recipe_does_and_passes_gradients_straight_through():
    """torchao's own NVFP4 layer needs a Blackwell GPU."""
    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    qat.convert(model, Qat(weight_dtype="nvfp4", activation_dtype="nvfp4", group_size=16))
    x = torch.randn(16, 64)
    spec = RECIPES["nvfp4"].input
    rounded_x, rounded_w = (bitproof.quantize(t, spec).dequantize() for t in (x, model[0].weight))
    rounded = nn.Sequential(nn.Linear(64, 32, bias=False))
    rounded[0].weight = nn.Parameter(rounded_w)
    torch.testing.assert_close(step(model, x), step(rounded, rounded_x))
    assert not model(torch.zeros(16, 64)).any()


def test_a_group_that_does_not_divide_a_layer_is_refused():
    with pytest.raises(BadInput, match="256 does not divide the 64 inputs of 0"):
        qat.convert(nn.Sequential(nn.Linear(64, 32)), Qat(weight_dtype="int4", group_size=256))
