"""Parallelism written by hand, on two ranks. Each script is sound unless it is given a fault."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from steps import WIDTH, Decoder, fit, next_token, text
from torch import nn


def same(x):
    return x.view_as(x)


def summed(x):
    x = x.contiguous().clone()
    dist.all_reduce(x)
    return x


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


def own(x):
    return x.chunk(2)[dist.get_rank()].clone()


def scattered(x):
    return own(summed(x))


def exchanged(x):
    result = torch.empty(x.shape, dtype=x.dtype)
    dist.all_to_all_single(result, x.contiguous())
    return result


class Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, there, back):
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx, dy):
        return ctx.back(dy), None, None


class Split(nn.Module):
    """An MLP whose weights are each rank's own."""

    def __init__(self, enter, leave):
        super().__init__()
        self.enter, self.leave = enter, leave
        both = [[nn.Linear(WIDTH, WIDTH, bias=False) for _ in "ud"] for _ in range(2)]
        self.up, self.down = both[dist.get_rank()]

    def forward(self, x):
        h = self.down(F.gelu(self.up(Moved.apply(x, *self.enter))))
        return x + Moved.apply(h, *self.leave)


def split(ends, last_ends, rows, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(Split(*ends), Split(*last_ends)).to(dtype)
    return fit(model, lambda: model(rows(torch.randn(16, WIDTH)).to(dtype)).float().square().mean())


def tensor(fault=None, dtype=torch.bfloat16):
    enter, leave = (same, summed), (summed, same)
    last = {"dgrad": ((same, same), leave), "twice": (enter, (summed, summed))}
    return split((enter, leave), last.get(fault, (enter, leave)), same, dtype)


def sequence(fault=None):
    enter, leave = (gathered, scattered), (scattered, gathered)
    return split((enter, leave), ((gathered, own) if fault else enter, leave), own, torch.float32)


def experts(fault=None):
    both = exchanged, exchanged
    return split((both, both), ((exchanged, same) if fault else both, both), own, torch.float32)


def pipeline(fault=None):
    torch.manual_seed(dist.get_rank())
    stage = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    optimizer = torch.optim.AdamW(stage.parameters())
    for _ in range(3):
        kept = []
        for _ in range(2):
            x = torch.randn(8, WIDTH)
            if dist.get_rank():
                dist.recv(x, 0)
                stage(x.requires_grad_()).square().mean().backward()
                kept.append(x.grad)
            else:
                y = stage(x)
                kept.append((y + y.detach()) / 2 if fault == "detached" else y)
                dist.send(y.detach(), 1)
        for y in kept[:: -1 if dist.get_rank() and fault == "order" else 1]:
            if dist.get_rank():
                dist.send(y, 0)
            else:
                dist.recv(dy := torch.empty_like(y), 1)
                y.backward(dy)
        optimizer.step()
        optimizer.zero_grad()
    return stage


def clipped(fault=None):
    """The ranks' norms are a thousandth apart."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Decoder())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        next_token(model(ids := text()), ids).backward()
        for weight in model.parameters():
            weight.grad *= 0.3 * (1 + 0.001 * dist.get_rank() * bool(fault))
        optimizer.step()
        optimizer.zero_grad()
    return model


def replicas(fault=None):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Decoder())
    torch.manual_seed(0 if fault else dist.get_rank())
    return fit(model, lambda: next_token(model(ids := text()), ids))
