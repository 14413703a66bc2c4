"""One adapter for each library whose structure the audit knows. None imports its library.

An adapter that knows the layout has `declarations(module)`, and is listed in `models.ADAPTERS`. It
is called for every module, and yields a `Declaration` for each parameter that this module governs.
One whose library has a step of its own lists that in `STEPS`, and has `masters(owner)`. One that
knows a kind of tensor, layer or kernel has functions that read it.

An adapter recognises a version of its library by the names that it needs. See `recognised`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from bitproof.audit.layout import Peers


@dataclass(frozen=True)
class Declaration:
    """What a stack knows of one parameter. It must keep no module or tensor alive."""

    stack: str
    leader: int  # the lowest of the ranks that hold the parameter together
    exclusive: bool = False  # on other ranks, this place holds another weight
    name: str | None = None  # within its model, if another pipeline stage has it under that name
    divisor: float | None = None  # of the summed gradient, if the script chose one
    # Where the stack swaps tensors in and out of the module: the one that an optimizer holds, and
    # the one that the passes compute with.
    held: Callable[[], Tensor | None] | None = None
    gathered: Callable[[], Tensor | None] | None = None


Declarations = Iterable[tuple[nn.Module, str, Declaration]]  # with the parameter's place


class Span(NamedTuple):
    """A run of a weight's elements that lies in a flat tensor."""

    at: int  # where it begins in that tensor
    start: int  # and in the weight
    size: int


# A parameter, the tensor that an optimizer steps for it, and its place in that if that is flat.
# With no such tensor, only other ranks step the parameter. A later entry replaces an earlier one.
Masters = Iterable[tuple[Tensor, Tensor | None, Span | None]]


class Split(NamedTuple):
    """A linear layer under tensor parallelism. A column-parallel one splits its outputs."""

    style: Literal["column", "row"]
    peers: Peers


class UnrecognisedError(Exception):
    def __init__(self, package: str, cause: Exception) -> None:
        version = "this version"
        with suppress(metadata.PackageNotFoundError):
            version = f"version {metadata.version(package)}"
        super().__init__(f"the audit does not recognise {version} of {package}: {cause}")
        self.package = package


@contextmanager
def recognised(package: str) -> Iterator[None]:
    """Around code that reads a library. What that code was to declare is then not judged."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnrecognisedError(package, error) from error


def is_a(thing: object, package: str, *names: str) -> bool:
    """Whether it is of one of these classes, wherever in the package they are defined."""
    kinds = type(thing).__mro__
    return any(own.__name__ in names and own.__module__.startswith(package) for own in kinds)


def leader_of(group: Any) -> int:
    """Raises KeyError once the group has been destroyed."""
    return min(dist.get_process_group_ranks(group))


def peers_of(group: Any) -> Peers:
    return Peers(leader_of(group), group.size(), group.rank())
