"""DeepSpeed: its step, which calls an optimizer once for each group, and ZeRO's flat partitions."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from bitproof.audit.capture import internals, sampling
from bitproof.audit.capture.sampling import Part
from bitproof.audit.capture.stacks import (
    Declaration,
    Declarations,
    Masters,
    Span,
    is_a,
    leader_of,
    recognised,
)

PACKAGE = "deepspeed"
MODULE = "deepspeed.runtime.engine"
STEPS = {"DeepSpeedEngine": "_take_model_step"}
DUMMY_STEP = "deepspeed-counts-dummy-step"


def declarations(engine: Any) -> Declarations:
    if not (is_a(engine, PACKAGE, *STEPS) and dist.is_initialized()):
        return
    if getattr(engine, "optimizer", None) is None:  # it is still being built, or only infers
        return
    with recognised(PACKAGE):
        getattr(engine, STEPS["DeepSpeedEngine"])
        dense = leader_of(engine.seq_data_parallel_group)
        for owner in engine.module.modules():
            for name, weight in internals.own_parameters(owner).items():
                if getattr(weight, "allreduce", True):
                    yield owner, name, Declaration("DeepSpeed", dense)
                else:
                    experts = leader_of(
                        engine.expert_data_parallel_group[vars(weight)["group_name"]]
                    )
                    yield owner, name, Declaration("DeepSpeed", experts, exclusive=True)


def is_partitioned(weight: object) -> bool:
    """Under ZeRO-3, a parameter is empty except while its module runs."""
    return hasattr(weight, "ds_shape")


def shape_of(weight: Tensor) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def partition(weight: Any) -> Part | None:
    """What this rank keeps of a partitioned parameter. None if that is on a disk."""
    with recognised(PACKAGE):
        values, span = sampling.plain(weight.ds_tensor), _span(weight, 0)
    if values is None or values.numel() < span.size:
        return None
    return Part(values[: span.size], shape_of(weight), start=span.start)


def _span(weight: Any, at: int) -> Span:
    each = weight.ds_tensor.ds_numel
    start = min(each * dist.get_rank(weight.ds_process_group), weight.ds_numel)
    return Span(at, start, min(each, weight.ds_numel - start))


def masters(engine: Any) -> Masters:
    with recognised(PACKAGE):
        zero = engine.optimizer
        if is_a(zero, PACKAGE, "DeepSpeedZeroOptimizer_Stage3"):
            for weight in (weight for group in zero.fp16_groups for weight in group):
                group, at, _ = zero.grad_position[zero.get_param_id(weight)]
                yield weight, zero.fp32_partitioned_groups_flat[group], _span(weight, at)
        elif is_a(zero, PACKAGE, "DeepSpeedZeroOptimizer"):
            yield from _fragments(zero.bit16_groups, zero.single_partition_of_fp32_groups)
        elif is_a(zero, PACKAGE, "BF16_Optimizer"):
            yield from _fragments(zero.bf16_groups, zero.fp32_groups_flat_partition)
        elif is_a(zero, PACKAGE, "FP16_Optimizer"):
            for group, flat in zip(zero.fp16_groups, zero.fp32_groups_flat, strict=True):
                at = 0
                for weight in group:
                    yield weight, flat, Span(at, 0, weight.numel())
                    at += weight.numel()


def _fragments(groups: list[list[Any]], flats: list[Tensor]) -> Masters:
    for group, flat in zip(groups, flats, strict=True):
        for weight in group:
            if mapping := weight._hp_mapping:
                ours, theirs = mapping.hp_fragment_address, mapping.lp_fragment_address
                yield weight, flat, Span(ours.start, theirs.start, theirs.numel)
            else:
                yield weight, None, None


def known_finding(engine: Any) -> str | None:
    """These wrappers take a step on zeros when they are built, and leave it in the count."""
    wrappers = "FP16_Optimizer", "FP16_UnfusedOptimizer"
    optimizer = is_a(engine, PACKAGE, *STEPS) and getattr(engine, "optimizer", None)
    return DUMMY_STEP if is_a(optimizer, PACKAGE, *wrappers) else None
