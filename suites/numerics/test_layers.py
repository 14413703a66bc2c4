"""Linear and LayerNormLinear, over several steps: against the oracle and the unquantized layer."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from compiling import compiled
from steps import batches, parameters

from bitproof import oracle
from bitproof.judge.arrays import DTYPES
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.gemm import skip_if_blind
from bitproof.judge.layer import Layer
from bitproof.judge.step import check_step
from bitproof.oracle import BF16
from bitproof.oracle.norm import Norm
from bitproof.oracle.steps import Parameters, unquantized_step
from bitproof.recipes import DelayedScaling
from bitproof.stored.golden.dumps import draw_like_transformer_engine


def judge_steps(check, layer, recipe, data, *, micro_batches=False):
    """Run and judge each step. After each, yield so that the caller can update the weights.

    Under delayed scaling, a layer may keep the codes of a weight that has not changed. The scale
    that encoded them is then as valid as the one in force.
    """
    reference = oracle.Linear(recipe)
    judged = {}  # a GEMM is blind if it is so in every step, as a first delayed one can be
    last_weight = None
    encoded_with = {}  # for y and dgrad, the scale of the weight in the step before
    for i, (x, dy) in enumerate(data):
        before = layer.current()
        judge = partial(
            check_step,
            x=x,
            parameters=before,
            dy=dy,
            got=layer.step(x, dy, accumulate=micro_batches),
            modes=layer.backend.layer_modes(recipe),
            rounds_before_bias=layer.backend.rounds_before_bias,
            only=("y", "dgrad") if micro_batches else None,
        )
        unchanged = np.array_equal(before.weight, last_weight)
        reference.kept_scales = {
            gemm: scale
            for gemm, scale in encoded_with.items()
            if unchanged and scale != reference.weight_scale and fits(judge, reference, gemm, scale)
        }
        if reference.kept_scales:
            check.notes["weight"] = "its codes are kept while it does not change"
        last_weight = before.weight
        encoded_with = dict.fromkeys(("y", "dgrad"), reference.weight_scale) | reference.kept_scales
        try:
            step = judge(check, reference)
        except Mismatch as mismatch:
            raise Mismatch(f"step {i}: {mismatch}") from None
        judged |= {gemm: now for gemm, now in step.items() if not now.blind or gemm not in judged}
        yield i
    skip_if_blind(judged.values())


def fits(judge, reference, gemm, weight_scale):
    """Whether this GEMM's result is right for a weight that was encoded with this scale."""
    reference = copy.deepcopy(reference)
    reference.kept_scales = {gemm: weight_scale}
    trial = Check(keep_going=True)
    judge(trial, reference, only=[gemm])
    return not trial.mismatches


def train(check, layer, recipe, data):
    optimizer = torch.optim.SGD(layer.parameters.values(), lr=2.0**-8)
    for i in judge_steps(check, layer, recipe, data):
        if i % 2:  # update as fused optimizers and FSDP do, which moves no version counter
            for parameter in layer.parameters.values():
                parameter.data.sub_(parameter.grad, alpha=2.0**-8)
        else:
            optimizer.step()


@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_linear(check, backend, exact_recipe, dtype, bias, rng):
    layer = Layer(backend, exact_recipe, *parameters(rng, DTYPES[dtype], bias=bias))
    train(check, layer, exact_recipe, batches(rng, DTYPES[dtype]))


@pytest.mark.parametrize(("dtype", "bias"), [("bf16", True), ("fp32", False)], ids=["bf16", "fp32"])
@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
def test_layernorm_linear(check, backend, exact_recipe, norm, dtype, bias, rng):
    dtype = DTYPES[dtype]
    layer = Layer(backend, exact_recipe, *parameters(rng, dtype, bias=bias, norm=norm))
    data = [((x + 0.5).astype(dtype), dy) for x, dy in batches(rng, dtype)]  # a mean to remove
    data[2] = (data[2][0] * 2.0**-9).astype(dtype), data[2][1]  # a variance below eps
    train(check, layer, exact_recipe, data)


