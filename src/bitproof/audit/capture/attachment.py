"""The few places where an audit takes hold of torch. They cost next to nothing.

All else starts with the first optimizer or backward pass, so a process that does not train is left
alone.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bitproof.audit.capture import internals, losses
from bitproof.audit.capture.extensions import replaced
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.history import History
from bitproof.audit.capture.laws import replay
from bitproof.audit.capture.laws.blanks import Emptied
from bitproof.audit.capture.laws.modes import Autocast
from bitproof.audit.capture.loads import Loads
from bitproof.audit.capture.passes import Request
from bitproof.audit.capture.recorder import Recorder, Sink
from bitproof.audit.capture.stacks import accelerate, deepspeed, megatron
from bitproof.audit.imports import after_import

_PLANNER = "torch.distributed.checkpoint.default_planner"
Places = Sequence[tuple[Any, str]]  # the owners of one function, and its name in each
# It takes a call's arguments, and may return what to do with the call's result.
Before = Callable[..., Callable[[Any], object] | None]


# dynamo keeps compiled code, so that must find whichever audit is running when it is called.
_compiled: list[Callable[..., Callable[[Any], object] | None]] = []


def _with_graph(graph: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        waiting = [then for listener in _compiled if (then := listener(graph, args))]
        result = None
        try:
            result = function(*args)
        finally:
            for then in waiting:
                then(result)
        return result

    return internals.never_unwrapped(call)


class Attachment:
    def __init__(self, guard: Guard, open_sink: Callable[[], Sink]) -> None:
        """`open_sink` is called when this process begins to train."""
        self.recorder: Recorder | None = None
        self._guard = guard
        self._open_sink = open_sink
        self._history = History()
        self._loads = Loads()
        self._emptied = Emptied(guard)
        self._patches = ExitStack()

    def attach(self) -> None:
        internals.require("torch")
        self._watch_building()
        self._watch_training()
        self._watch_compiling()
        self._watch_cuda_graphs()
        self._watch_stacks()
        self._watch_loading()

    def start(self) -> Recorder:
        if self.recorder is None:
            sink = self._open_sink()
            self.recorder = Recorder(sink, self._guard, self._history, self._loads, self._emptied)
            self.recorder.begin()
        return self.recorder

    def detach(self) -> None:
        with self._patches:
            self._emptied.take()
            if self.recorder:
                self.recorder.stop()

    def forked(self) -> None:
        """A data loader's worker is not audited. A child that trains starts anew."""
        if self.recorder:
            self.recorder.abandon()
            self.recorder = None

    def _on_import(self, module: str, watch: Callable[[], None]) -> None:
        """A module is imported once, and that may be while dynamo traces."""
        self._patches.callback(after_import(module, functools.partial(self._guard.always, watch)))

    def _replace(self, places: Places, make: Callable[[Any], Callable[..., Any]]) -> None:
        """The wrapper takes the original's name and place, so it pickles as that did."""
        original = getattr(*places[0])
        wrapper = functools.wraps(original)(make(original))
        for owner, name in places:
            self._patches.enter_context(replaced(owner, name, wrapper))

    def _around(self, places: Places, before: Before) -> None:
        self._replace(places, functools.partial(self._watched, before))

    def _watched(self, before: Before, original: Any) -> Callable[..., Any]:
        """What `before` returns is called even if the original raises, and then gets None."""
        guard = self._guard

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            then, result = guard.call(before, *args, **kwargs), None
            try:
                result = original(*args, **kwargs)
            finally:
                if then:
                    guard.call(then, result)
            return result

        return wrapper

    def _after(self, places: Places, note: Callable[..., object]) -> None:
        """`note` takes the result of each call that returns, and then its arguments."""

        def make(original: Any) -> Callable[..., Any]:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not (torch.compiler.is_compiling() or internals.is_auditing()):
                    self._guard.call(note, result, *args, **kwargs)
                return result

            return wrapper

        self._replace(places, make)

    def _watch_building(self) -> None:
        def note(method: Callable[..., None], *args: Any) -> None:
            if not torch.compiler.is_compiling() and not (self.recorder and self.recorder.step > 1):
                self._guard.call(method, *args)

        for register, method in (
            (modules.register_module_parameter_registration_hook, self._history.parameter_set),
            (modules.register_module_module_registration_hook, self._history.module_set),
        ):
            self._patches.enter_context(register(functools.partial(note, method)))
        self._after(
            [(nn.Module, "to_empty")], lambda model, *a, **k: note(self._emptied.emptied, model)
        )

    def _watch_training(self) -> None:
        guard = self._guard

        def backward(
            tensors: Any,
            grad_tensors: Any,
            keep_graph: bool,
            create_graph: bool,
            inputs: Any = (),
            allow_unreachable: bool = False,
            accumulate_grad: bool = False,
            **others: Any,
        ) -> Any:
            keeps = keep_graph and not create_graph
            request = Request(
                tensors, grad_tensors, inputs or (), accumulate_grad, keeps, create_graph
            )
            if self.recorder is None and not request.accumulates:
                return None
            return self.start().backward(request)

        def scaled(result: object, scaler: Any, *args: Any, **kwargs: Any) -> None:
            if scaler.is_enabled():
                losses.mark_scaled(result)

        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if internals.is_auditing():  # it is a twin
                return None
            return guard.call(lambda: self.start().before_step(optimizer, args, kwargs))

        def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if not internals.is_auditing():
                guard.call(lambda: self.start().after_step(optimizer))

        def made(_: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            self.start().register(optimizer, fresh=True)

        self._patches.enter_context(internals.routing_apply())
        self._after([(Optimizer, "__init__")], made)
        self._after([(torch.amp.GradScaler, "scale")], scaled)
        run = self._watched(backward, getattr(*internals.ENGINE).run_backward)
        engine = internals.engine_with(internals.eager(run, recursive=False))
        self._patches.enter_context(replaced(*internals.ENGINE, engine))
        self._replace(internals.CLIPPING, self._clipping)
        self._patches.enter_context(register_optimizer_step_pre_hook(internals.eager(before_step)))
        self._patches.enter_context(register_optimizer_step_post_hook(internals.eager(after_step)))

    def _watch_compiling(self) -> None:
        module, kind, method = internals.COMPILER

        def compiling(original: Any) -> Callable[..., Any]:
            def wrapper(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
                kept = None if output.export else replay.captured(graph)
                function = original(output, graph, *args, **kwargs)
                return function if kept is None else _with_graph(kept, function)

            return wrapper

        def calling(graph: Any, args: Any) -> Callable[[Any], object] | None:
            if not (self.recorder and self.recorder.active):
                return None
            given = graph, args, Autocast.now()
            previewed = self._guard.outside(self.recorder.preview, *given)
            compared = self._guard.call(self.recorder.compiled, *given)
            waiting = list(filter(None, (previewed, compared)))
            return lambda result: [self._guard.call(then, result) for then in waiting]

        _compiled.append(calling)
        self._patches.callback(_compiled.remove, calling)

        def watch() -> None:
            internals.require("torch.compile")
            self._replace([(getattr(sys.modules[module], kind), method)], compiling)

        self._on_import(module, watch)

    def _watch_cuda_graphs(self) -> None:
        module, name = internals.GRAPH_POOL

        def capturing(*args: Any, **kwargs: Any) -> None:
            if self.recorder:
                self.recorder.capturing()

        def replaying(*args: Any) -> None:
            if self.recorder:
                self.recorder.replaying()

        def pooling(original: Any) -> Callable[..., Any]:
            @contextmanager
            def wrapper(*args: Any, **kwargs: Any) -> Iterator[Any]:
                self._guard.call(replaying)
                with internals.in_graph_pool(), original(*args, **kwargs) as entered:
                    yield entered

            return wrapper

        def watch() -> None:
            internals.require("Inductor")
            self._replace([(sys.modules[module], name)], pooling)

        self._around([(torch.cuda.CUDAGraph, "capture_begin")], capturing)
        self._around([(torch.cuda.CUDAGraph, "replay")], replaying)
        self._on_import(module, watch)

    def _clipping(self, original: Any) -> Callable[..., Any]:
        def clipping(tensors: Any, max_norm: Any, total_norm: Any = None, *a: Any, **k: Any) -> Any:
            return self.recorder and self.recorder.clipping(tensors, max_norm, total_norm)

        watched = self._watched(clipping, original)

        def wrapper(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            return watched(tensors, *args, **kwargs)

        return wrapper

    def _watch_stacks(self) -> None:
        """A name that a library lacks is left alone here. Its adapter says so, if it is used."""

        def step(stack: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
            return self.start().stack_step(stack.masters(owner), deepspeed.known_finding(owner))

        def watch(stack: Any) -> None:
            module = sys.modules[stack.MODULE]
            for name, method in stack.STEPS.items():
                if hasattr(kind := getattr(module, name, None), method):
                    self._around([(kind, method)], functools.partial(step, stack))
            if stack is megatron and hasattr(module, megatron.CLIPPING):
                self._replace([(module, megatron.CLIPPING)], self._clipping)

        for stack in (megatron, deepspeed):
            self._on_import(stack.MODULE, functools.partial(watch, stack))

    def _watch_loading(self) -> None:
        loads = self._loads

        def load_module(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> None:
            loads.module_loading(module, state_dict)

        def load_optimizer(_: None, optimizer: Optimizer, state_dict: Any) -> None:
            loads.optimizer_loaded(optimizer, state_dict)

        def planned(_: object, planner: Any) -> None:
            loads.shards_read(planner.metadata.state_dict_metadata, planner.state_dict)

        def suspend(*args: Any, **kwargs: Any) -> Callable[[Any], None]:
            loads.suspended = True
            return lambda _: setattr(loads, "suspended", False)

        def watch_planner() -> None:
            self._after([(sys.modules[_PLANNER].DefaultLoadPlanner, "create_local_plan")], planned)

        def watch_accelerate() -> None:
            kind, method = accelerate.RELOADS
            self._around([(getattr(sys.modules[accelerate.MODULE], kind), method)], suspend)

        for places in internals.LOADERS:
            self._after(places, lambda content, *a, **k: loads.file_read(content))
        self._around([(nn.Module, "load_state_dict")], load_module)
        self._after(
            [(Optimizer, "state_dict")], lambda state, own: loads.optimizer_saved(own, state)
        )
        self._after([(Optimizer, "load_state_dict")], load_optimizer)
        self._after(
            [(torch.amp.GradScaler, "load_state_dict")], lambda *a, **k: loads.scaler_loaded()
        )
        for name, watch in ((_PLANNER, watch_planner), (accelerate.MODULE, watch_accelerate)):
            self._on_import(name, watch)
