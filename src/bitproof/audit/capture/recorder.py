"""Counts the steps of one process that trains, and turns the chosen ones into events.

A step ends once every optimizer in use has stepped, and a stack's own step has returned. Backward
passes before the first optimizer step all belong to step 1.
"""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from bitproof.audit.capture import internals, optimizers, sampling
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.history import History
from bitproof.audit.capture.laws.blanks import Emptied
from bitproof.audit.capture.laws.modes import Autocast
from bitproof.audit.capture.loads import Loads
from bitproof.audit.capture.models import Models
from bitproof.audit.capture.optimizers import Optimizers, parameters_of
from bitproof.audit.capture.passes import Request
from bitproof.audit.capture.stacks import Masters, UnrecognisedError
from bitproof.audit.capture.stacks.deepspeed import shape_of
from bitproof.audit.capture.states import gradient_of
from bitproof.audit.capture.watcher import Watcher
from bitproof.audit.capture.weights import Tracked, Weights
from bitproof.audit.events import (
    Array,
    Event,
    Hidden,
    Idle,
    Joined,
    Noticed,
    PassesDropped,
    StepBegan,
    StepEnded,
    Unread,
    Updates,
)

_OVERTIME = 10  # steps for which the audit waits for an optimizer that has not stepped yet
# Passes after which it stops watching until a step comes, with no optimizer and with one.
_PATIENCE = {False: 16, True: 2048}

_REPLAYED = (
    "a step replays a CUDA graph, and nothing inside that can be seen. Turn graphs off for the "
    "audit: --training.disable_cuda_graphs in torchtitan, --cuda-graph-impl none in Megatron, or "
    "a mode of torch.compile other than reduce-overhead and max-autotune"
)


class Sink(Protocol):
    """Where a recorder's events go, and what decides which steps it watches."""

    is_full: bool  # the level of the audit

    def emit(self, event: Event) -> None: ...

    def judges(self, step: int) -> bool: ...

    def has_steps_after(self, step: int) -> bool: ...

    def paused(self, step: int) -> None:
        """No more events come for now. `step` is the last one that has ended."""

    def drain(self) -> None:
        """Return once all events so far have been read."""


@dataclass(eq=False)
class _KnownOptimizer:
    """One optimizer."""

    reference: "weakref.ref[Optimizer]"
    fresh: bool  # it was made under watch, and has taken no real step
    label: str = ""
    last_step: int = 0  # in which it stepped, or 0
    depth: int = 0  # a subclass's step may call that of its base
    counts: bool = True  # its current step is a real one
    begun: bool = False
    end: Callable[[bool], None] | None = None  # samples its current step
    wraps: bool = False  # its current step has called that of another optimizer
    scale: Array | None = None  # the loss scale that its current step takes out
    stack_step: "_StackStep | None" = None  # in which it last stepped
    # Of its last step that was watched: the backward passes so far, and its weights.
    passes: int = 0
    stepped: set[Tracked] = field(default_factory=set)
    has_state: bool = False
    idle: Idle | None = None  # kept here, since the optimizer may be gone when the run ends


@dataclass(eq=False)
class _StackStep:
    """The step of a training stack, which may call several optimizers, and each several times."""

    finding: str | None  # that this stack is known to have
    label: str = ""  # of its first optimizer. Their gradients are all scaled alike


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stepping: list[_KnownOptimizer] = []
        self.in_closure = False


