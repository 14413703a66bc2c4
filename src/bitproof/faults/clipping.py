"""Faults in gradient norms and clipping."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Partial

from bitproof.faults import planted
from bitproof.parallel import grad_norm, norms
from bitproof.parallel.grad_norm import (
    Tensors,
    clip_grad_by_total_norm_fp32,
    clip_grad_norm_,
    fsdp2_clip_grad_norm,
    to_local_if_dtensor,
)

TWO_RANKS = "--ranks 2"
WRONG_NORM = "relative error of the norm"


def _clip_with(name: str, part: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """Call `clip_grad_norm_`, with the function `name` of its module replaced by `part`."""
    with patch.object(grad_norm, name, part):
        return clip_grad_norm_(*arguments, **options)


def _per_tensor(norm: Callable[[Tensor, float], Tensor | float]) -> Callable[..., float]:
    """A replacement for `local_norm` that takes the norm of each tensor with `norm`."""
    return lambda tensors, p: norms.norm_of([float(norm(t, p)) for t in tensors if t.numel()], p)


def _correct_norm(tensor: Tensor, p: float) -> float:
    return norms.local_norm([tensor], p)


def _shards(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [to_local_if_dtensor(t.grad) for t in dict.fromkeys(parameters) if t.grad is not None]


@planted("grad-norm", TWO_RANKS, id="F21", source="NVIDIA-NeMo/RL#3788", says=WRONG_NORM)
def counts_replicas(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """Every rank adds its copy of a replicated gradient to the sum."""
    return _clip_with("_holds_first_copy", lambda *_: True, parameters, max_norm, **options)


@planted("grad-norm", TWO_RANKS, id="F22", source="deepspeedai/DeepSpeed#8475", says=WRONG_NORM)
def averages_experts(
    parameters: Tensors, max_norm: float, fsdp_group: ProcessGroup, **options: Any
) -> float:
    """Where the ranks own different parameters, their norms are averaged."""
    parameters = list(parameters)
    if any(isinstance(parameter, DTensor) for parameter in parameters):
        return fsdp2_clip_grad_norm(parameters, max_norm, fsdp_group, **options)
    local = norms.local_norm(_shards(parameters), options["norm_type"])
    total = norms.all_reduce_norm(local, 1, [fsdp_group]) / fsdp_group.size()
    clip_grad_by_total_norm_fp32(parameters, max_norm, total)
    return total


@planted("grad-norm", TWO_RANKS, id="F23", source="pytorch/torchtitan#596", says=WRONG_NORM)
def clips_each_stage(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """A pipeline stage clips by the norm of its own gradients."""
    return clip_grad_norm_(parameters, max_norm, options["norm_type"])


@planted("grad-norm", TWO_RANKS, id="F24", source="inclusionAI/AReaL#1139", says="left waiting")
def returns_early(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """A rank that has no gradients skips the collective, and leaves the others waiting."""
    parameters = list(parameters)
    return clip_grad_norm_(parameters, max_norm, **options) if _shards(parameters) else 0.0


@planted("grad-norm", TWO_RANKS, id="F25", source="pytorch/pytorch#166638", says=WRONG_NORM)
def returns_partial(parameters: Tensors, max_norm: float, **options: Any) -> Tensor | float:
    """The norm is returned as an unreduced DTensor, which reads as one rank's part."""
    parameters = list(parameters)
    first = parameters[0]
    total = clip_grad_norm_(parameters, max_norm, **options)
    if not isinstance(first, DTensor):
        return total
    mesh = first.device_mesh
    part = torch.tensor(total / mesh.size(), dtype=torch.float64)
    return DTensor.from_local(part, mesh, [Partial()] * mesh.ndim)


