"""One adapter for each library whose structure the audit knows. None imports its library.

An adapter that knows the layout has `declarations(module)`, and is listed in `models.ADAPTERS`. It
is called for every module, and yields a `Declaration` for each parameter that this module governs.
An adapter that knows a kind of tensor or layer has functions that read it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Declaration:
    """What a stack knows of one parameter. It must keep no module or tensor alive."""

    stack: str
    ranks: tuple[int, ...] = ()  # that hold the parameter together
    divisor: float | None = None  # of the summed gradient, if the script chose one
    # Where the stack swaps tensors in and out of the module: the one that an optimizer holds, and
    # the one that the passes compute with.
    held: Callable[[], Tensor | None] | None = None
    gathered: Callable[[], Tensor | None] | None = None


Declarations = Iterable[tuple[nn.Module, str, Declaration]]  # with the parameter's place
