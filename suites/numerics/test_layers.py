"""Linear and LayerNormLinear, over several steps: against the oracle and the unquantized layer."""

import numpy as np
import pytest
import torch
from steps import batches, parameters

from bitproof import oracle
from bitproof.judge.arrays import DTYPES
from bitproof.judge.check import Mismatch
from bitproof.judge.layer import Layer
from bitproof.judge.step import check_step
from bitproof.oracle import BF16
from bitproof.oracle.norm import Norm
from bitproof.oracle.steps import Parameters, unquantized_step
from bitproof.stored.golden.dumps import draw_like_transformer_engine


def train(check, layer, recipe, data, relative_error):
    reference = oracle.Linear(recipe)
    optimizer = torch.optim.SGD(layer.parameters.values(), lr=2.0**-8)
    for i, (x, dy) in enumerate(data):
        before = layer.current()
        got = layer.step(x, dy)
        try:
            check_step(
                check,
                reference,
                x,
                before,
                dy,
                got,
                relative_error=relative_error,
                rounds_before_bias=layer.backend.rounds_before_bias,
            )
        except Mismatch as mismatch:
            raise Mismatch(f"step {i}: {mismatch}") from None
        if i % 2:  # update as fused optimizers and FSDP do, which moves no version counter
            for parameter in layer.parameters.values():
                parameter.data.sub_(parameter.grad, alpha=2.0**-8)
        else:
            optimizer.step()


@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_linear(check, backend, exact_recipe, dtype, bias, relative_error, rng):
    layer = Layer(backend, exact_recipe, *parameters(rng, DTYPES[dtype], bias=bias))
    train(check, layer, exact_recipe, batches(rng, DTYPES[dtype]), relative_error)


@pytest.mark.parametrize(("dtype", "bias"), [("bf16", True), ("fp32", False)], ids=["bf16", "fp32"])
@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
def test_layernorm_linear(check, backend, exact_recipe, norm, dtype, bias, relative_error, rng):
    dtype = DTYPES[dtype]
    layer = Layer(backend, exact_recipe, *parameters(rng, dtype, bias=bias, norm=norm))
    data = [((x + 0.5).astype(dtype), dy) for x, dy in batches(rng, dtype)]  # a mean to remove
    data[2] = (data[2][0] * 2.0**-9).astype(dtype), data[2][1]  # a variance below eps
    train(check, layer, exact_recipe, data, relative_error)


@pytest.mark.parametrize("sizes", [(128, 128, 128), (30, 150, 41)], ids=["square", "ragged"])
def test_linear_leading_dims(check, backend, exact_recipe, sizes, relative_error, rng):
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16, sizes))
    data = [[v.reshape(2, sizes[0] // 2, -1) for v in pair] for pair in batches(rng, BF16, sizes)]
    train(check, layer, exact_recipe, data[:2], relative_error)


def test_linear_strides(check, backend, exact_recipe, relative_error, rng):
    """Inputs with the strides of a transpose, and of a slice of a fused projection."""
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    (x, dy), (x2, dy2), *_ = batches(rng, BF16)
    data = [(np.asfortranarray(x), np.asfortranarray(dy))]
    data.append([np.hstack([v, -v])[:, : v.shape[1]] for v in (x2, dy2)])
    train(check, layer, exact_recipe, data, relative_error)


def test_linear_magnitudes(check, backend, exact_recipe, relative_error, rng):
    """As in a real model: outlier channels, tiny gradients, and rows of zeros for padding."""
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    data = batches(rng, BF16)[:2]
    for x, dy in data:
        x[:, rng.integers(x.shape[1], size=3)] *= 64
        dy *= 2.0**-24
        x[-40:] = dy[-40:] = 0
    train(check, layer, exact_recipe, data, relative_error)


@pytest.mark.usefixtures("poisoned_memory")
def test_linear_empty(check, backend, exact_recipe, rng):
    """An expert that is sent no tokens."""
    x, dy = (v[:0] for v in batches(rng, BF16)[0])
    backend.quantize(x, exact_recipe.input)  # a backend that takes no empty tensors says so here
    w, bias, _ = given = parameters(rng, BF16)
    got = Layer(backend, exact_recipe, *given).step(x, dy)
    for name, like in {"dgrad": x, "wgrad": w, "bgrad": bias}.items():
        check.same_bits(name, abs(got[name]), np.zeros_like(like))


def test_autocast(check, backend, exact_recipe, relative_error, rng):
    """Float32 parameters that hold bf16 values, so that casting them or not changes nothing."""
    w, bias, _ = parameters(rng, BF16)
    layer = Layer(backend, exact_recipe, w.astype(np.float32), bias.astype(np.float32))
    layer.call = torch.autocast(backend.device.type, torch.bfloat16)(layer.module.__call__)
    train(check, layer, exact_recipe, batches(rng, BF16)[:1], relative_error)


@pytest.mark.only(lambda recipe: recipe.name in ("delayed", "current", "mxfp8"))
def test_traced(check, backend, exact_recipe, relative_error, rng):
    """Under torch.compile's tracing and its autograd, with no code generated."""
    torch.compiler.reset()
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    layer.call = torch.compile(layer.module, backend="aot_eager")
    train(check, layer, exact_recipe, batches(rng, BF16)[:2], relative_error)


@pytest.mark.full
def test_compiled(check, backend, exact_recipe, relative_error, rng):
    torch.compiler.reset()
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    layer.call = torch.compile(layer.module)
    train(check, layer, exact_recipe, batches(rng, BF16), relative_error)


@pytest.mark.only(lambda recipe: recipe.name == "block")
@pytest.mark.parametrize("layer_kind", ["Linear", "LayerNormLinear"])
def test_transformer_engine_limits(check, backend, recipe, layer_kind):
    """That project's limits fail correct code on about one seed in six, so --seed is ignored."""
    limits = {"y": 0.5, "dgrad": 1, "wgrad": 1, "bgrad": 0.5}
    norm = None
    if layer_kind == "LayerNormLinear":
        limits |= {"y": 0.9, "ln_out": 0.5}
        norm = Norm(np.ones(256, BF16), np.zeros(256, BF16))
    data = draw_like_transformer_engine(1234, (16, 256, 128), torch.bfloat16, with_bias=True)
    given = Parameters(data["w"], data["bias"], norm)
    got = Layer(backend, recipe, *given).step(data["x"], data["dy"])
    plain = unquantized_step(data["x"], given, data["dy"])
    for name, limit in limits.items():
        a, b = got[name], plain[name].astype(BF16)
        check.output(name, a, b)
        error = np.where(b == 0, (a != b).astype(BF16), abs((a - b) / b)).astype(np.float32).mean()
        check.at_most(name, float(error.astype(BF16)), np.nextafter(limit, 0))
