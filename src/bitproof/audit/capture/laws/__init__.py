"""Samples the parts of a step that lie between its GEMMs and its optimizer.

Each module watches for one law that holds in any sound run, and `checks.laws` judges it. This file
has the points at which the watcher calls them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.internals import Node
from bitproof.audit.events import Event


class Visit(Protocol):
    """One call of a module."""

    label: str
    turn: int | None  # None if this call is not sampled
    is_outermost: bool

    @property
    def path(self) -> list[str]:
        """The parts of its name. A whole model has none."""

    @property
    def is_linear(self) -> bool: ...


@dataclass(frozen=True)
class Backward:
    """One run of autograd's engine that is about to begin."""

    number: int
    roots: Sequence[Any]
    seeds: Sequence[Tensor | None]
    nodes: Sequence[Node]
    hooks: ExitStack  # it closes when the pass ends
    nested: bool  # as under reentrant checkpointing
    restricted: bool  # it is asked for some gradients only
    differentiable: bool  # it builds a graph of its own


@dataclass(frozen=True)
class Scene:
    """What every law is given."""

    emit: Callable[[Event], None]
    guard: Guard
    visit: Callable[[], Visit]  # the innermost call that is running
    turn: Callable[[Any], int | None]  # as `Visit.turn`, for the calls of any other site
    replays: Callable[[], bool]  # whether a compiled graph is being run again, eagerly

    def listener(self, listen: Callable[..., Any]) -> Callable[..., Any]:
        """Guards a function that may return what to do with an operator's result."""

        def guarded(*args: Any) -> Any:
            then = self.guard.call(listen, *args)
            return (lambda result: self.guard.call(then, result)) if then else None

        return guarded


class Law:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    def start(self, hooks: ExitStack) -> None:
        """Watched steps begin. `hooks` closes when they end."""

    def new_step(self, step: int) -> None:
        pass

    def end_step(self) -> None:
        pass

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        """`inputs` lack those that are passed by keyword."""

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        pass

    def backward(self, begun: Backward) -> None:
        pass
