"""DTensor: the ranks of its mesh hold a parameter together."""

from torch import nn

from bitproof.audit.capture import internals
from bitproof.audit.capture.placements import is_dtensor, ranks_of
from bitproof.audit.capture.stacks import Declaration, Declarations


def declarations(module: nn.Module) -> Declarations:
    for name, parameter in internals.own_parameters(module).items():
        if is_dtensor(parameter):
            yield module, name, Declaration("DTensor", ranks_of(parameter))
