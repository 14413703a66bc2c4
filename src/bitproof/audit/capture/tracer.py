"""Follows a run through torch: which module is running, and which GEMMs belong to which call.

It adds no node to the autograd graph, and compiled code sees nothing of it. So the run computes
the bits that it would without it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from bitproof.audit.capture import dispatch, extensions, gemms, graph, internals, sampling
from bitproof.audit.capture.gemms import Multiplication
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.matrices import Unreadable
from bitproof.audit.capture.stacks import UnrecognisedError, recognised, transformer_engine
from bitproof.audit.imports import after_import

S = TypeVar("S")
_DEPTH = 3  # of the containers around a module's inputs and outputs that are searched


@dataclass(eq=False)
class Call(Generic[S]):
    """One call of a module, from its forward pass to its backward pass."""

    module: nn.Module
    state: S  # the observer's own
    start: int  # the sequence number of the first autograd node that it may make
    recomputed: bool  # activation checkpointing runs it again
    running: bool = True  # its forward pass has not returned
    claims: bool = False  # the GEMMs in the backward pass of its nodes are its own


class Observer(Protocol[S]):
    def entered(self, module: nn.Module, inputs: list[Tensor], parent: Call[S] | None) -> S:
        """A module's forward pass begins. Returns what to keep for this call."""

    def running(self, call: Call[S], inputs: list[Tensor]) -> None:
        """It has become the current call."""

    def returning(self, call: Call[S], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """It is about to return, and is still the current call."""

    def claims(self, state: S) -> bool:
        """Whether the call needs its nodes, even if torch sees no GEMM in its forward pass."""

    def left(
        self, call: Call[S], inputs: list[Tensor], outputs: list[Tensor], nodes: list[Node]
    ) -> None:
        """It has returned. `nodes` are those that it made, if it claims them."""

    def multiplying(
        self, gemm: Multiplication, call: Call[S] | None
    ) -> Callable[[Tensor], None] | None:
        """A GEMM is about to run. Returns what to do with its result."""

    def quantized(self, call: Call[S] | None, x: Tensor, result: Any) -> None:
        """An extension has quantized x."""

    def missed(self, call: Call[S] | None, reason: str) -> None:
        """An extension runs a GEMM that cannot be read."""


class Tracer(Generic[S]):
    def __init__(self, observer: Observer[S], guard: Guard) -> None:
        self.active = False
        self._observer = observer
        self._guard = guard
        self._operators = ExitStack()
        self._module_hooks: ExitStack | None = None
        self._thread = threading.local()

    def start(self) -> None:
        self.active = True
        self._listen(gemms.TORCHS)
        self._operators.callback(after_import(gemms.OWN_MODULE, partial(self._listen, [gemms.OWN])))
        self._operators.enter_context(extensions.listening(self._before_extension))
        if not self._module_hooks:
            self._hook_modules()

    def stop(self, *, for_good: bool) -> None:
        self.active = False
        self._thread = threading.local()
        self._operators.close()
        # Removing the hooks would make dynamo compile again. They do nothing while inactive.
        if self._module_hooks and (for_good or not internals.has_compiled()):
            self._module_hooks.close()
            self._module_hooks = None

    def current(self) -> Call[S] | None:
        """The innermost call whose forward or backward pass is running."""
        if calls := self._calls:
            return calls[-1]
        node = internals.running_node()
        return None if node is None else node.metadata.get(self)

    @property
    def _calls(self) -> list[Call[S]]:
        return vars(self._thread).setdefault("calls", [])

    def _listen(self, names: list[str]) -> None:
        self._operators.enter_context(dispatch.listening(names, self._before_gemm))

    def _hook_modules(self) -> None:
        enter, leave = self._guard.hook(self.enter), self._guard.hook(self.leave)

        def before(module: nn.Module, args: object) -> None:
            if not torch.compiler.is_compiling() and self.active:
                enter(module, args)

        # If the forward pass raises, torch passes no keywords.
        def after(module: nn.Module, args: object, *keywords_and_result: object) -> None:
            if not torch.compiler.is_compiling() and self.active:
                leave(module, (args, *keywords_and_result[:-1]), keywords_and_result[-1])

        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        hooks = self._module_hooks = ExitStack()
        hooks.enter_context(modules.register_module_forward_pre_hook(before))
        handle = modules.register_module_forward_hook(after, with_kwargs=True, always_call=True)
        hooks.callback(internals.remove_forward_hook, handle)

    def enter(self, module: nn.Module, args: object) -> None:
        calls = self._calls
        inputs = list(_tensors(args))
        state = self._observer.entered(module, inputs, calls[-1] if calls else None)
        call = Call(module, state, internals.next_node(), internals.in_backward())
        call.claims = self._observer.claims(state)
        calls.append(call)
        self._observer.running(call, inputs)

    def leave(self, module: nn.Module, arguments: object, result: object) -> None:
        calls = self._calls
        if not any(call.module is module for call in calls):
            return
        while (call := calls[-1]).module is not module:
            calls.pop()  # compiled code took that module's second hook
        inputs, outputs = list(_tensors(arguments)), list(_tensors(result))
        self._observer.returning(call, inputs, outputs)
        calls.pop().running = False
        nodes = graph.nodes_of_call(outputs, inputs, call.start) if call.claims else []
        for node in nodes:
            node.metadata.setdefault(self, call)
        self._observer.left(call, inputs, outputs, nodes)

    def _before_gemm(self, name: str, given: dict[str, Any]) -> Callable[[Tensor], object] | None:
        then = self._guard.call(self._multiplying, name, given) if self.active else None
        return (lambda result: self._guard.call(then, result)) if then else None

    def _multiplying(self, name: str, given: dict[str, Any]) -> Callable[[Tensor], None] | None:
        gemm = Multiplication(name, given)
        return self._announce(gemm) if gemm.is_plain else None

    def _announce(self, gemm: Multiplication) -> Callable[[Tensor], None] | None:
        if call := self.current():
            call.claims = True
        return self._observer.multiplying(gemm, call)

    def _before_extension(self, listed: Callable[[], Any]) -> Callable[[Any], object] | None:
        then = self._guard.call(self._extension, listed) if self.active else None
        return (lambda returned: self._guard.call(then, returned)) if then else None

    def _extension(self, listed: Callable[[], transformer_engine.Work]) -> Any:
        try:
            with recognised(transformer_engine.PACKAGE):
                found = list(listed())
        except (Unreadable, UnrecognisedError) as reason:
            return self._observer.missed(self.current(), str(reason))
        endings = [(self._begin(work), result_of) for work, result_of in found]
        return lambda returned: [end(result_of(returned)) for end, result_of in endings]

    def _begin(self, work: Multiplication | Tensor) -> Callable[[Any], object]:
        if not isinstance(work, Multiplication):
            return partial(self._observer.quantized, self.current(), work)
        then = self._announce(work)

        def end(result: Any) -> None:
            if then and (values := sampling.plain(result)) is not None:
                then(values.flatten(0, -2))
            elif then:
                self._observer.missed(self.current(), "its result is FP8")

        return end


def _tensors(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth < _DEPTH and isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, depth + 1)
