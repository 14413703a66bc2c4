"""Samples the gradients that reach an optimizer, and its weights and state around its step."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from bitproof.audit.capture import host, internals, masters, sampling
from bitproof.audit.capture.sampling import Part
from bitproof.audit.capture.weights import Link, Tracked, Weights
from bitproof.audit.events import (
    Array,
    Clipping,
    Event,
    Gradient,
    Gradients,
    Sample,
    State,
    Update,
    Updates,
)
from bitproof.oracle.optimizers import WEIGHT

_STOCK = {inspect.unwrap(kind.step) for kind in (torch.optim.SGD, torch.optim.Adam)}
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def will_skip(optimizer: Optimizer) -> bool:
    """Under GradScaler, a fused kernel leaves everything as it is if a gradient overflowed."""
    if (found := getattr(optimizer, "found_inf", None)) is None:
        return False
    flag = host.number(found)
    host.wait()
    return bool(flag)


def has_no_gradient(optimizer: Optimizer) -> bool:
    grads = (sampling.local(parameter.grad) for parameter in parameters_of(optimizer))
    ends = [sampling.extremes(grad) for grad in grads if grad is not None]
    host.wait()
    return not any(pair.any() for pair in ends)


class Optimizers:
    def __init__(self, emit: Callable[[Event], None], weights: Weights) -> None:
        self._emit = emit
        self._weights = weights
        self._clips: dict[int, list[Clipping]] = {}  # by the id of the clipped tensor

    def forget(self) -> None:
        self._clips.clear()

    def clipping(self, tensors: Sequence[Tensor], max_norm: Any) -> Callable[[Any], None]:
        """torch's own. Its factor is measured, since the norm may need a collective."""
        before = [sampling.sample_local(tensor.grad) for tensor in tensors]

        def clipped(_: object) -> None:
            for tensor, old in zip(tensors, before, strict=True):
                if old and (new := sampling.sample_local(tensor.grad)):
                    clip = Clipping(old, new, host.number(max_norm))
                    self._clips.setdefault(id(tensor), []).append(clip)

        return clipped

    def behind(self, optimizer: Optimizer) -> dict[int, list[Tracked]]:
        """By the id of each of its tensors: the weights that it is, or is the master of."""
        found: dict[int, list[Tracked]] = {}
        for tracked in self._weights:
            if tracked.link:
                found.setdefault(id(tracked.link.master), []).append(tracked)
        return {
            id(tensor): found.get(id(tensor)) or [self._weights.track(tensor)]
            for tensor in parameters_of(optimizer)
        }

    def link_masters(self, optimizer: Optimizer, optimized: set[int], rank: int) -> None:
        loose = {
            id(tracked.tensor): tracked
            for tracked in self._weights
            if tracked.is_pending and not (tracked.link or id(tracked.tensor) in optimized)
        }
        if not loose:
            return
        reached = {id(t.link.master if t.link else t.tensor) for t in self._weights if t.turn}
        spare = [t for t in parameters_of(optimizer) if t.grad is not None and id(t) not in reached]
        if spare:
            slots = self._weights.models.slots()
            ordered = [loose.pop(id(tensor)) for _, tensor in slots if id(tensor) in loose]
            masters.link(spare, [*ordered, *loose.values()], rank)

    def take_gradients(self, optimizer: Optimizer, label: str, *, whole: bool) -> None:
        weights = [tracked for some in self.behind(optimizer).values() for tracked in some]
        trained = [t for t in weights if t.is_pending or t.tensor.requires_grad]
        gradients = tuple(map(self._gradient, trained))
        for tensor in (*parameters_of(optimizer), *(tracked.tensor for tracked in weights)):
            self._clips.pop(id(tensor), None)
        self._emit(Gradients(label, gradients, whole, _loss_scale(optimizer)))

    def take_unoptimized(self, optimized: set[int]) -> None:
        """The weights that got gradients, and belong to no optimizer."""
        found = []
        for tracked in self._weights:
            stepped = tracked.link.master if tracked.link else tracked.tensor
            if tracked.is_pending and id(stepped) not in optimized:
                turn = self._weights.turn(tracked)
                value = sampling.sample(tracked.tensor, turn)
                found.append(Gradient(self._weights.layout(tracked), value, turn))
                tracked.taken()
        self._emit(Gradients(None, tuple(found)))

    def begin_update(
        self, optimizer: Optimizer, facts: Updates, *, own: bool
    ) -> Callable[[], None]:
        """Returns what to do after the step. `own` is false if a wrapping optimizer called it."""
        behind = self.behind(optimizer)
        endings = [
            self._begin(optimizer, group, settings, tensor, behind[id(tensor)], own=own)
            for group in optimizer.param_groups
            for settings in [_settings(group)]
            for tensor in group["params"]
        ]
        kind = type(optimizer)
        base: Literal["SGD", "Adam"] | None = None
        if isinstance(optimizer, torch.optim.SGD | torch.optim.Adam):
            base = "SGD" if isinstance(optimizer, torch.optim.SGD) else "Adam"
        facts = replace(
            facts,
            classes=tuple(own.__name__ for own in kind.__mro__[:-2]),
            base=base,
            stock=inspect.unwrap(kind.step) in _STOCK,
            hooked=internals.has_step_hooks(optimizer),
            loss_scale=_loss_scale(optimizer),
        )
        return lambda: self._emit(replace(facts, updates=tuple(end() for end in endings)))

    def _begin(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        settings: dict[str, Any],
        tensor: Tensor,
        weights: list[Tracked],
        *,
        own: bool,
    ) -> Callable[[], Update]:
        turn = self._weights.step
        part, grad = sampling.part_of(tensor), sampling.part_of(tensor.grad)
        alike = part and grad and part.own().shape == grad.own().shape and not grad.partial
        row = grad.own().busiest_row() if grad and alike else None
        name = self._weights.name(weights[0] if len(weights) == 1 else self._weights.track(tensor))
        update = Update(
            name,
            tuple(map(self._weights.layout, weights)),
            settings,
            _state(optimizer, group, tensor, turn, row),
            None,
            grad.own().sample(turn, row=row) if grad and alike else None,
            size=tensor.numel(),
            present=tensor.grad is not None,
            partial=bool(grad and grad.partial),
            reached=any(t.is_pending for t in weights) if own else tensor.grad is not None,
            trainable=tensor.requires_grad,
            on_cpu=tensor.is_cpu,
        )

        def end() -> Update:
            values = sampling.local(tensor)
            return replace(
                update,
                after=_state(optimizer, group, tensor, turn, row),
                group_has_state=any(optimizer.state.get(other) for other in group["params"]),
                extremes=None if values is None else sampling.extremes(values),
                left=tuple(sampling.sample_local(tracked.tensor.grad) for tracked in weights),
            )

        return end

    def _gradient(self, tracked: Tracked) -> Gradient:
        weight, turn = self._weights.layout(tracked), self._weights.turn(tracked)
        link = tracked.link or Link(tracked.tensor)
        part = link.part(link.master.grad, weight.shape)
        own, master = sampling.part_of(tracked.tensor), link.part(link.master, weight.shape)
        clipped = next((t for t in (link.master, tracked.tensor) if id(t) in self._clips), None)
        tracked.taken()
        return Gradient(
            weight,
            own.sample(turn, sketch=True) if own else None,
            turn,
            master.sample(turn) if master and tracked.link else None,
            present=link.master.grad is not None,
            gradient=part.sample(turn, sketch=True) if part else None,
            partial=bool(part and part.partial),
            totals=part.totals() if part and link.offset is None else None,
            smallest=max(_smallest(tensor) for tensor in (tracked.tensor, link.master)),
            clips=() if clipped is None else tuple(self._clips[id(clipped)]),
            after_clips=None if clipped is None else sampling.sample_local(clipped.grad),
        )


