"""Column- and row-parallel layers give the same bits with a low-precision gather as with BF16."""

from functools import partial
from itertools import product

import pytest
from shards import level, rows_of, spans, summed, unequal
from torch import nn
from wire import Float8AsBytes, check_bytes, copies

from bitproof import oracle
from bitproof.backends.protocol import SupportsParallelLinear
from bitproof.harness.ranks.meshes import line
from bitproof.judge.arrays import to_numpy
from bitproof.oracle import BF16, bounds

# batch, hidden, out
NVFP4_SIZES = [(64, 128, 128), (128, 128, 128), (128, 256, 256)]
LARGE_SIZES = [(512, 1024, 768), (512, 256, 1024), (2048, 2048, 2048)]


def shapes(recipe, world, full):
    sizes = [(128 * world, 32 * world, 48 * world), (32 * world - 1, 32 * world + 1, 130)]
    if world & (world - 1) == 0:
        sizes += NVFP4_SIZES * (recipe.name == "nvfp4") + LARGE_SIZES * full
    for style, size in product(("column", "row"), dict.fromkeys(sizes)):
        yield f"{style}-{'x'.join(map(str, size))}", (style, size)


def pieces(style, x, w, dy, world):
    """What each rank multiplies, once the gather is done."""
    if style == "column":
        return [(x, w[part], dy[:, part]) for part in spans(len(w), world)]
    return [(x[:, part], w[:, part], dy) for part in spans(w.shape[1], world)]


def run(backend, recipe, mesh, style, w, steps, quantized_gather):
    linear = nn.Linear(w.shape[1], len(w), bias=False, device="meta")
    linear.weight = nn.Parameter(backend.tensor(w))
    adapter = backend.require(SupportsParallelLinear)
    layer = adapter.parallel_linear(linear, recipe, mesh, style, quantized_gather)
    (weight,) = layer.parameters()
    rank = mesh.get_local_rank()
    results = []
    for x, dy in steps:
        own = spans(len(x), mesh.size())[rank]
        x, _, dy = pieces(style, x, w, dy, mesh.size())[rank]
        x, dy = (x[own], dy) if style == "column" else (x, dy[own])
        tensor = backend.tensor(x.copy()).requires_grad_()
        weight.grad = None
        with Float8AsBytes() as traffic:
            y = layer(tensor)
            y.backward(backend.tensor(dy.copy()))
        wgrad = getattr(weight.grad, "to_local", weight.grad.detach)()
        results.append({"y": to_numpy(y), "dgrad": to_numpy(tensor.grad), "wgrad": to_numpy(wgrad)})
    return results, traffic.transfers


def expected(backend, recipe, mesh, style, w, steps):
    """The oracle's products of each rank's pieces, summed where the ranks sum them."""
    error = partial(bounds.summation_error, accumulator_bits=backend.least_bits(recipe))
    rank, world = mesh.get_local_rank(), mesh.size()
    references = [oracle.Linear(recipe) for _ in range(world)]
    for x, dy in steps:
        name = "dgrad" if style == "column" else "y"  # the one result that ranks sum
        terms = []
        for r, (reference, piece) in enumerate(
            zip(references, pieces(style, x, w, dy, world), strict=True)
        ):
            operands = reference.operands(*piece)
            step = bounds.layer_step(
                operands if r == rank else {name: operands[name]}, None, dy, error
            )
            terms.append(step[name])
            if r == rank:
                own = step
        yield own | {name: rows_of(summed(terms, BF16), spans(len(x), world)[rank])}


@pytest.mark.rows.with_args(shapes)
def test_sequence_parallel(check, backend, recipe, row, rng):
    style, (batch, hidden, out) = row
    mesh = line(backend.device.type, "tp")
    world = mesh.size()
    w = level(rng, (out, hidden), 0.25)
    steps = []
    for rising in (True, False)[: 1 if row[1] in LARGE_SIZES else 2]:
        gathered = partial(unequal, rng, world=world, rising=rising)
        draw_x, draw_dy = (gathered, partial(level, rng))[:: 1 if style == "column" else -1]
        steps.append((draw_x((batch, hidden)), draw_dy((batch, out))))
    low, transfers = run(backend, recipe, mesh, style, w, steps, quantized_gather=True)
    high, _ = run(backend, recipe, mesh, style, w, steps, quantized_gather=False)

    for i, want in enumerate(expected(backend, recipe, mesh, style, w, steps)):
        for name in want:
            check.same_bits(f"step {i}: {name} against a BF16 gather", low[i][name], high[i][name])
            check.within(f"step {i}: {name} against the oracle", low[i][name], want[name])
    if style == "column":  # for fprop, and again for wgrad
        check_bytes(check, transfers, recipe.input, (batch, hidden), world, 2)
    else:
        dy_spec = recipe.grad_output
        check_bytes(check, transfers, dy_spec, (batch, out), world, copies(dy_spec))
