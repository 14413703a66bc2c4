"""DTensor: the ranks of its mesh hold a parameter together, and a sharded matrix splits a layer."""

from typing import Any

from torch import nn

from bitproof.audit.capture import internals
from bitproof.audit.capture.placements import is_dtensor, leader_of
from bitproof.audit.capture.stacks import Declaration, Declarations, Split, peers_of
from bitproof.audit.layout import Peers


def declarations(module: nn.Module) -> Declarations:
    for name, parameter in internals.own_parameters(module).items():
        if is_dtensor(parameter):
            yield module, name, Declaration("DTensor", leader_of(parameter))


def split_of(weight: Any) -> Split | None:
    """For the weight [out, in] that a layer computes with."""
    for at, placement in enumerate(weight.placements if is_dtensor(weight) else ()):
        if weight.device_mesh.size(at) > 1 and (dim := getattr(placement, "dim", None)) is not None:
            return Split("row" if dim else "column", peers_of(weight.device_mesh.get_group(at)))
    return None


def summing(tensor: Any) -> Peers | None:
    """The ranks that still have to add this tensor up."""
    for at, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if placement.is_partial("sum") and tensor.device_mesh.size(at) > 1:
            return peers_of(tensor.device_mesh.get_group(at))
    return None


def is_pending(tensor: Any) -> bool:
    """Whether ranks still have to reduce it in any way."""
    return is_dtensor(tensor) and not all(own.is_replicate() for own in tensor.placements)
