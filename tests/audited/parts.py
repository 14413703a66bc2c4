"""Pieces of the plain training scripts in this folder. None of them imports bitproof."""

import torch
import torch.nn.functional as F
from torch import nn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def mlp(linear=nn.Linear, seed=0, width=64):
    torch.manual_seed(seed)
    return nn.Sequential(linear(32, width), nn.GELU(), linear(width, 32), nn.LayerNorm(32))


def batches(count, seed=0, dtype=torch.float32):
    data = torch.Generator().manual_seed(1000 + seed)
    return [torch.randn(2, 48, 32, generator=data).to(dtype) for _ in range(count)]


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1].float())


def train(model, optimizer, steps=3, seed=0, before_step=None, after_step=None):
    for batch in batches(steps, seed, next(model.parameters()).dtype):
        loss_of(model, batch).backward()
        if before_step:
            before_step()
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step()
    return model


def encode(x, dtype=E4M3, scale=None):
    top = torch.finfo(dtype).max
    scale = top / x.abs().max().clamp(min=1e-12) if scale is None else scale
    return (x.float() * scale).clamp(-top, top).to(dtype), scale


class Fp8Matmul(torch.autograd.Function):
    """Scales are applied after the product, as a kernel does."""

    @staticmethod
    def forward(ctx, x, weight, codes, scale, wrong):
        x_codes, x_scale = encode(x)
        ctx.saved = x_codes, x_scale, codes, scale, wrong
        return (x_codes.float() @ codes.float().t() / (x_scale * scale)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, x_scale, w, w_scale, wrong = ctx.saved
        g, g_scale = encode(dy, E5M2)
        dgrad = g.float() @ w.float() / (g_scale * w_scale)
        wgrad = g.float().t() @ x.float() / (g_scale * (w_scale if wrong else x_scale))
        return dgrad.to(dy.dtype), wgrad.to(dy.dtype), None, None, None


class Fp8Linear(nn.Linear):
    wrong_wgrad = False

    def weight_codes(self):
        return encode(self.weight.detach())

    def forward(self, x):
        return Fp8Matmul.apply(x, self.weight, *self.weight_codes(), self.wrong_wgrad) + self.bias


def main(scripts):
    """python FILE NAME [fault]"""
    import sys

    scripts[sys.argv[1]](sys.argv[2:] == ["fault"])
