"""Gradient norms and clipping that count each element once.

`clip_grad_norm_` reads the layout from the DTensors. The other functions have AReaL's signatures,
and take process groups. They ignore `offload_params`, since they read a gradient on any device.
"""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from bitproof.errors import BadInput
from bitproof.parallel.norms import all_reduce_norm, local_norm, norm_of

__all__ = [
    "clip_grad_by_total_norm_fp32",
    "clip_grad_norm_",
    "fsdp2_clip_grad_norm",
    "get_grad_norm_fp32",
    "get_main_grads_for_grad_norm",
    "to_local_if_dtensor",
]

Tensors = Iterable[Tensor] | Tensor


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    *,
    pp_group: ProcessGroup | None = None,
) -> float:
    """Clip in place, and return the norm before clipping: the same on every rank.

    A plain tensor is taken to be the same on every rank of its stage. Pass frozen parameters too:
    their meshes tell a rank with no gradients which collectives to join.
    """
    p = _checked(norm_type, max_norm)
    parameters = _distinct(parameters)
    by_mesh: dict[DeviceMesh | None, list[Tensor]] = {_mesh_of(t): [] for t in parameters}
    for grad in _grads(parameters):
        by_mesh.setdefault(_mesh_of(grad), []).append(grad)
    norms = []
    every_group: dict[tuple[int, ...], ProcessGroup] = {}
    for mesh, grads in by_mesh.items():
        groups = _groups_of(mesh)
        norms.append(all_reduce_norm(_own_norm(grads, p, groups.values()), p, [*groups.values()]))
        every_group |= groups
    total = norm_of(norms, p)
    if len(by_mesh) > 1:  # a NaN in one copy of a smaller mesh must reach the other copies
        total = all_reduce_norm(total, math.inf, [*every_group.values()])
    total = all_reduce_norm(total, p, _given(pp_group))
    clip_grad_by_total_norm_fp32(parameters, max_norm, total)
    return total


def fsdp2_clip_grad_norm(
    parameters: Tensors,
    max_norm: float,
    fsdp_group: ProcessGroup | None,
    tp_group: ProcessGroup | None = None,
    pp_group: ProcessGroup | None = None,
    norm_type: float = 2.0,
    offload_params: bool = False,
) -> float:
    """Clip in place, and return the norm before clipping.

    If the list holds any DTensor, a plain tensor is one that FSDP left whole, and it counts once.
    If it holds none, plain tensors are this rank's shards over `fsdp_group`.
    """
    p = _checked(norm_type, max_norm)
    parameters = _distinct(parameters)
    groups = _given(fsdp_group, tp_group)
    if any(isinstance(parameter, DTensor) for parameter in parameters):
        if len(groups) == 2 and len(set(_ranks(groups[0])) & set(_ranks(groups[1]))) > 1:
            raise BadInput("fsdp_group and tp_group overlap, so gradients would count twice")
        local = _own_norm(_grads(parameters), p, groups, repeated=True)
    else:
        counts = tp_group is None or dist.get_rank(tp_group) == 0
        local = _unless_copy(local_norm(_grads(parameters), p), is_copy=not counts)
    total = all_reduce_norm(local, p, groups + _given(pp_group))
    clip_grad_by_total_norm_fp32(parameters, max_norm, total)
    return total


