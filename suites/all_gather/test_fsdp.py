"""Under FSDP2, a weight gathered as codes gives the same bits as one gathered in high precision."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rows import fsdp_layers
from sharded_check import FROM_SHARD, OWN_COPIES
from shards import skip_without_peers, spans, summed_over_ranks, unequal
from torch import nn
from torch.utils.checkpoint import checkpoint
from wire import check_bytes, copies

from bitproof import oracle
from bitproof.backends.protocol import SupportsConvert, SupportsShard
from bitproof.harness.ranks.meshes import line, two_rows
from bitproof.judge.arrays import DTYPES, to_numpy, torch_dtype
from bitproof.judge.check import Mismatch, holds
from bitproof.judge.gemm import skip_if_blind
from bitproof.judge.step import check_step
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.limits import tolerance
from bitproof.oracle.operand import Operand
from bitproof.oracle.steps import Parameters
from bitproof.parallel.traffic import Traffic

BATCH, HIDDEN = 32, 160


def prepare(backend, recipe, model, quantized_gather, layers=(), **options):
    model = model.to(backend.device)
    backend.require(SupportsConvert).convert(model, recipe, [], quantized_gather)
    backend.require(SupportsShard).shard(
        model, layers, quantized_gather=quantized_gather, **options
    )


def local(tensor):
    return to_numpy(tensor.to_local())


def train(backend, recipe, setup, mesh, w, steps, quantized_gather):
    """The second step shows whether the gather saw the optimizer's update."""
    block = nn.Sequential(nn.Linear(HIDDEN, setup.out, bias=setup.bias))
    block[0].weight.data.copy_(backend.tensor(w))
    if setup.bias:
        block[0].bias.data.zero_()
    model = nn.Sequential(block)
    options = {name: getattr(setup, name) for name in ("reshard_after_forward", "offload")}
    dtype = torch_dtype(DTYPES[setup.dtype])
    prepare(
        backend,
        recipe,
        model,
        quantized_gather,
        ["Sequential"],
        mesh=mesh,
        param_dtype=dtype,
        **options,
    )
    if setup.recompute:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0**-6)
    results = []
    for x, dy in steps:
        tensor = backend.tensor(x).requires_grad_()
        with Traffic() as traffic:
            y = model(tensor)
        y.backward(backend.tensor(dy))
        wgrad = local(block[0].weight.grad)
        results.append({"y": to_numpy(y), "dgrad": to_numpy(tensor.grad), "wgrad": wgrad})
        optimizer.step()
        optimizer.zero_grad()
    return results, traffic.transfers


def mean_wgrad(backend, recipe, mesh, w, x, dy):
    """This rank's shard of the mean of the oracle's wgrad over all ranks."""
    sides = map(Operand.of, oracle.Linear(recipe).operands(x, w, dy)["wgrad"])
    own = tolerance(*sides, backend.layer_modes(recipe)["wgrad"], dy.dtype)
    world = mesh.size()
    replicas = world // mesh.size(-1)
    total = summed_over_ranks(own, spans(len(w), mesh.size(-1)) * replicas, np.float32)
    return Estimate(total.value / world, total.slack / world).rounded(np.float32)


@pytest.mark.rows.with_args(fsdp_layers)
def test_fsdp(check, backend, recipe, row, rng):
    skip_without_peers(row)
    device = backend.device.type
    dtype = DTYPES[row.dtype]
    world = dist.get_world_size()
    mesh = two_rows(device, "replica", "shard") if row.hsdp else line(device)
    w = unequal(rng, (row.out, HIDDEN), mesh.size(-1), dtype=np.float32)
    batches = [
        [
            [((1 + r) * rng.standard_normal((BATCH, n))).astype(dtype) for n in (HIDDEN, row.out)]
            for r in range(world)
        ]
        for _ in range(2)
    ]
    own = [step[dist.get_rank()] for step in batches]
    low, transfers = train(backend, recipe, row, mesh, w, own, quantized_gather=True)
    high, _ = train(backend, recipe, row, mesh, w, own, quantized_gather=False)
    x, dy = own[0]
    copy = w.astype(dtype)
    wgrad = mean_wgrad(backend, recipe, mesh, copy, x, dy)

    def against_the_oracle(into, weight):
        return check_step(
            into,
            oracle.Linear(recipe),
            x,
            Parameters(weight),
            dy,
            low[0],
            modes=backend.layer_modes(recipe),
            only=("y", "dgrad"),
            label=lambda name: f"{name} against the oracle",
        )

    # Codes that are cast from the shard differ from those of its copy in a few places, by a step.
    from_shard = dtype != w.dtype and not holds(partial(against_the_oracle, weight=copy))
    from_shard = from_shard and holds(partial(against_the_oracle, weight=w))
    for i, step in enumerate(high):
        for name, want in step.items():
            got, want32 = (a.astype(np.float32) for a in (low[i][name], want))
            is_near = np.linalg.norm(got - want32) <= 2.0**-5 * np.linalg.norm(want32)
            cause = FROM_SHARD if from_shard and is_near and name != "wgrad" else None
            with check.explaining(lambda cause=cause: cause):
                check.same_bits(
                    f"step {i}: {name} against a {row.dtype} gather", low[i][name], want
                )
    judged = against_the_oracle(check, w if from_shard else copy)
    check.within("wgrad against the oracle", low[0]["wgrad"], wgrad)
    bias = row.bias * (row.out + world) * dtype.itemsize
    check_bytes(
        check, transfers, recipe.weight, w.shape, mesh.size(-1), copies(recipe.weight), bias
    )
    skip_if_blind(judged.values())


class Tied(nn.Module):
    """An output layer tied to the embedding, or to another linear layer."""

    def __init__(self, width, to):
        super().__init__()
        self.embedding = nn.Embedding(width, width)
        self.inner, self.head = nn.Linear(width, width), nn.Linear(width, width)
        self.head.weight = getattr(self, to).weight

    def forward(self, tokens):
        return self.head(self.inner(self.embedding(tokens)))


@pytest.mark.rows.with_args(lambda *_: [(to, to) for to in ("embedding", "inner")])
def test_tied_weights(check, backend, recipe, row, rng):
    mesh = line(backend.device.type)
    seed = int(rng.integers(2**32))
    results = []
    width = 32 * mesh.size()
    tokens = rng.permuted(np.tile(np.arange(width), (mesh.size(), 1)), axis=1)[dist.get_rank()]
    for quantized_gather in (True, False):
        torch.manual_seed(seed)
        model = Tied(width, row)
        prepare(backend, recipe, model, quantized_gather, mesh=mesh)
        weights = dict.fromkeys([model.head.weight, getattr(model, row).weight])
        with check.explaining(lambda: OWN_COPIES):
            if len(weights) > 1:
                raise Mismatch(f"the head's weight is no longer tied to that of the {row} layer")
        y = model(backend.tensor(tokens))
        y.square().sum().backward()
        # The gradients of two copies must still add up to that of the tied weight.
        results.append({"y": to_numpy(y), "wgrad": [local(weight.grad) for weight in weights]})
    low, high = results
    check.same_bits("y against an fp32 gather", low["y"], high["y"])
    if len(low["wgrad"]) == len(high["wgrad"]) == 1:
        check.same_bits("wgrad against an fp32 gather", low["wgrad"][0], high["wgrad"][0])
    else:
        got, want = sum(low["wgrad"]), sum(high["wgrad"])
        slack = 2.0**-20 * mesh.size() * max(np.abs(part).max() for part in low["wgrad"])
        check.within("the sum of both wgrads", got, Estimate(want, np.full(want.shape, slack)))
