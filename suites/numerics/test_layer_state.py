"""How a layer is called changes no bit. Each check compares with a plainly called copy."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from steps import batches, parameters
from torch.utils.checkpoint import checkpoint

from bitproof.backends import Unsupported
from bitproof.judge.arrays import to_numpy
from bitproof.judge.layer import Layer
from bitproof.oracle import BF16


def same_steps(check, got, want):
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        for name in theirs:
            check.same_bits(f"step {i}: {name}", ours[name], theirs[name])


def state(layer):
    tensors = layer.module.state_dict().items()
    return {name: to_numpy(value) for name, value in tensors if torch.is_tensor(value)}


def warm_up(layer, batch):
    """One step on the negated weight, and then an update to the weight itself.

    A delayed scale has then settled, so the bits are the same whether or not the layer keeps its
    weight's codes between micro-batches.
    """
    weight = layer.parameters["wgrad"]
    weight.detach().neg_()
    layer.step(*batch)
    weight.detach().neg_()
    layer.module.zero_grad()


def twins(backend, recipe, rng, first=None):
    given = parameters(rng, BF16)
    layers = [Layer(backend, recipe, *given) for _ in range(2)]
    for layer in layers if first else ():
        warm_up(layer, first)
    return layers


def settling(rng):
    """Four batches. After the first, only the third moves a delayed scale, and only the input's."""
    return batches(rng, BF16, steps=[(1, 4), (0.25, 1), (7, 1), (0.5, 1)])


def test_gradient_accumulation(check, backend, exact_recipe, rng):
    given = parameters(rng, np.float32)
    data = batches(rng, np.float32)
    apart, together = (Layer(backend, exact_recipe, *given) for _ in range(2))
    total = {"wgrad": 0, "bgrad": 0}
    for x, dy in data:
        step = apart.step(x, dy)
        summed = together.step(x, dy, accumulate=True)
        for name in total:
            total[name] = total[name] + step[name]
            check.same_bits(name, summed[name], total[name])


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
def test_recompute(check, backend, exact_recipe, reentrant, rng):
    given = parameters(rng, BF16)
    data = batches(rng, BF16)
    plain, replayed = (Layer(backend, exact_recipe, *given) for _ in range(2))
    recompute = checkpoint
    if backend.device.type == "xla":
        from torch_xla.utils.checkpoint import checkpoint as recompute

        if not reentrant:
            raise Unsupported("torch-xla's checkpoint function is reentrant only")
    replayed.call = partial(recompute, replayed.module, use_reentrant=reentrant)
    got, want = (
        [layer.step(*batch) | state(layer) for batch in data] for layer in (replayed, plain)
    )
    same_steps(check, got, want)


@pytest.mark.parametrize("used", [False, True], ids=["new", "used"])
def test_state_dict(check, backend, exact_recipe, used, rng):
    first, *earlier, last = batches(rng, BF16)
    unbroken, resumed = (Layer(backend, exact_recipe, *parameters(rng, BF16)) for _ in range(2))
    warm_up(unbroken, first)
    for batch in earlier:
        unbroken.step(*batch)
    if used:  # loading must drop whatever the layer has cached from its old weights
        resumed.step(*last)
    resumed.module.load_state_dict(copy.deepcopy(unbroken.module.state_dict()))
    got, want = ([layer.step(*last) | state(layer)] for layer in (resumed, unbroken))
    same_steps(check, got, want)


@pytest.mark.parametrize("frozen", ["dgrad", "wgrad"], ids=["input", "weight"])
def test_frozen(check, backend, exact_recipe, frozen, rng):
    """A first layer's input needs no gradient, nor does a weight under LoRA."""
    plain, layer = twins(backend, exact_recipe, rng)
    layer.parameters["wgrad"].requires_grad_(frozen != "wgrad")
    got, want = [], []
    for x, dy in batches(rng, BF16):
        layer.module.zero_grad()
        got.append(layer.forward(x, needs_dgrad=frozen != "dgrad").backward(dy))
        want.append({name: v for name, v in plain.step(x, dy).items() if name != frozen})
    same_steps(check, got, want)


def test_evaluation(check, backend, exact_recipe, rng):
    """A call without gradients uses the current weights. No amax changes, so no scale moves."""
    x, dy = batches(rng, BF16)[0]
    plain, layer = twins(backend, exact_recipe, rng, (x, dy))
    for training in (False, False, True):
        layer.module.train(training)
        with torch.no_grad():
            y = to_numpy(layer.forward(x, needs_dgrad=False).outputs["y"])
        check.same_bits("y", y, plain.step(x, dy)["y"])
        for each in (plain, layer):
            each.module.train()
            each.parameters["wgrad"].data.neg_()
            each.step(x, dy)


def test_interleaved(check, backend, exact_recipe, rng):
    """As in a pipeline: a second forward pass comes before the backward pass of the first."""
    first, *data, _ = settling(rng)
    plain, layer = twins(backend, exact_recipe, rng, first)
    pending = [layer.forward(x) for x, _ in data]
    got = []
    for forward, (_, dy) in zip(pending[::-1], data[::-1], strict=True):
        layer.module.zero_grad()
        got.insert(0, forward.backward(dy))
    same_steps(check, got, [plain.step(*batch) for batch in data])


def test_reused(check, backend, exact_recipe, rng):
    """One backward pass covers three uses. The largest, in the middle, sets the next scale."""
    first, small, large, last = settling(rng)
    plain, layer = twins(backend, exact_recipe, rng, first)
    uses = [small, large, small]
    ys = [layer.forward(x).outputs["y"] for x, _ in uses]
    torch.autograd.backward(ys, [backend.tensor(dy) for _, dy in uses])
    for batch in uses:
        plain.step(*batch)
    same_steps(check, [layer.step(*last)], [plain.step(*last)])