def to_local_if_dtensor(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def get_main_grads_for_grad_norm(params: Tensors, tensor_parallel_rank: int) -> list[Tensor]:
    """The gradients that this tensor-parallel rank adds to the norm.

    Rank 0 adds all of them. Other ranks add only DTensors that differ along the mesh dim `tp`.
    """

    def differs(grad: Tensor) -> bool:
        if not isinstance(grad, DTensor):
            return False
        dims = zip(grad.device_mesh.mesh_dim_names or (), grad.placements, strict=False)
        return any(name == "tp" and not placement.is_replicate() for name, placement in dims)

    return [grad for grad in _grads(params) if tensor_parallel_rank == 0 or differs(grad)]


def get_grad_norm_fp32(
    grads_for_norm: Tensors,
    data_parallel_group: ProcessGroup | None = None,
    model_parallel_group: ProcessGroup | None = None,
    norm_type: float = 2.0,
    offload_params: bool = False,
) -> float:
    """The norm of what every rank of the groups passes. A DTensor's replicas count once."""
    p = _checked(norm_type)
    groups = _given(data_parallel_group, model_parallel_group)
    grads = [grads_for_norm] if isinstance(grads_for_norm, Tensor) else grads_for_norm
    return all_reduce_norm(_own_norm(grads, p, groups), p, groups)


@torch.no_grad()
def clip_grad_by_total_norm_fp32(
    parameters: Tensors, max_norm: float, total_norm: float, offload_params: bool = False
) -> None:
    """Scale by max_norm / (total_norm + 1e-6), if that is below 1.

    A `max_norm` of 0 turns clipping off. A norm that is not finite leaves the gradients alone.
    """
    _checked(max_norm=max_norm)
    factor = float(max_norm) / (float(total_norm) + 1e-6)
    if max_norm == 0 or not math.isfinite(total_norm) or factor >= 1:
        return
    for grad in map(to_local_if_dtensor, _grads(parameters)):
        # torch has no float8 multiply, and takes the factor as a float32.
        if grad.element_size() == 1 or factor < torch.finfo(torch.float32).tiny:
            grad.copy_(grad.to(torch.cdouble if grad.is_complex() else torch.double) * factor)
        else:
            grad.mul_(factor)


def _checked(norm_type: float = 2.0, max_norm: float = 0.0) -> float:
    """Refuse a bad argument, and return the norm's p."""
    if not float(norm_type) > 0:
        raise BadInput(f"Invalid norm_type {norm_type}: it must be above 0, or inf")
    if not max_norm >= 0:
        raise BadInput(f"Invalid max_norm {max_norm}: it must be above 0, or 0 for no clipping")
    return float(norm_type)


def _distinct(tensors: Tensors) -> list[Tensor]:
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    return list({id(tensor): tensor for tensor in listed}.values())


def _grads(parameters: Tensors) -> list[Tensor]:
    return _distinct(t.grad for t in _distinct(parameters) if t.grad is not None)


def _given(*groups: ProcessGroup | None) -> list[ProcessGroup]:
    return [group for group in groups if group is not None]


def _ranks(group: ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def _mesh_of(tensor: Tensor) -> DeviceMesh | None:
    return tensor.device_mesh if isinstance(tensor, DTensor) else None


def _groups_of(mesh: DeviceMesh | None) -> dict[tuple[int, ...], ProcessGroup]:
    if mesh is None or mesh.get_coordinate() is None:
        return {}
    return {_ranks(group): group for group in mesh.get_all_groups() if group.size() > 1}


def _own_norm(
    grads: Iterable[Tensor], p: float, groups: Iterable[ProcessGroup], *, repeated: bool = False
) -> float:
    """The norm of what this rank adds to a sum over `groups`.

    `repeated` says that ranks outside a tensor's mesh hold copies of it, not tensors of their own.
    """
    own: list[Tensor] = []
    copies: list[Tensor] = []
    for grad in map(_without_partials, grads):
        first = True
        if repeated or isinstance(grad, DTensor):
            first = all(_holds_first_copy(grad, _ranks(group), repeated) for group in groups)
        (own if first else copies).append(to_local_if_dtensor(grad))
    return norm_of([local_norm(own, p), _unless_copy(local_norm(copies, p), is_copy=True)], p)


def _unless_copy(norm: float, *, is_copy: bool) -> float:
    """A copy adds nothing, but a NaN or an infinity in it must still show."""
    return 0.0 if is_copy and math.isfinite(norm) else norm


def _without_partials(grad: Tensor) -> Tensor:
    """Sum a gradient's `Partial` placements over their ranks, in float64."""
    if not isinstance(grad, DTensor) or not any(p.is_partial() for p in grad.placements):
        return grad
    summed = [Replicate() if p.is_partial() else p for p in grad.placements]
    # `grad.double()` would first reduce in the gradient's own dtype.
    wide = DTensor.from_local(
        grad.to_local().double(),
        grad.device_mesh,
        grad.placements,
        shape=grad.shape,
        stride=grad.stride(),
    )
    return wide.redistribute(placements=summed)


def _holds_first_copy(grad: Tensor, ranks: Sequence[int], repeated: bool) -> bool:
    """Whether no lower rank among `ranks` holds the same elements."""
    me = dist.get_rank()
    in_mesh = same = [me]
    if isinstance(grad, DTensor) and (here := grad.device_mesh.get_coordinate()) is not None:
        along = zip(grad.placements, here, strict=True)
        index = tuple(slice(None) if placement.is_replicate() else i for placement, i in along)
        layout = grad.device_mesh.mesh
        in_mesh = layout.flatten().tolist()
        same = layout[index].flatten().tolist()
    return me == min(set(same) & set(ranks)) and (not repeated or min(ranks) in in_mesh)
