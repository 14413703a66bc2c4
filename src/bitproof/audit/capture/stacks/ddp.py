"""DistributedDataParallel: the ranks of its process group are replicas."""

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bitproof.audit.capture import internals
from bitproof.audit.capture.stacks import Declaration, Declarations, leader_of


def declarations(module: nn.Module) -> Declarations:
    if not (isinstance(module, DistributedDataParallel) and dist.is_initialized()):
        return
    try:
        leader = leader_of(module.process_group)
    except (AttributeError, KeyError):  # it was never finished, or its group was destroyed
        return
    for path, owner in module.module.named_modules():
        for name in internals.own_parameters(owner):
            if f"{path}.{name}".lstrip(".") not in module.parameters_to_ignore:
                yield owner, name, Declaration("DDP", leader)
