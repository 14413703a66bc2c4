"""A user's program, written against the docs of release 0.1.0. It must run unchanged."""

import hashlib
import json
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

import bitproof
from bitproof.formats import E2M1, E4M3, E5M2, E8M0, Format
from bitproof.parallel import (
    all_gather_quantized,
    clip_grad_norm_,
    column_parallel,
    row_parallel,
    shard,
)
from bitproof.parallel.grad_norm import (
    clip_grad_by_total_norm_fp32,
    fsdp2_clip_grad_norm,
    get_grad_norm_fp32,
    get_main_grads_for_grad_norm,
    to_local_if_dtensor,
)
from bitproof.parallel.xla_fsdp import XLAFSDPStrategy, consolidate
from bitproof.recipes import RECIPES, DelayedScaling, FloatScaling, MXScaling, NVFP4Scaling, Recipe

seen = {}


def note(name, *tensors):
    data = b"".join(bytes(t.detach().contiguous().view(torch.uint8).flatten()) for t in tensors)
    seen[name] = hashlib.sha256(data).hexdigest()[:16]


def numbers(*shape):
    """The same on any torch, which its generators do not promise."""
    count = torch.Size(shape).numel()
    return (torch.arange(count) * 37 % 251 - 125).reshape(shape) / 16


x = numbers(64, 256)
for name in RECIPES:
    for columnwise in (False, True):
        q = bitproof.quantize(x, name, columnwise=columnwise)
        seen[f"{name} {columnwise} scales"] = list(q.scales)
        note(f"{name} {columnwise}", q.codes, *q.scales.values(), q.dequantize(torch.bfloat16))
        note(
            f"{name} {columnwise} again",
            bitproof.Quantized(q.codes, q.scales, q.spec, q.shape).dequantize(),
        )

specs = [
    FloatScaling(format=E5M2, tile=(1, 128), pow2=True, epsilon=1e-4, max_scale="input"),
    FloatScaling(convention="torchao", epsilon=1e-12),
    DelayedScaling(format=E4M3, margin=1, history_len=4, algo="most_recent"),
    MXScaling(format=E5M2, rule="even", on_inf="saturate"),
    NVFP4Scaling(tile=(16, 16), hadamard=False, stochastic=False, convention="torchao"),
]
for spec in specs:
    note(spec.key, bitproof.quantize(x, spec).dequantize())
    seen[f"{spec.key} names"] = list(spec.scale_names)
note("a scale in force", bitproof.quantize(x, "delayed", scale=4.0).codes)
for fmt in ("e4m3", E5M2, E2M1):
    note(f"cast {fmt}", bitproof.cast(x, fmt, stochastic=False))
seen["formats"] = [(f.name, f.bits, f.max) for f in (E4M3, E5M2, E2M1, E8M0)]
seen["a format of our own"] = Format("e2m1", 4, 1, 0, 2, 6.0, None) == E2M1

ocp = MXScaling(rule="floor")
recipe = Recipe("mxfp8-floor", input=ocp, weight=ocp, grad_output=ocp)
layer = bitproof.Linear(256, 128, bias=False, recipe=recipe)
layer.weight.data = numbers(128, 256)
layer(x).backward(numbers(64, 128))
note("layer", layer(x), layer.weight.grad)
normed = bitproof.LayerNormLinear(
    256,
    128,
    recipe="delayed",
    normalization="RMSNorm",
    eps=1e-6,
    zero_centered_gamma=True,
    return_layernorm_output=True,
)
seen["normed"] = [list(t.shape) for t in normed(x)], sorted(normed.state_dict())

model = nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 16))
summary = bitproof.convert(model, "current", skip=["1"])
seen["convert"] = summary.converted, list(summary.skipped)

with tempfile.TemporaryDirectory() as folder:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    note("gather", all_gather_quantized(x, "mxfp8", dist.group.WORLD).codes)
    for split in (column_parallel, row_parallel):
        part = bitproof.Linear(256, 128, bias=False)
        part.weight.data = numbers(128, 256)
        seen[split.__name__] = list(split(part, mesh, quantized_gather=False)(x).shape)
    shard(
        model,
        "Linear",
        mesh=mesh,
        param_dtype=torch.bfloat16,
        quantized_gather=True,
        reshard_after_forward=True,
        offload=False,
    )
    model(x.bfloat16()).sum().backward()
    for parameter in model.parameters():
        to_local_if_dtensor(parameter.grad).fill_(0.5)
    seen["norm"] = round(clip_grad_norm_(model.parameters(), 1e3, norm_type=2.0, pp_group=None), 3)
    seen["AReaL's norm"] = round(
        float(fsdp2_clip_grad_norm(list(model.parameters()), 1e3, fsdp_group=dist.group.WORLD)), 3
    )
    dist.destroy_process_group()

others = clip_grad_by_total_norm_fp32, get_grad_norm_fp32, get_main_grads_for_grad_norm, consolidate
seen["other names"] = [function.__name__ for function in others]
seen["strategy"] = XLAFSDPStrategy.__name__
json.dump(seen, sys.stdout, indent=1)
