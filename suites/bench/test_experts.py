"""A layer of experts, forward and backward, on 4,096 tokens in equal groups."""

import pytest
import torch
from timing import OURS, race

from bitproof.backends.protocol import grouped_linear_of
from bitproof.judge.arrays import to_numpy
from bitproof.judge.gemm import check_gemm
from bitproof.oracle import quantize
from bitproof.oracle.operand import Operand
from bitproof.recipes import RECIPES

TOKENS, HIDDEN, OUT = 4096, 512, 256


@pytest.mark.parametrize("experts", [8, 64])
def test_experts(check, backend, peers, experts):
    device, recipe, size = backend.device, RECIPES["mxfp8"], TOKENS // experts
    shapes = (TOKENS, HIDDEN), (experts, OUT, HIDDEN), (TOKENS, OUT)
    x, w, dy = (
        torch.randn(s, dtype=torch.bfloat16, device=device).requires_grad_() for s in shapes
    )
    ends = torch.arange(size, TOKENS + 1, size, dtype=torch.int32, device=device)

    def step_of(stack, own):
        def step():
            y = grouped_linear_of(stack.adapter, w, own)(x, w, ends)
            torch.autograd.grad(y, (x, w), dy)
            return y

        return step

    contenders = {OURS: step_of(backend, recipe)}
    contenders |= {peer.name: step_of(peer, own) for peer, own in peers(recipe.name)}
    race(check, device, contenders, rounds=7)
    sides = (Operand.of(quantize(to_numpy(t), recipe.input)) for t in (x[-size:], w[-1]))
    last = to_numpy(contenders[OURS]()[-size:])
    check_gemm(check, "y of the last expert", *sides, last, backend.layer_modes(recipe)["y"])