@pytest.mark.parametrize("sizes", [(128, 128, 128), (30, 150, 41)], ids=["square", "ragged"])
def test_linear_leading_dims(check, backend, exact_recipe, sizes, rng):
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16, sizes))
    data = [[v.reshape(2, sizes[0] // 2, -1) for v in pair] for pair in batches(rng, BF16, sizes)]
    train(check, layer, exact_recipe, data[:2])


@pytest.mark.parametrize(
    ("gemm", "depth"), [("y", 4096), ("y", 16384), ("dgrad", 4096), ("wgrad", 4096)], ids=str
)
def test_linear_long(check, backend, exact_recipe, gemm, depth, rng):
    """One of the layer's GEMMs has a sum as long as in a real model, in the layer's own mode."""
    sizes = [32] * 3
    sizes[{"wgrad": 0, "y": 1, "dgrad": 2}[gemm]] = depth
    given = parameters(rng, BF16, sizes, bias=False)
    ((x, dy),) = batches(rng, BF16, sizes, steps=[(1, 1)])
    got = Layer(backend, exact_recipe, *given).step(x, dy)
    modes = backend.layer_modes(exact_recipe)
    reference = oracle.Linear(exact_recipe)
    judged = check_step(check, reference, x, given, dy, got, modes=modes, only=[gemm])
    skip_if_blind(judged.values())


def test_linear_strides(check, backend, exact_recipe, rng):
    """Inputs with the strides of a transpose, and of a slice of a fused projection."""
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    (x, dy), (x2, dy2), *_ = batches(rng, BF16)
    data = [(np.asfortranarray(x), np.asfortranarray(dy))]
    data.append([np.hstack([v, -v])[:, : v.shape[1]] for v in (x2, dy2)])
    train(check, layer, exact_recipe, data)


def test_linear_magnitudes(check, backend, exact_recipe, rng):
    """As in a real model: outlier channels, tiny gradients, and rows of zeros for padding."""
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    data = batches(rng, BF16)[:2]
    for x, dy in data:
        x[:, rng.integers(x.shape[1], size=3)] *= 64
        dy *= 2.0**-24
        x[-40:] = dy[-40:] = 0
    train(check, layer, exact_recipe, data)


@pytest.mark.only(lambda recipe: isinstance(recipe.weight, DelayedScaling))
def test_micro_batches(check, backend, exact_recipe, rng):
    """The weight's scale moves between micro-batches, while the weight itself stays."""
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    data = batches(rng, BF16)
    list(judge_steps(check, layer, exact_recipe, data, micro_batches=True))


@pytest.mark.usefixtures("poisoned_memory")
def test_linear_empty(check, backend, exact_recipe, rng):
    """An expert that is sent no tokens."""
    x, dy = (v[:0] for v in batches(rng, BF16)[0])
    backend.quantize(x, exact_recipe.input)  # a backend that takes no empty tensors says so here
    w, bias, _ = given = parameters(rng, BF16)
    got = Layer(backend, exact_recipe, *given).step(x, dy)
    for name, like in {"dgrad": x, "wgrad": w, "bgrad": bias}.items():
        check.same_bits(name, abs(got[name]), np.zeros_like(like))


def test_autocast(check, backend, exact_recipe, rng):
    """Float32 parameters that hold bf16 values, so that casting them or not changes nothing."""
    w, bias, _ = parameters(rng, BF16)
    layer = Layer(backend, exact_recipe, w.astype(np.float32), bias.astype(np.float32))
    layer.call = torch.autocast(backend.device.type, torch.bfloat16)(layer.module.__call__)
    train(check, layer, exact_recipe, batches(rng, BF16)[:1])


@pytest.mark.only(lambda recipe: recipe.name in ("delayed", "current", "mxfp8"))
def test_traced(check, backend, exact_recipe, rng):
    """Under torch.compile's tracing and its autograd, with no code generated."""
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    with compiled(layer, "aot_eager"):
        train(check, layer, exact_recipe, batches(rng, BF16)[:2])


@pytest.mark.full
def test_compiled(check, backend, exact_recipe, rng):
    layer = Layer(backend, exact_recipe, *parameters(rng, BF16))
    with compiled(layer, "inductor"):
        train(check, layer, exact_recipe, batches(rng, BF16))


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
