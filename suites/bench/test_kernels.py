"""Quantizers, a layer and the gradient norm, at the sizes of a real model."""

from functools import partial

import numpy as np
import pytest
import torch
from timing import OURS, race
from torch import nn

from bitproof import oracle
from bitproof.judge.arrays import DTYPES, to_numpy
from bitproof.judge.gemm import check_gemm, skip_if_blind
from bitproof.judge.quantizer import check_quantizer
from bitproof.oracle.clipping import NORM_ERROR
from bitproof.oracle.operand import Operand
from bitproof.quant.ops import flatten

COMPILED = "torchao, compiled"


def normal(rng, shape, dtype="fp32"):
    return rng.standard_normal(shape, np.float32).astype(DTYPES[dtype])


def add_peer(contenders, name, work):
    contenders[name] = work
    if name == "torchao":
        torch.compiler.reset()
        contenders[COMPILED] = torch.compile(lambda: work(), dynamic=False)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_quantize(check, backend, recipe, peers, dtype, rng):
    x = normal(rng, (4096, 4096), dtype)
    tensor, ready = backend.tensor(x), backend.tensor(x)

    def quantize(backend, spec):
        return flatten(backend.quantize(tensor, spec, False))

    contenders = {OURS: partial(quantize, backend.adapter, recipe.input)}
    contenders["a copy"] = partial(ready.copy_, tensor)
    for peer, theirs in peers(recipe.name):
        add_peer(contenders, peer.name, partial(quantize, peer.adapter, theirs.input))
    race(check, backend.device, contenders)
    check_quantizer(check, backend, x, recipe.input, False)


def test_dequantize(check, backend, recipe, peers, rng):
    x = normal(rng, (4096, 4096))
    contenders = {}
    for each, its in [(backend, recipe), *peers(recipe.name)]:
        q = each.adapter.quantize(each.tensor(x), its.input, False)
        add_peer(contenders, each.name, partial(each.adapter.dequantize, q))
    race(check, backend.device, contenders)
    want = oracle.quantize(x, recipe.input).dequantize()
    check.same_bits("values", to_numpy(contenders[OURS]()), want)


def test_linear(check, backend, recipe, peers, rng):
    """Forward and backward with M = N = K = 2048, in float32 on a CPU and in bf16 on a GPU."""
    gpu = backend.device.type == "cuda"
    x, w, dy = (normal(rng, (2048, 2048), "bf16" if gpu else "fp32") for _ in range(3))
    tensor, grad = backend.tensor(x).requires_grad_(), backend.tensor(dy)

    def stepping(convert):
        def step():
            if not made:
                plain = nn.Linear(2048, 2048, bias=False, device="meta")
                plain.weight = nn.Parameter(backend.tensor(w))
                made.append(convert(plain))
            y = made[0](tensor)
            torch.autograd.grad(y, [tensor, *made[0].parameters()], grad)
            return y

        made = []
        return step

    contenders = {
        each.name: stepping(partial(each.adapter.linear, recipe=its))
        for each, its in [(backend, recipe), *peers(recipe.name)]
    }
    contenders["nn.Linear"] = stepping(lambda plain: plain)
    race(check, backend.device, contenders, rounds=7)
    sides = map(Operand.of, (oracle.quantize(x, recipe.input), oracle.quantize(w, recipe.weight)))
    fresh = stepping(partial(backend.adapter.linear, recipe=recipe))  # delayed scales have moved
    mode = backend.layer_modes(recipe)["y"]
    plain = x.astype(np.float32) @ w.astype(np.float32).T
    skip_if_blind([check_gemm(check, "y", *sides, to_numpy(fresh()), mode, unquantized=plain)])


def test_clip(check, backend, rng):
    """135M elements, in the shapes of SmolLM2-135M. The limit keeps falling, so each call clips."""
    layer = [(576, 576), (192, 576)] * 2 + [(1536, 576)] * 3 + [(576,)] * 2
    parameters = []
    for shape in [(49152, 576), *layer * 30]:
        parameters.append(nn.Parameter(torch.empty(shape, device=backend.device)))
        parameters[-1].grad = backend.tensor(normal(rng, shape))
    limits = (1000 * 0.9**i for i in range(100))
    functions = {OURS: backend.adapter.clip_grad_norm, "torch": nn.utils.clip_grad_norm_}
    contenders = {n: lambda f=f: f(parameters, next(limits)) for n, f in functions.items()}
    race(check, backend.device, contenders)
    want = np.sqrt(sum(np.sum(to_numpy(p.grad).astype(np.float64) ** 2) for p in parameters))
    check.at_most("relative error of the norm", abs(contenders[OURS]() / want - 1), NORM_ERROR)


def test_scaling(check, backend, recipe, rng):
    """One call on a tensor of 168M elements, against ten calls on a tenth of it."""
    part = normal(rng, (4096, 4096), "bf16")
    whole = backend.tensor(part).repeat(10, 1)
    quantize = partial(backend.adapter.quantize, spec=recipe.input, columnwise=False)
    contenders = {
        OURS: partial(quantize, whole),
        "ten tenths": lambda: [quantize(tenth) for tenth in whole.chunk(10)],
    }
    race(check, backend.device, contenders, rounds=5)
    last = to_numpy(contenders[OURS]().codes[-128:])
    check.same_bits("codes", last, oracle.quantize(part, recipe.input).codes[-128:])
