"""What the numerics suite does not ask of every backend, but users ask of our layers."""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitproof
from bitproof import oracle
from bitproof.judge.arrays import to_numpy
from bitproof.oracle.norm import Norm
from bitproof.recipes import RECIPES

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def steps(layer, call, rows=(7, 7, 7)):
    torch.manual_seed(1)
    results = []
    for i, count in enumerate(rows):
        x = (torch.randn(3, count, 40) * 4**i).requires_grad_()
        y = call(x)
        y.backward(torch.randn_like(y))
        state = [*layer.state_dict().values(), *(p.grad for p in layer.parameters())]
        results.append([y, x.grad, *(value.clone() for value in state)])
    return results


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@each_recipe
def test_compiled_gives_the_same_bits_in_one_graph(recipe):
    torch.compiler.reset()
    eager = bitproof.Linear(40, 24, bias=False, recipe=recipe)
    layer = copy.deepcopy(eager)
    rows = (7, 9, 11)  # the second size makes the graph dynamic
    assert_same(steps(layer, torch.compile(layer, fullgraph=True), rows), steps(eager, eager, rows))


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_compiled_checkpointed_and_autocast_together(recipe):
    torch.compiler.reset()
    eager = bitproof.LayerNormLinear(40, 24, recipe=recipe)
    layer = copy.deepcopy(eager)
    compiled = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    autocast = torch.autocast("cpu", torch.bfloat16)
    assert_same(steps(layer, autocast(compiled)), steps(eager, autocast(eager.__call__)))


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@each_recipe
def test_layernorm_linear_equals_the_oracle(recipe, normalization, returned):
    recipe = RECIPES[recipe]
    recipe = replace(recipe, grad_output=recipe.input) if recipe.name == "nvfp4" else recipe
    options = {"recipe": recipe, "return_layernorm_output": returned}
    layer = bitproof.LayerNormLinear(64, 32, normalization=normalization, **options).bfloat16()
    x, dy = torch.randn(48, 64).bfloat16().requires_grad_(), torch.randn(48, 32).bfloat16()
    y = layer(x)[0] if returned else layer(x)
    y.backward(dy)
    beta = np.zeros(64) if normalization == "LayerNorm" else None
    w, bias = to_numpy(layer.weight), to_numpy(layer.bias)
    want = oracle.LayerNormLinear(**options).step(
        to_numpy(x), Norm(np.ones(64), beta), w, bias, to_numpy(dy)
    )
    got = {"y": y, "dgrad": x.grad, "wgrad": layer.weight.grad, "bgrad": layer.bias.grad}
    for name, value in got.items():  # to one ulp of bf16: the norm's last bit is torch's own
        right = want[name].astype(np.float32)
        np.testing.assert_allclose(value.detach().float(), right, rtol=2.0**-7, err_msg=name)


def test_zero_centered_gamma_starts_as_the_identity():
    plain, centered = (
        bitproof.LayerNormLinear(40, 8, zero_centered_gamma=z) for z in (False, True)
    )
    centered.weight, centered.bias = plain.weight, plain.bias
    x = torch.randn(5, 40)
    assert not centered.layer_norm_weight.any()
    assert_same(centered(x), plain(x))


@each_recipe
@pytest.mark.parametrize("shape", [(0, 40), (2, 0, 40), (40,)])
def test_empty_batches_and_vectors(recipe, shape):
    layer = bitproof.Linear(40, 24, recipe=recipe)
    x = torch.randn(shape, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((*shape[:-1], 24), shape)
    assert layer.weight.grad.isfinite().all()
    assert layer.weight.grad.any() == bool(x.numel())


@each_recipe
def test_output_may_be_changed_in_place(recipe):
    layer = bitproof.Linear(40, 24, recipe=recipe)
    layer(torch.randn(5, 40)).relu_().sum().backward()
    assert layer.weight.grad.any()


def test_a_layer_used_twice_takes_one_step_even_when_replayed():
    plain = bitproof.Linear(40, 40, recipe="delayed")
    layer = copy.deepcopy(plain)

    def replayed(x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=False), use_reentrant=False)

    assert_same(steps(layer, replayed), steps(plain, lambda x: plain(plain(x))))
    assert layer.input_scaling.amax_history.count_nonzero() == 3


def test_inference_moves_no_scale():
    layer = bitproof.Linear(40, 24, recipe="delayed")
    steps(layer, layer)
    before = copy.deepcopy(layer.state_dict())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            layer(1e4 * torch.randn(5, 40))
    assert_same(layer.state_dict(), before)


def test_a_frozen_first_layer_still_learns_its_scales():
    layer = bitproof.Linear(40, 24, recipe="delayed").requires_grad_(False)
    for _ in range(2):
        layer(torch.full((5, 40), 0.5))
    assert layer.input_scaling.scale == 896


def test_scaling_state_stays_float32():
    layer = bitproof.Linear(40, 24, recipe="delayed")
    steps(layer, layer)
    before = copy.deepcopy(layer.input_scaling.state_dict())
    assert_same(layer.bfloat16().input_scaling.state_dict(), before)


def test_built_on_the_meta_device():
    layer = bitproof.LayerNormLinear(40, 24, device="meta", recipe="delayed").to_empty(device="cpu")
    for module in layer.modules():
        module.reset_parameters()
    assert layer.input_scaling.scale == 1
    assert layer(torch.randn(5, 40)).isfinite().all()


@each_recipe
def test_a_pickled_layer_carries_on(recipe):
    layer = bitproof.Linear(40, 24, recipe=recipe)
    file = io.BytesIO()
    steps(layer, layer)
    layer.zero_grad()
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(steps(loaded, loaded), steps(layer, layer))


def test_stateless_recipes_share_checkpoints_with_nn_linear():
    assert (
        bitproof.Linear(4, 4, recipe="mxfp8").state_dict().keys()
        == nn.Linear(4, 4).state_dict().keys()
    )


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"expected 40 features, not shape \(5, 41\)"):
        bitproof.Linear(40, 24)(torch.ones(5, 41))
    with pytest.raises(ValueError, match="Did you mean 'RMSNorm'"):
        bitproof.LayerNormLinear(4, 4, normalization="RMSnorm")
