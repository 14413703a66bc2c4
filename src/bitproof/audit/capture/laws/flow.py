"""Decides which inputs of an operator pass their tangents on, as autograd would."""

import threading

from torch import Tensor

from bitproof.audit.capture import sampling
from bitproof.audit.capture.laws.applying import Application
from bitproof.audit.capture.taps import Operation


class Flow(threading.local):
    """Where autograd records, a tensor that needs no gradient is a constant.

    It records nothing inside a Function or a tensor subclass. There, all that is computed from an
    input that needs a gradient passes its tangent on.
    """

    def __init__(self) -> None:
        self.calls: list[Application] = []

    @property
    def call(self) -> Application | None:
        """The outermost Function that is running."""
        return self.calls[0] if self.calls else None

    def follows(self, operation: Operation) -> bool:
        is_plain = all(map(sampling.has_memory, operation.inputs))
        return is_plain and bool(operation.records or self.calls)

    def is_recorded(self, operation: Operation) -> bool:
        recording = operation.records and not self.calls
        return recording and any(tensor.requires_grad for tensor in operation.inputs)

    def is_live(self, operation: Operation, tensor: Tensor) -> bool:
        if self.call:
            return self.call.opacity.is_derived(tensor)
        return tensor.requires_grad or not self.is_recorded(operation)