@planted("grad-norm", TWO_RANKS, id="F26", source="pytorch/pytorch#194033", says=WRONG_NORM)
def keeps_bf16(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """The norm of a bf16 gradient is rounded to bf16."""
    norm = _per_tensor(lambda t, p: t.norm(p) if t.dtype == torch.bfloat16 else _correct_norm(t, p))
    return _clip_with("local_norm", norm, parameters, max_norm, **options)


@planted(
    "grad-norm", TWO_RANKS, id="F27", source="facebookresearch/fairscale#263", says=". inf for"
)
def squares_in_fp16(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """The norm of an fp16 gradient is squared in fp16, and overflows."""
    norm = _per_tensor(
        lambda t, p: (t.norm(p) ** 2).sqrt() if t.dtype == torch.half else _correct_norm(t, p)
    )
    return _clip_with("local_norm", norm, parameters, max_norm, **options)


@planted(
    "grad-norm", TWO_RANKS, id="F28", source="pytorch/torchtitan#1258", says="clipped gradient"
)
def exhausts_generator(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """The parameters are iterated twice, so those of a generator are never clipped."""
    total = clip_grad_norm_(parameters, math.inf, **options)
    clip_grad_by_total_norm_fp32(parameters, max_norm, total)
    return total


@planted("grad-norm", TWO_RANKS, says=". 1 for")
def root_of_the_maximum(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """The inf norm is raised to the power 1/p like any other, and is always 1."""

    def reduce(local: float, p: float, groups: Sequence[ProcessGroup]) -> float:
        total = norms.all_reduce_norm(local, p, groups)
        return 1.0 if options["norm_type"] == math.inf else total  # total ** (1 / inf) is 1

    return _clip_with("all_reduce_norm", reduce, parameters, max_norm, **options)


@planted("grad-norm", TWO_RANKS, says="the norm is finite")
def max_drops_nan(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """The inf norm is reduced by a MAX that loses a NaN on any rank but the first."""

    def reduce(local: float, p: float, groups: Sequence[ProcessGroup]) -> float:
        lost = p == math.inf and math.isnan(local) and dist.get_rank() > 0
        return norms.all_reduce_norm(0.0 if lost else local, p, groups)

    return _clip_with("all_reduce_norm", reduce, parameters, max_norm, **options)


@planted("grad-norm", TWO_RANKS, says=WRONG_NORM)
def running_float32_sum(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """A shard of 2^20 elements or more takes a separate path, as large tensors often do. That path
    sums in one float32 accumulator, which loses the later terms.
    """

    def norm(t: Tensor, p: float) -> float:
        if t.numel() < 2**20:
            return _correct_norm(t, p)
        return (t.flatten().abs().cpu().numpy() ** p).cumsum()[-1] ** (1 / p)

    return _clip_with("local_norm", _per_tensor(norm), parameters, max_norm, **options)


@planted("grad-norm", TWO_RANKS, says=WRONG_NORM)
def first_launch_only(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """Only the first 110 gradients enter the norm, as when a multi-tensor kernel with that limit
    is launched only once.
    """

    def norm(tensors: list[Tensor], p: float) -> float:
        return norms.local_norm(tensors[:110], p)

    return _clip_with("local_norm", norm, parameters, max_norm, **options)


def _scaling(scale: Callable[[Tensor, float, float], Tensor]) -> Callable[..., None]:
    """A replacement for the clipping step: each shard becomes `scale(shard, max_norm, norm)`."""

    def clip(parameters: list[Tensor], max_norm: float, total: float) -> None:
        for shard in _shards(parameters):
            shard.copy_(scale(shard, max_norm, total))

    return clip


@planted("grad-norm", TWO_RANKS, says="gradient below the threshold")
def scales_up(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """The clipping factor is not capped at 1, so a small gradient grows."""
    clip = _scaling(lambda g, limit, total: g.double() * limit / (total + 1e-6))
    return _clip_with("clip_grad_by_total_norm_fp32", clip, parameters, max_norm, **options)


@planted("grad-norm", TWO_RANKS, says="gradient: .* got -?nan")
def divides_by_zero(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """The clipping factor is min(norm, max_norm) / norm, which is NaN for a norm of 0."""
    clip = _scaling(lambda g, limit, total: g.double() * min(limit, total) / total)
    return _clip_with("clip_grad_by_total_norm_fp32", clip, parameters, max_norm, **options)


@planted("grad-norm", TWO_RANKS, says="clipped gradient")
def clips_a_copy(parameters: Tensors, max_norm: float, **options: Any) -> float:
    """Gradients are flattened before clipping, so a non-contiguous one is clipped in a copy."""

    def local(tensor: Tensor) -> Tensor:
        return to_local_if_dtensor(tensor).flatten()

    return _clip_with("to_local_if_dtensor", local, parameters, max_norm, **options)