def _loss_scale(optimizer: Optimizer) -> Array | None:
    """Under GradScaler, a fused kernel takes the loss scale out by itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return None if scale is None else host.number(scale)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value[:2]))
        if isinstance(value, Tensor):
            return host.number(value) if sampling.has_memory(value) and value.numel() == 1 else None
        return value if isinstance(value, int | float) or hasattr(value, "__float__") else None

    return {name: plain(value) for name, value in group.items() if name != "params"}


def _state(
    optimizer: Optimizer, group: dict[str, Any], tensor: Tensor, turn: int, row: Tensor | None
) -> State | None:
    if (weight := sampling.part_of(tensor)) is None:
        return None
    state = optimizer.state.get(tensor)
    state = state if isinstance(state, dict) else {}
    parts: dict[str, Part | None] = {name: sampling.part_of(state.get(name)) for name in _MOMENTS}
    samples: dict[str, Sample] = {
        name: part.own().sample(turn, row=row)
        for name, part in (parts | {WEIGHT: weight}).items()
        if part and part.own().shape == weight.own().shape and not part.partial
    }
    count = state.get("step", group.get("step"))
    is_tensor = isinstance(count, Tensor) and sampling.has_memory(count) and count.numel() == 1
    known = is_tensor or isinstance(count, int | float)
    return State(samples, host.number(count) if known else None, bool(state))


def _smallest(tensor: Tensor) -> float:
    info = torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float32)
    return info.smallest_normal * info.eps
