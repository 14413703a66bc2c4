"""FSDP2, tensor parallelism, quantized all-gather and gradient norms, on the caller's ranks."""

from bitproof.parallel.fsdp import Sharding, shard
from bitproof.parallel.gather import all_gather_quantized
from bitproof.parallel.grad_norm import clip_grad_norm_
from bitproof.parallel.linear import column_parallel, row_parallel

__all__ = [
    "Sharding",
    "all_gather_quantized",
    "clip_grad_norm_",
    "column_parallel",
    "row_parallel",
    "shard",
]
