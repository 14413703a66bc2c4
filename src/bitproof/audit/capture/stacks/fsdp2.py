"""FSDP2: an optimizer holds a shard, and the passes compute with a gathered copy."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from bitproof.audit.capture import internals, placements
from bitproof.audit.capture.stacks import Declaration, Declarations


def declarations(module: nn.Module) -> Declarations:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, fsdp.FSDPModule):
        return
    for group in internals.fsdp_groups(module):
        for parameter in group.fsdp_params:
            declaration = Declaration(
                "FSDP2",
                placements.leader_of(parameter.sharded_param),
                divisor=group.gradient_divide_factor,
                held=_weakly(parameter, lambda own: own.sharded_param),
                gathered=_weakly(parameter, internals.fsdp_gathered),
            )
            for owner, name in internals.fsdp_users(parameter):
                yield owner, name, declaration


def _weakly(parameter: Any, read: Callable[[Any], Tensor | None]) -> Callable[[], Tensor | None]:
    reference = weakref.ref(parameter)
    return lambda: None if (own := reference()) is None else read(own)
