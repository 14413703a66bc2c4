"""Linear and LayerNormLinear, over several steps: against the oracle and the unquantized layer."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from steps import batches, parameters

from bitproof import oracle
from bitproof.harness.arrays import DTYPES
from bitproof.harness.check import Mismatch
from bitproof.harness.layer import (
    Layer,
    draw_like_transformer_engine,
    expected_step,
    unquantized_step,
)
from bitproof.oracle import BF16
from bitproof.oracle.norm import Norm


def check_quantized(check, name, got, want, unquantized):
    """The distance from the unquantized result is the oracle's: no larger, and no smaller."""
    size = np.linalg.norm(unquantized)
    error, right, slack = (
        np.linalg.norm(v) / size
        for v in (got.astype(np.float64) - unquantized, want.value - unquantized, want.slack)
    )
    # However loose the slack, a result must be nearer the oracle's than the unquantized one.
    floor, bound = max(right - slack, right / 2), right + slack
    check.measure(f"{name} against unquantized", error, bound, floor)
    if not floor <= error <= bound:
        with suppress(Mismatch):
            check.within(name, got, want)  # for its map
        why = (
            "too close: this GEMM was not quantized as the recipe says" if error < floor else "off"
        )
        raise Mismatch(
            f"{name} is {error:.4%} from the unquantized layer, "
            f"where the recipe gives {floor:.4%} to {bound:.4%}. It is {why}"
        )


def train(check, layer, recipe, data, relative_error):
    reference = oracle.Linear(recipe)
    optimizer = torch.optim.SGD(layer.parameters.values(), lr=2.0**-8)
    for i, (x, dy) in enumerate(data):
        before, got = layer.current(), layer.step(x, dy)
        x, dy = (oracle.tensor.as_matrix(v) for v in (x, dy))
        got |= {name: oracle.tensor.as_matrix(got[name]) for name in ("y", "dgrad")}
        rounds = layer.subject.rounds_before_bias
        want = expected_step(reference, x, before, dy, got.get("ln_out"), relative_error, rounds)
        plain = unquantized_step(x, before, dy)
        try:
            for name in ("y", "dgrad", "wgrad"):
                check_quantized(check, name, got[name], want[name], plain[name])
            for name, estimate in want.items():
                check.within(name, got[name], estimate)
        except Mismatch as mismatch:
            raise Mismatch(f"step {i}: {mismatch}") from None
        if i % 2:  # as fused optimizers and FSDP do it: no version counter moves
            for parameter in layer.parameters.values():
                parameter.data.sub_(parameter.grad, alpha=2.0**-8)
        else:
            optimizer.step()


@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_linear(check, subject, exact_recipe, dtype, bias, relative_error, rng):
    layer = Layer(subject, exact_recipe, *parameters(rng, DTYPES[dtype], bias=bias))
    train(check, layer, exact_recipe, batches(rng, DTYPES[dtype]), relative_error)


@pytest.mark.parametrize(("dtype", "bias"), [("bf16", True), ("fp32", False)], ids=["bf16", "fp32"])
@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
def test_layernorm_linear(check, subject, exact_recipe, norm, dtype, bias, relative_error, rng):
    dtype = DTYPES[dtype]
    layer = Layer(subject, exact_recipe, *parameters(rng, dtype, bias=bias, norm=norm))
    data = [((x + 0.5).astype(dtype), dy) for x, dy in batches(rng, dtype)]  # a mean to remove
    data[2] = (data[2][0] * 2.0**-9).astype(dtype), data[2][1]  # a variance below eps
    train(check, layer, exact_recipe, data, relative_error)


