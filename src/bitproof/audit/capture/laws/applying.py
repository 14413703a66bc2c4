"""Follows each call of an autograd Function, which custom operators have too."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from bitproof.audit.capture import graph, internals, taps
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Backward, Law, Scene, Visit
from bitproof.audit.capture.laws.modes import Autocast
from bitproof.audit.capture.laws.opacity import Opacity
from bitproof.audit.capture.laws.tangents import inner
from bitproof.audit.capture.taps import Observer
from bitproof.errors import CannotRun

Gradients = tuple[Tensor | None, ...]


@dataclass(eq=False)
class Application:
    """The forward pass of one Function that autograd records."""

    kind: Any
    args: tuple[Any, ...]
    visit: Visit
    again: Callable[..., Any]  # calls it with other arguments
    autocast: Autocast
    outputs: list[Tensor] = field(default_factory=list)
    calls_modules: bool = False  # as activation checkpointing does
    _opacity: Opacity | None = None

    @property
    def name(self) -> str:
        name = str(self.kind.__name__)
        is_operator = name.startswith(internals.GENERATED)
        return (
            name.removeprefix(internals.GENERATED).removesuffix("_default") if is_operator else name
        )

    @property
    def tensors(self) -> list[Tensor]:
        """Its node has one edge for each."""
        return [arg for arg in self.args if isinstance(arg, Tensor)]

    @property
    def opacity(self) -> Opacity:
        if self._opacity is None:
            live = (inner(tensor) for tensor in self.tensors if tensor.requires_grad)
            given = (own for own in map(inner, taps.tensors_in(self.args)) if own is not None)
            self._opacity = Opacity((own for own in live if own is not None), given)
        return self._opacity

    @property
    def node(self) -> Node | None:
        nodes = (tensor.grad_fn for tensor in self.outputs if tensor.grad_fn)
        return next((own for own in nodes if graph.function_name(own)), None)

    @property
    def is_compiled(self) -> bool:
        return self.name == "CompiledFunction"

    @property
    def is_torchs(self) -> bool:
        """Those only checkpoint, hook or move tensors, or run compiled code."""
        own = self.kind.__module__.startswith("torch.") and self.name != "ApplyTemplate"
        return own and (self.kind.__name__ == self.name or self.name.startswith("_c10d"))


@dataclass
class Following:
    """What a law does during one application, and after it."""

    observer: Observer | None
    ended: Callable[[], None]  # called with no outputs if it raised


class Follower(Protocol):
    def applying(self, call: Application) -> Following | None: ...


class Applications(Law):
    def __init__(self, scene: Scene, followers: Sequence[Follower]) -> None:
        super().__init__(scene)
        self._followers = followers
        self._thread = threading.local()

    @property
    def _running(self) -> list[Application]:
        return vars(self._thread).setdefault("running", [])

    def start(self, hooks: ExitStack) -> None:
        hooks.enter_context(internals.applying(self._wrap))

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        for call in self._running if internals.own_parameters(module) else ():
            call.calls_modules = True
            call.opacity.hidden = "it calls modules, which are judged by themselves"

    def backward(self, begun: Backward) -> None:
        for node in begun.nodes:
            name = graph.function_name(node)
            if name and internals.escapes_applying(internals.function_of(node)):
                raise CannotRun(
                    f"{name}.apply was bound to a name before the audit began, and this version of "
                    "torch then hides its calls. Run the script under `bitproof audit`"
                )

    def compiling(self) -> None:
        """Compiled code is about to run."""
        for call in self._running:
            call.opacity.hidden = "it runs compiled code"

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        guard = self.scene.guard

        @internals.eager
        def begin(kind: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
            again = partial(original, kind, **kwargs)
            if internals.is_busy():
                return None
            if not (begun := guard.call(self._begin, kind, args, again, Autocast.now())):
                return None
            watching = ExitStack()
            guard.call(watching.enter_context, taps.observing(*begun[0]))

            @internals.eager
            def end(result: Any) -> None:
                watching.close()
                guard.call(begun[1], result)

            return end

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            end, result = begin(kind, args, kwargs), None
            try:
                result = original(kind, *args, **kwargs)
            finally:
                if end:
                    end(result)
            return result

        return apply

    def _begin(
        self, kind: Any, args: tuple[Any, ...], again: Callable[..., Any], autocast: Autocast
    ) -> tuple[list[Observer], Callable[[Any], None]] | None:
        call = Application(kind, args, self.scene.visit(), again, autocast)
        if not (internals.run_records_graph() and any(t.requires_grad for t in call.tensors)):
            return None
        following = [own for law in self._followers if (own := law.applying(call))]
        if not following:
            return None
        self._running.append(call)
        observers = [own.observer for own in following if own.observer]

        def ended(result: Any) -> None:
            self._running.remove(call)
            results = result if isinstance(result, tuple) else (result,)
            call.outputs = [own for own in results if isinstance(own, Tensor)]
            if observers:
                found = (inner(own) for own in call.outputs if own.requires_grad)
                plain = [own for own in found if own is not None]
                call.opacity.finish(plain, if_smooth=call.visit.is_linear)
            for own in following:
                own.ended()

        seeing = [call.opacity.observe, *observers] if observers else []
        return list(map(self.scene.listener, seeing)), ended


def watch_backward(
    scene: Scene,
    node: Node,
    began: Callable[[Gradients], None],
    ended: Callable[[Gradients, Opacity], None],
) -> None:
    """`began` gets the gradients of the outputs, and `ended` those of the inputs."""
    running: list[tuple[Opacity, ExitStack]] = []

    def before(grads: Gradients) -> None:
        began(grads)
        opacity = Opacity(own for own in map(inner, grads) if own is not None)
        running.append((opacity, watching := ExitStack()))
        watching.enter_context(taps.observing(scene.listener(opacity.observe)))

    def after(grads: Gradients, _: Gradients) -> None:
        if running:
            opacity, watching = running.pop()
            watching.close()
            ended(grads, opacity)

    node.register_prehook(scene.guard.hook(before))
    node.register_hook(scene.guard.hook(after))
