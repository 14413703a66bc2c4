"""A small training run that prints a digest of all that it computed.

python plain.py STEPS [eager|compiled|fp8|ddp|fsdp|spawn|crash]
"""

import hashlib
import os
import random
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from parts import batches, loss_of, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint


def build(kind):
    model = mlp()
    model.insert(2, nn.Dropout(0.1))
    if kind in ("fp8", "fsdp"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=kind == "fsdp")
        convert_to_float8_training(model, config=config)
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model)
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    return torch.compile(model) if kind == "compiled" else model


def run(steps, kind):
    random.seed(0)
    np.random.seed(0)
    rank = dist.get_rank() if dist.is_initialized() else 0
    model = build(kind)
    forward = (lambda x: checkpoint(model, x, use_reentrant=False)) if kind == "fp8" else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    results = []
    for step in range(steps):
        for batch in batches(2, 2 * step + rank):
            with torch.autocast("cpu"):
                results.append(loss_of(forward, batch))
            (results[-1] / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1} done", flush=True)
    weights = (p.to_local() if kind == "fsdp" else p for p in model.parameters())
    results += [getattr(weight, "_tensor", weight) for weight in weights]  # torchao wraps some
    results += [torch.get_rng_state(), torch.tensor([random.random(), np.random.random()])]
    digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in results))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    sys.stdout.write(f"digest of rank {rank}: {digest.hexdigest()}, {graphs} graphs\n")


def spawned(rank, folder, steps):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    run(steps, "ddp")
    dist.destroy_process_group()


if __name__ == "__main__":
    steps, kind = int(sys.argv[1]), sys.argv[2]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if kind == "spawn":
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(spawned, (folder, steps), nprocs=2)
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
        run(steps, kind)
        dist.destroy_process_group()
    else:
        run(steps, kind)
    if kind == "crash":
        raise RuntimeError("after the last step")