@pytest.mark.parametrize("sizes", [(128, 128, 128), (30, 150, 41)], ids=["square", "ragged"])
def test_linear_leading_dims(check, subject, exact_recipe, sizes, relative_error, rng):
    layer = Layer(subject, exact_recipe, *parameters(rng, BF16, sizes))
    data = [[v.reshape(2, sizes[0] // 2, -1) for v in pair] for pair in batches(rng, BF16, sizes)]
    train(check, layer, exact_recipe, data[:2], relative_error)


def test_linear_strides(check, subject, exact_recipe, relative_error, rng):
    """As after a transpose, or from the slices of a fused projection."""
    layer = Layer(subject, exact_recipe, *parameters(rng, BF16))
    (x, dy), (x2, dy2), *_ = batches(rng, BF16)
    data = [(np.asfortranarray(x), np.asfortranarray(dy))]
    data.append([np.hstack([v, -v])[:, : v.shape[1]] for v in (x2, dy2)])
    train(check, layer, exact_recipe, data, relative_error)


def test_linear_magnitudes(check, subject, exact_recipe, relative_error, rng):
    """As in a real model: outlier channels, tiny gradients, and rows of zeros for padding."""
    layer = Layer(subject, exact_recipe, *parameters(rng, BF16))
    data = batches(rng, BF16)[:2]
    for x, dy in data:
        x[:, rng.integers(x.shape[1], size=3)] *= 64
        dy *= 2.0**-24
        x[-40:] = dy[-40:] = 0
    train(check, layer, exact_recipe, data, relative_error)


@pytest.mark.usefixtures("poisoned_memory")
def test_linear_empty(check, subject, exact_recipe, rng):
    """An expert that is sent no tokens."""
    x, dy = (v[:0] for v in batches(rng, BF16)[0])
    subject.quantize(x, exact_recipe.input)  # a backend that takes no empty tensors says so here
    w, bias, _ = given = parameters(rng, BF16)
    got = Layer(subject, exact_recipe, *given).step(x, dy)
    for name, like in {"dgrad": x, "wgrad": w, "bgrad": bias}.items():
        check.same_bits(name, abs(got[name]), np.zeros_like(like))


def test_autocast(check, subject, exact_recipe, relative_error, rng):
    """Float32 parameters that hold bf16 values, so that casting them or not changes nothing."""
    w, bias, _ = parameters(rng, BF16)
    layer = Layer(subject, exact_recipe, w.astype(np.float32), bias.astype(np.float32))
    layer.call = torch.autocast(subject.device.type, torch.bfloat16)(layer.module.__call__)
    train(check, layer, exact_recipe, batches(rng, BF16)[:1], relative_error)


@pytest.mark.only(lambda recipe: recipe.name in ("delayed", "current", "mxfp8"))
def test_traced(check, subject, exact_recipe, relative_error, rng):
    """Under torch.compile's tracing and its autograd, with no code generated."""
    torch.compiler.reset()
    layer = Layer(subject, exact_recipe, *parameters(rng, BF16))
    layer.call = torch.compile(layer.module, backend="aot_eager")
    train(check, layer, exact_recipe, batches(rng, BF16)[:2], relative_error)


@pytest.mark.full
def test_compiled(check, subject, exact_recipe, relative_error, rng):
    torch.compiler.reset()
    layer = Layer(subject, exact_recipe, *parameters(rng, BF16))
    layer.call = torch.compile(layer.module)
    train(check, layer, exact_recipe, batches(rng, BF16), relative_error)


@pytest.mark.only(lambda recipe: recipe.name == "block")
@pytest.mark.parametrize("layer_kind", ["Linear", "LayerNormLinear"])
def test_transformer_engine_limits(check, subject, recipe, layer_kind):
    """Its mean relative error fails correct code on about one seed in six, so --seed is ignored."""
    limits, norm = {"y": 0.5, "dgrad": 1, "wgrad": 1, "bgrad": 0.5}, None
    if layer_kind == "LayerNormLinear":
        limits, norm = (
            limits | {"y": 0.9, "ln_out": 0.5},
            Norm(np.ones(256, BF16), np.zeros(256, BF16)),
        )
    data = draw_like_transformer_engine(1234, (16, 256, 128), torch.bfloat16, with_bias=True)
    given = data["w"], data["bias"], norm
    got = Layer(subject, recipe, *given).step(data["x"], data["dy"])
    plain = unquantized_step(data["x"], given, data["dy"])
    for name, limit in limits.items():
        a, b = got[name], plain[name].astype(BF16)
        check.output(name, a, b)
        error = np.where(b == 0, (a != b).astype(BF16), abs((a - b) / b)).astype(np.float32).mean()
        check.at_most(name, float(error.astype(BF16)), np.nextafter(limit, 0))
