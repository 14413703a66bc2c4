"""Megatron Core: its groups, its split layers, `main_grad`, and the shards of its optimizers."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor

from bitproof.audit.capture import internals
from bitproof.audit.capture.stacks import (
    Declaration,
    Declarations,
    Masters,
    Span,
    Split,
    is_a,
    leader_of,
    peers_of,
    recognised,
)

PACKAGE = "megatron-core"
MODULE = "megatron.core.optimizer.optimizer"
STEPS = dict.fromkeys(("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"), "step")
CLIPPING = "clip_grad_by_total_norm_fp32"  # it takes the parameters and the norm, as torch's does
_EMBEDDING = "embedding.word_embeddings.weight"


def declarations(module: Any) -> Declarations:
    if not (is_a(module, "megatron", "DistributedDataParallel") and dist.is_initialized()):
        return
    with recognised(PACKAGE):
        # An older or a newer one may step in another way.
        for kind, method in STEPS.items() if MODULE in sys.modules else ():
            getattr(getattr(sys.modules[MODULE], kind), method)
        # The groups are lines of one grid, so the steps to the start of each add up.
        rank = dist.get_rank()
        data, experts, tensor, pipeline = (
            rank - leader_of(getattr(module, f"{name}_group"))
            for name in ("dp_cp", "expt_dp", "tp", "pp")
        )
    for owner in module.modules():
        for name, weight in internals.own_parameters(owner).items():
            leader, shared = rank - experts, None
            if getattr(weight, "allreduce", True):
                is_split = getattr(weight, "tensor_model_parallel", False)
                # Transformer Engine's grouped experts are split without that mark.
                is_split |= weight.ndim > 1 and getattr(owner, "explicit_expert_comm", False)
                leader = rank - data - (0 if is_split else tensor)
            if getattr(weight, "shared_embedding", False):
                leader, shared = leader - pipeline, _EMBEDDING
            yield owner, name, Declaration("Megatron", leader, exclusive=True, name=shared)


def number_of(module: Any) -> int | None:
    """The place of a layer in the whole model. Each pipeline stage counts its own from 0."""
    number = getattr(module, "layer_number", None)
    return number - 1 if number and is_a(module, "megatron", "TransformerLayer") else None


def split_of(module: Any) -> Split | None:
    """The layers of experts leave their collectives to the dispatcher of tokens."""
    column, row = (is_a(module, "megatron", f"{kind}ParallelLinear") for kind in ("Column", "Row"))
    if not (column or row) or getattr(module, "explicit_expert_comm", True):
        return None
    group = getattr(module, "tp_group", None)
    if group is None or group.size() == 1 or getattr(module, "disable_grad_reduce", False):
        return None
    return Split("row" if row else "column", peers_of(group))


def masters(optimizer: Any) -> Masters:
    with recognised(PACKAGE):
        chain = getattr(optimizer, "chained_optimizers", [optimizer])
        chain = [own for own in chain if not getattr(own, "is_stub_optimizer", False)]
        for own in (own for own in chain if is_a(own, "megatron", "DistributedOptimizer")):
            yield from ((weight, None, None) for buffer in own.buffers for weight in buffer.params)
        for own in chain:
            yield from _masters(own)


def _masters(own: Any) -> Masters:
    if is_a(own, "megatron", "DistributedOptimizer"):
        # The precision-aware optimizer steps the 16-bit shards, and keeps masters in its state.
        halves = zip(*map(_flat, (own.shard_fp32_from_float16_groups, own.shard_float16_groups)))  # noqa: B905
        shards = [narrow if wide is None else wide for wide, narrow in halves]
        weights = _flat([*own.model_float16_groups, *own.model_fp32_groups])
        for weight, shard in zip(weights, shards + _flat(own.shard_fp32_groups), strict=True):
            place = own._get_model_param_range_map(weight)["param"]
            yield weight, shard, Span(0, place.start, place.size)
    elif is_a(own, "megatron", "MixedPrecisionOptimizer"):
        pairs = zip(_flat(own.float16_groups), _flat(own.fp32_from_float16_groups), strict=True)
        yield from ((weight, master, None) for weight, master in pairs)


def _flat(groups: list[list[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


def accumulator(weight: Tensor) -> Tensor | None:
    """The tensor in which the passes of a step add up."""
    buffer = getattr(weight, "main_grad", None)
    return buffer if isinstance(buffer, Tensor) else weight.grad


def has_buffer(weight: Tensor) -> bool:
    """Whether a kernel may add its gradient to `main_grad`, and give autograd a dummy."""
    return hasattr(weight, "main_grad") and weight.ndim > 1


def gets_dummy(weight: Tensor) -> bool:
    """Whether a kernel has added to `main_grad`, and has given autograd uninitialised memory."""
    added = getattr(weight, "grad_added_to_main_grad", False)
    return added and not getattr(weight, "zero_out_wgrad", False)
