"""Decides which inputs of an operator pass their tangents on, as autograd would."""

import threading
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from bitproof.audit.capture import internals, sampling
from bitproof.audit.capture.laws.applying import Application
from bitproof.audit.capture.taps import Operation


def needs_gradient(tensor: Tensor) -> bool:
    """A view that a Function made claims to, and is in no graph. DTensor holds such views."""
    base = internals.base_of(tensor) if tensor.requires_grad else None
    return tensor.requires_grad and not (base is not None and base.requires_grad and tensor.is_leaf)


class Flow(threading.local):
    """Where autograd records, a tensor that needs no gradient is a constant.

    It records nothing inside a Function or a tensor subclass. There, all that is computed from an
    input that needs a gradient passes its tangent on.
    """

    def __init__(self) -> None:
        self.calls: list[Application] = []
        # The running modules, each with the ids of the weights that it has been seen to hold.
        self.modules: list[tuple[nn.Module, set[int]]] = []
        # Storages inside subclasses that need a gradient. An operator may mix them with plain ones.
        self.wrapped: WeakSet[Any] = WeakSet()

    @property
    def call(self) -> Application | None:
        """The outermost Function that is running."""
        return self.calls[0] if self.calls else None

    def follows(self, operation: Operation) -> bool:
        is_plain = all(map(sampling.has_memory, operation.inputs))
        return is_plain and bool(operation.records or self.calls)

    def is_recorded(self, operation: Operation) -> bool:
        recording = operation.records and not self.calls
        return recording and any(map(needs_gradient, operation.inputs))

    def is_live(self, operation: Operation, tensor: Tensor) -> bool:
        if self.call:
            return self.call.opacity.is_derived(tensor)
        is_wrapped = operation.is_inner and tensor.untyped_storage() in self.wrapped
        return is_wrapped or needs_gradient(tensor) or not self.is_recorded(operation)
