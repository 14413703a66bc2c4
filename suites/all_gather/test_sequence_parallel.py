"""Column- and row-parallel layers give the same bits with a low-precision gather as with BF16."""

from functools import partial

import pytest
from rows import parallel_layers
from shards import level, skip_without_peers, spans, summed_over_ranks, unequal
from torch import nn
from wire import Float8AsBytes, check_bytes, copies

from bitproof import oracle
from bitproof.backends.protocol import SupportsParallelLinear
from bitproof.harness.ranks.meshes import line
from bitproof.judge.arrays import to_numpy
from bitproof.judge.gemm import check_gemm, skip_if_blind
from bitproof.oracle import BF16
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.limits import tolerance
from bitproof.oracle.operand import Operand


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
    """For each step and GEMM, this rank's operands. Where ranks sum the products, an `Estimate`."""
    rank, world = mesh.get_local_rank(), mesh.size()
    name = "dgrad" if style == "column" else "y"  # the one result that ranks sum
    reference = oracle.Linear(recipe)
    results = []
    for x, dy in steps:
        operands = reference.operands(*pieces(style, x, w, dy, world)[rank])
        step = {gemm: tuple(map(Operand.of, pair)) for gemm, pair in operands.items()}
        own = tolerance(*step[name], backend.layer_modes(recipe)[name], BF16)
        results.append(step | {name: summed_over_ranks(own, spans(len(x), world), BF16)})
    return results


@pytest.mark.rows.with_args(parallel_layers)
def test_sequence_parallel(check, backend, recipe, row, rng):
    skip_without_peers(row)
    style = row.style
    mesh = line(backend.device.type, "tp")
    world = mesh.size()
    w = level(rng, (row.out, row.hidden), 0.25)
    steps = []
    for rising in (True, False)[: row.steps]:
        gathered = partial(unequal, rng, world=world, rising=rising)
        draw_x, draw_dy = (gathered, partial(level, rng))[:: 1 if style == "column" else -1]
        steps.append((draw_x((row.batch, row.hidden)), draw_dy((row.batch, row.out))))
    low, transfers = run(backend, recipe, mesh, style, w, steps, quantized_gather=True)
    high, _ = run(backend, recipe, mesh, style, w, steps, quantized_gather=False)

    modes = backend.layer_modes(recipe)
    judged = []
    for i, want in enumerate(expected(backend, recipe, mesh, style, w, steps)):
        for name in want:
            check.same_bits(f"step {i}: {name} against a BF16 gather", low[i][name], high[i][name])
            label = f"step {i}: {name} against the oracle"
            if isinstance(want[name], Estimate):
                check.within(label, low[i][name], want[name])
            elif low[i][name].size and want[name][0].depth:
                judged.append(check_gemm(check, label, *want[name], low[i][name], modes[name]))
            else:  # an empty shard has no sum to be blind to, but its shape and zeros count
                check_gemm(check, label, *want[name], low[i][name], modes[name])
    if style == "column":  # for fprop, and again for wgrad
        check_bytes(check, transfers, recipe.input, (row.batch, row.hidden), world, 2)
    else:
        dy_spec = recipe.grad_output
        check_bytes(check, transfers, dy_spec, (row.batch, row.out), world, copies(dy_spec))
    skip_if_blind(judged)
