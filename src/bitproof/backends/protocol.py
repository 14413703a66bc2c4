"""The protocol that every suite is written against."""

from typing import Protocol

from torch import Tensor

from bitproof.quant import Quantized
from bitproof.recipes import Spec


class Unsupported(Exception):
    """Raised for what a backend does not offer. The case is skipped, with this reason."""


class Backend(Protocol):
    """Only `quantize` is required. Each further method that a class has turns on more checks.

    `bitproof.backends.runtime.Runtime` has all of them, with their contracts.
    """

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized: ...