class Recorder:
    def __init__(
        self, sink: Sink, guard: Guard, history: History, loads: Loads, emptied: Emptied
    ) -> None:
        self.step = 1
        self.active = False
        self._sink = sink
        self._emit = sink.emit
        self._guard = guard
        self._history: History | None = history
        self._loads = loads
        self._weights = Weights(Models())
        self._watcher = Watcher(
            self._emit, guard, self._weights, self._join, emptied, full=sink.is_full
        )
        self._optimizers = Optimizers(self._emit, self._weights, full=sink.is_full)
        self._known: list[_KnownOptimizer] = []
        self._kinds: Counter[str] = Counter()
        self._thread = _Thread()
        self._rank: int | None = None
        self._passes = 0
        self._passes_at_step = 0  # when the last step ended
        self._watched_from = 1  # the first step all of whose passes were watched, in a row
        self._overtime = 0
        self._stack_step: _StackStep | None = None  # that is running

    def begin(self) -> None:
        self._emit(StepBegan(self.step, follows=False, watched=self._sink.judges(self.step)))
        self._watch(self._sink.judges(self.step))

    def finish(self) -> None:
        """The run has ended."""
        if self._loads.pending:
            self._emit(self._loads.settle(self.step, None))
        if self.active:
            self._close_step(complete=bool(self._stepped(self.step)))
            self._report_idle()

    def stop(self) -> None:
        self.active = False
        self._watcher.stop(for_good=True)
        self._weights.forget()

    def abandon(self) -> None:
        """Watch nothing more, and touch nothing of torch's. Any thread may call it."""
        self.active = self._watcher.tracer.active = False

    def register(self, optimizer: Optimizer, *, fresh: bool) -> _KnownOptimizer:
        known = next((own for own in self._known if own.reference() is optimizer), None)
        if known is None:
            recent = self.step - 1
            self._known = [k for k in self._known if k.reference() or k.last_step >= max(recent, 1)]
            self._known.append(known := _KnownOptimizer(weakref.ref(optimizer), fresh))
            if not self.active and self._sink.judges(self.step):  # it had run out of patience
                self._passes_at_step = self._passes
                self._watch(True)
        return known

    def backward(self, request: Request) -> Callable[[Any], None] | None:
        """Returns what to do once the pass has ended."""
        outermost = not internals.in_backward()
        self._passes += outermost and not request.starts_inside
        if outermost and not self._thread.in_closure:
            self._thread.stepping.clear()  # a step that raised never ended
            self._watcher.stepping = False
        if not self.active:
            return None
        if outermost:
            self._join()
            self._weights.release_dead()
            self._watcher.finite.flush()
        end = self._watcher.passes.begin(request, self._optimized(), trial=not self._known)
        if not outermost:
            return None

        def ended(result: Any) -> None:
            self._watcher.finite.flush()
            if end:
                end(result)
            self._watcher.pass_ended()
            if self.active and self._passes - self._passes_at_step >= _PATIENCE[bool(self._known)]:
                self._close_step(complete=False)
                self._watch(False)
                self._sink.paused(self.step - 1)

        return ended

    def clipping(
        self, tensors: Sequence[Tensor], max_norm: Any, total: Any
    ) -> Callable[[Any], None] | None:
        if not self.active:
            return None
        if all(gradient_of(tensor) is None for tensor in tensors):
            self._emit(Noticed("clipping-nothing"))
        elif self._stepped(self.step - 1) and self._passes == self._passes_at_step:
            self._emit(Noticed("clipping-late"))
            return None
        return self._optimizers.clipping(tensors, max_norm, total)

    def preview(self, graph: Any, args: Any, autocast: Autocast) -> Callable[[Any], None] | None:
        """Compiled code is about to be called. Unlike all other methods, this runs unguarded."""
        return self._watcher.laws.preview.run(graph, args, autocast)

    def compiled(self, graph: Any, args: Any, autocast: Autocast) -> Callable[[Any], None] | None:
        """Compiled code is called. `graph` is what dynamo captured of it."""
        self._watcher.laws.applications.compiling()
        return self._watcher.laws.compiled.calling(graph, args, autocast)

    def replaying(self) -> None:
        if self.active:
            self._emit(Hidden("CUDA graph", _REPLAYED))

    def capturing(self) -> None:
        """While a CUDA graph is captured, no thread may wait for the device."""
        self._sink.drain()

    def stack_step(self, masters: Masters, finding: str | None) -> Callable[[Any], None] | None:
        """A training stack begins its own step. Returns what to do once that has ended."""
        if self._stack_step:
            return None
        self._stack_step = _StackStep(finding)
        try:
            if self.active:
                self._optimizers.declare_masters(list(masters))
        except UnrecognisedError as error:
            self._weights.models.unrecognised[error.package] = str(error)

        def ended(_: Any) -> None:
            self._stack_step = None
            if self.active and self._stepped(self.step):
                self._optimizers.take_elsewhere()
            if self._stepped(self.step) and not any(map(self._is_expected, self._known)):
                self._end_step()

        return ended

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Returns other arguments for the step, if it has a closure that must be watched."""
        if not (self.active or self._loads.pending or self._sink.has_steps_after(self.step)):
            self.step += not self._thread.stepping  # from here on, it only dates what is loaded
            return None
        known = self.register(optimizer, fresh=False)
        stepping = self._thread.stepping
        if known in stepping:
            known.depth += 1
            return None
        goes_on = self._stack_step and known.stack_step is self._stack_step
        known.stack_step = self._stack_step
        for outer in stepping:
            outer.wraps = True
        if not (stepping or goes_on):
            if known.last_step == self.step:
                self._end_step()  # some optimizer that was expected has not stepped
            elif self.active:
                self._check_overlap(optimizer, known)
        stepping.append(known)
        known.begun, known.counts, known.depth, known.end = False, True, 0, None
        known.wraps = False
        known.scale = optimizers.loss_scale(optimizer, kwargs) if self.active else None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin_update(optimizer, known)
            return None
        watched = self._watching(closure, optimizer, known)
        if "closure" in kwargs:
            return args, kwargs | {"closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def after_step(self, optimizer: Optimizer) -> None:
        known = self.register(optimizer, fresh=False)
        stepping = self._thread.stepping
        if known.depth or known not in stepping:
            known.depth = max(known.depth - 1, 0)
            return
        del stepping[stepping.index(known) :]
        self._watcher.stepping = bool(stepping)
        if not known.counts:
            return
        if self.active and known.end:
            known.end(known.wraps)
            known.stepped = {
                t for some in self._optimizers.behind(optimizer).values() for t in some
            }
            known.passes, known.has_state = self._passes, bool(optimizer.state)
        known.end, known.fresh, known.last_step = None, False, self.step
        if not (stepping or self._stack_step) and not any(map(self._is_expected, self._known)):
            self._end_step()

    def _is_expected(self, known: _KnownOptimizer) -> bool:
        """Whether it has yet to take this step. A notebook may hold optimizers of earlier runs."""
        if (optimizer := known.reference()) is None or known.last_step != self.step - 1:
            return False
        in_use = known.last_step or known.fresh
        return bool(in_use) or any(p.grad is not None for p in parameters_of(optimizer))

    def _watching(
        self, closure: Callable[..., Any], optimizer: Optimizer, known: _KnownOptimizer
    ) -> Any:
        """The gradients exist only once the closure has run."""
        thread = self._thread

        def ran() -> None:
            if not known.begun:
                self._begin_update(optimizer, known)
            elif self.active:
                self._emit(Unread("update", known.label, "it runs its closure again in a step"))
                self._emit(PassesDropped())
                for tracked in self._weights:
                    tracked.taken()

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._watcher.stepping = False
            before, thread.in_closure = thread.in_closure, True
            try:
                loss = closure(*args, **kwargs)
            finally:
                thread.in_closure = before
            self._guard.hook(ran)()
            return loss

        return watched

    def _begin_update(self, optimizer: Optimizer, known: _KnownOptimizer) -> None:
        known.begun = True
        # A step on zeros that no backward pass made only allocates the optimizer's state.
        is_dummy = not (self._passes or known.last_step) and optimizers.has_no_gradient(optimizer)
        known.counts = not (is_dummy or optimizers.will_skip(optimizer))
        if not known.counts:
            return
        if not known.label:
            kind = type(optimizer).__name__
            self._kinds[kind] += 1
            known.label = kind + (str(self._kinds[kind]) if self._kinds[kind] > 1 else "")
        loaded = self._loads.settle(self.step, optimizer) if self._loads.pending else None
        if loaded:
            self._join()
            self._emit(loaded)
        if not self.active:
            if loaded:
                self._sink.paused(0)
            return
        self._join()
        self._watcher.stepping = True
        self._watcher.finite.flush()
        if not all(map(self._weights.knows, parameters_of(optimizer))):
            self._weights.models.search()
        for package, reason in self._weights.models.unrecognised.items():
            self._emit(Hidden(package, reason))
        if outermost := len(self._thread.stepping) == 1:
            self._optimizers.take_elsewhere()
            self._optimizers.link_masters(optimizer, self._optimized(), self._rank or 0)
            history, self._history = self._history, None
            for event in history.events(self._weights) if history and self.step == 1 else ():
                self._emit(event)
        stack = self._stack_step or _StackStep(None)
        facts = Updates(
            known.label, (), (), first=known.fresh, finding=stack.finding, loss_scale=known.scale
        )
        if loaded:
            has_state = any(own.given for own in loaded.optimizers)
            facts = replace(facts, loaded=has_state, weights_loaded=bool(loaded.weights))
        known.end = self._optimizers.begin_update(optimizer, facts, own=outermost)
        if outermost:
            whole = known.last_step + 1 >= self._watched_from
            stack.label = stack.label or known.label
            self._optimizers.take_gradients(optimizer, stack.label, known.scale, whole=whole)

    def _stepped(self, step: int) -> list[_KnownOptimizer]:
        return [known for known in self._known if known.last_step == step > 0]

    def _check_overlap(self, optimizer: Optimizer, known: _KnownOptimizer) -> None:
        """Another optimizer may have stepped some of these parameters, in this step or the last."""
        others = [k for k in self._stepped(self.step) + self._stepped(self.step - 1) if k != known]
        own = {id(p) for p in parameters_of(optimizer) if p.grad is not None} if others else set()
        for other in others:
            names = [self._weights.name(t) for t in other.stepped if id(t.tensor) in own]
            if not names:
                continue
            if other.passes == self._passes and other.last_step == self.step:
                self._emit(Noticed("two-optimizers", min(names)))
                continue
            if other.has_state and not (optimizer.state or known.last_step):
                self._emit(Noticed("new-optimizer", min(names)))
            if other.last_step == self.step:
                self._end_step()

    def _end_step(self) -> None:
        ended, was_active = self.step, self.active
        watched = self._sink.judges(ended + 1)
        if was_active:
            self._close_step(complete=True)
            self._watcher.laws.stepped()
            self._overtime = 0 if watched else self._overtime + 1
            watched |= bool(self._idle()) and self._overtime <= _OVERTIME
            if not watched:
                self._report_idle()
        self.step += 1
        self._passes_at_step = self._passes
        if watched or was_active:
            self._emit(StepBegan(self.step, follows=was_active, watched=watched))
            self._watch(watched)
        if was_active and not watched:
            self._sink.paused(ended)

    def _close_step(self, *, complete: bool) -> None:
        self._optimizers.take_unoptimized(self._optimized())
        self._optimizers.forget()
        self._watcher.flush()
        models = self._weights.models
        precisions = {}
        for slot, tensor in models.slots():
            if slot.place.model.prefix is not None and not torch.nn.parameter.is_lazy(tensor):
                gathered = slot.gathered()
                dtype = tensor.dtype if gathered is None else gathered.dtype
                size = math.prod(shape_of(tensor))
                precisions[models.slot_name(slot)] = sampling.element_of(dtype), size
                self._watcher.devices.add(tensor.device)
        devices = sorted(str(d) for d in self._watcher.devices if d.type != "meta")
        used = [name for name in devices if name != "cpu"] or devices or [""]
        self._emit(StepEnded(used[0], precisions, complete))

    def _idle(self) -> list[Idle]:
        """The optimizers that have gradients waiting, and have taken no watched step."""
        for known in self._known:
            if known.last_step >= self._watched_from:
                known.idle = None
            elif (optimizer := known.reference()) is not None:
                held = {id(tensor) for tensor in parameters_of(optimizer)}
                waiting = (t for t in self._weights if t.is_pending and id(t.tensor) in held)
                known.idle = Idle(
                    type(optimizer).__name__, tuple(map(self._weights.layout, waiting))
                )
        found = [known.idle for known in self._known if known.idle]
        stepped = {t for known in self._known for t in known.stepped}
        names = {self._weights.name(tracked) for tracked in stepped} if found else set()
        return [idle for idle in found if any(w.name not in names for w in idle.weights)]

    def _report_idle(self) -> None:
        for idle in self._idle():
            self._emit(idle)

    def _watch(self, active: bool) -> None:
        self._weights.step = self.step
        if active:
            self._weights.models.new_step()
            self._watcher.new_step(self.step)
        if active and not self.active:
            self._watched_from = self.step
            self._watcher.start()
        elif self.active and not active:
            self._watcher.stop(for_good=False)
            self._weights.forget()
            for known in self._known:
                known.stepped = set()
        self.active = active

    def _optimized(self) -> set[int]:
        live = (known.reference() for known in self._known)
        return {id(tensor) for own in live if own is not None for tensor in parameters_of(own)}

    def _join(self) -> None:
        if self._rank is not None or not (dist.is_available() and dist.is_initialized()):
            return
        if dist.get_backend() != "fake" and dist.get_world_size() > 1:
            self._rank = dist.get_rank()
            self._emit(Joined(self._rank, dist.get_world_size()))
