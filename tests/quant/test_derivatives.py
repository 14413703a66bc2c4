"""A derivative through a quantized layer is right, or it is an error. It is never a silent zero."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.autograd import forward_ad, functional
from torch.distributed.tensor import init_device_mesh
from torch.utils.checkpoint import checkpoint

import bitproof
from bitproof.parallel import column_parallel, row_parallel
from bitproof.recipes import RECIPES


def gradient(y, x):
    """dy is a constant here, so only the layer's own operands can carry a graph."""
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def penalty(layer, x):
    y = layer(x)
    (y.sum() + gradient(y, x).square().sum()).backward()


def dgrad_by_weight(layer, x):
    torch.autograd.grad(gradient(layer(x), x).sum(), layer.weight, allow_unused=True)


def wgrad_by_input(layer, x):
    torch.autograd.grad(gradient(layer(x), layer.weight).sum(), x, allow_unused=True)


def hessian(layer, x):
    functional.hessian(lambda x: layer(x).square().sum(), x)


def hessian_vector_product(layer, x):
    functional.hvp(lambda x: layer(x).square().sum(), x, torch.ones_like(x))


def jvp(layer, x):
    functional.jvp(layer, x, torch.ones_like(x))


def forward_over_reverse(layer, x):
    y = layer(x)
    with forward_ad.dual_level():
        torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones_like(y), torch.ones_like(y)))


SECOND_ORDER = [
    penalty,
    dgrad_by_weight,
    wgrad_by_input,
    hessian,
    hessian_vector_product,
    jvp,
    forward_over_reverse,
]


@pytest.fixture
def x():
    return torch.randn(4, 32, requires_grad=True)


@pytest.mark.parametrize("differentiate", SECOND_ORDER)
@pytest.mark.parametrize("kind", [bitproof.Linear, bitproof.LayerNormLinear])
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_a_second_derivative_is_refused(recipe, kind, differentiate, x):
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        differentiate(kind(32, 32, recipe=recipe), x)


def test_a_penalty_is_refused_under_checkpointing(x):
    layer = bitproof.Linear(32, 32)
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        penalty(lambda x: checkpoint(layer, x, use_reentrant=False), x)


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.long)]
)
def test_a_compiled_layer_refuses_it_too(backend, x):
    torch.compiler.reset()
    plain = bitproof.Linear(32, 32)
    layer = torch.compile(plain, backend=backend, fullgraph=True)
    for differentiate in SECOND_ORDER:
        with pytest.raises(RuntimeError, match=r"cannot differentiate twice|create_graph=False"):
            differentiate(layer, x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_layer_may_keep_its_graph_and_have_its_output_changed(backend, x):
    torch.compiler.reset()
    plain = bitproof.Linear(32, 32)
    grads = []
    for layer in (plain, torch.compile(plain, backend=backend, fullgraph=True)):
        loss = layer(x).relu_().sum()
        grads += [torch.autograd.grad(loss, x, retain_graph=again) for again in (True, False)]
    torch.testing.assert_close(grads[:2], grads[2:], rtol=0, atol=0)


def _split_layers():
    mesh = init_device_mesh("cpu", (1,))
    for split in (column_parallel, row_parallel):
        for differentiate in SECOND_ORDER:
            layer = split(bitproof.Linear(32, 32), mesh)
            with pytest.raises(RuntimeError, match="cannot differentiate twice"):
                differentiate(layer, torch.randn(4, 32, requires_grad=True))


def test_tensor_parallel_layers_refuse_it_too():
    on_ranks(1, _split_layers)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.vmap(f)(x),
        lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
    ],
    ids=["grad", "jvp", "vmap", "hessian"],
)
def test_torch_func_is_refused(transform, x):
    with pytest.raises(RuntimeError, match="functorch transforms"):
        transform(bitproof.Linear(32, 32), x)


def test_forward_mode_is_refused(x):
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward mode"):
        bitproof.Linear(32, 32)(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("recipe", RECIPES)
def test_asking_for_a_graph_changes_no_first_derivative(recipe, x):
    results = []
    for create_graph in (False, True):
        torch.manual_seed(1)
        layer = bitproof.Linear(32, 32, recipe=recipe)
        loss = layer(x).square().sum()
        grads = torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=create_graph)
        results.append([*grads, *layer.buffers()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not any(buffer.requires_grad for buffer in layer.buffers())


def test_a_penalty_passes_a_frozen_last_layer(x):
    """Its dgrad is then a constant, which has no derivative to lose. MXFP8 keeps ones exact."""
    first = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    grads = []
    for last in (nn.Linear(32, 1), bitproof.Linear(32, 1, recipe="mxfp8")):
        nn.init.ones_(last.requires_grad_(False).weight)
        first.zero_grad()
        penalty(nn.Sequential(first, last), x)
        grads.append(first[0].weight.grad)
    torch.testing.assert_close(*grads)


def test_dequantize_passes_a_derivative_to_its_scale(x):
    q = bitproof.quantize(x, "current")
    scale = q.scales["scale_inv"]
    with forward_ad.dual_level():
        q.scales["scale_inv"] = forward_ad.make_dual(scale, torch.ones_like(scale))
        assert torch.equal(forward_ad.unpack_dual(q.dequantize()).tangent, q.values())
    q.scales["scale_inv"] = scale.requires_grad_()
    torch.testing.assert_close(gradient(q.dequantize(), scale).sum(), q.values().sum())


def test_no_gradient_flows_to_the_scale_in_force(x):
    q = bitproof.quantize(x, "delayed", scale=torch.ones((), requires_grad=True))
    assert not q.dequantize().requires_grad
