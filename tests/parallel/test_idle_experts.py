"""Ranks that call different experts get the gradients of unsharded training."""

from copy import deepcopy
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import bitproof
from bitproof.parallel import shard

ROUTES = {"equally many": ([0, 1], [0, 2]), "more on one rank": ([0], [0, 1, 2])}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, route):
        return sum(self.experts[i](x) * (1 + i) for i in route), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = Mixture()

    def forward(self, x, route):
        return self.mlp(x, route)[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = nn.Linear(32, 32), Block()

    def forward(self, x, route):
        return self.block(self.first(x), route).square().mean()


def _is_right(routes, *, layers=Block, recompute=None, gather=False, compiled=False):
    whole = Model()
    if gather:
        bitproof.convert(whole, "current")
    model = deepcopy(whole)
    if recompute is not None:
        model.block.forward = partial(checkpoint, model.block.forward, use_reentrant=recompute)
    if compiled:
        model.block.forward = torch.compile(model.block.forward, backend="aot_eager")
    shard(model, layers, quantized_gather=gather)
    for micro_batch in torch.randn(2, 2, 32, 32):
        model(micro_batch[dist.get_rank()], routes[dist.get_rank()]).backward()
        (sum(map(whole, micro_batch, routes)) / 2).backward()
    got = [None if p.grad is None else p.grad.full_tensor() for p in model.parameters()]
    want = [torch.zeros_like(p) if p.grad is None else p.grad for p in whole.parameters()]
    pairs = zip(got, want, strict=True)
    return all(g is not None and torch.allclose(g, w, atol=1e-6) for g, w in pairs)


def _two_ranks():
    groups = [{"layers": layers} for layers in (Block, Mixture, nn.Linear, ())]
    others = [{"recompute": False}, {"recompute": True}, {"gather": True}, {"compiled": True}]
    for (name, routes), options in product(ROUTES.items(), groups + others):
        assert _is_right(routes, **options), (name, options)
    assert shard(Model(), nn.Linear).groups == ["first", "block.mlp"]


def test_each_expert_gets_its_own_gradient():
    on_ranks(2, _two_ranks)


def _mixed_up():
    model = Model()
    whole = deepcopy(model)
    fully_shard(model)
    x, routes = torch.randn(32, 32), ROUTES["equally many"]
    model(x, routes[dist.get_rank()]).backward()
    (sum(whole(x, route) for route in routes) / 2).backward()
    own = routes[dist.get_rank()][1]
    got = model.block.mlp.experts[own].weight.grad.to_local()
    want = whole.block.mlp.experts[own].weight.grad.chunk(2)[dist.get_rank()]
    return not torch.allclose(got, want, atol=1e-4)


def test_fsdp2_alone_adds_one_experts_gradient_to_anothers():
    assert on_ranks(2, _mixed_up) == [True, True]
