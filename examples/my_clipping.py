"""A clipping function of your own.

From this folder: bitproof check grad-norm --backend my_clipping:clip --ranks 2
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


@torch.no_grad()
def clip(parameters, max_norm, fsdp_group):
    grads = [p.grad for p in dict.fromkeys(parameters) if p.grad is not None]
    shards = [g.to_local() if isinstance(g, DTensor) else g for g in grads]
    squares = torch.zeros((), dtype=torch.float64)
    for shard in shards:
        squares += shard.double().square().sum().cpu()
    dist.all_reduce(squares, group=fsdp_group)
    norm = squares.sqrt().item()
    for shard in shards:
        shard.copy_(shard.double() * min(max_norm / (norm + 1e-6), 1))
    return norm
