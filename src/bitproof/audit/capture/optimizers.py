"""Samples the gradients that reach an optimizer, and its weights and state around its step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from bitproof.audit.capture import host, internals, masters, sampling, states
from bitproof.audit.capture.laws import rules
from bitproof.audit.capture.stacks import Masters, dtensor, megatron
from bitproof.audit.capture.states import gradient_of
from bitproof.audit.capture.weights import Link, Tracked, Weights, values_of
from bitproof.audit.events import (
    Array,
    Clipping,
    Event,
    Gradient,
    Gradients,
    Update,
    Updates,
)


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
    grads = (sampling.local(gradient_of(parameter)) for parameter in parameters_of(optimizer))
    ends = [sampling.extremes(grad) for grad in grads if grad is not None]
    host.wait()
    return not any(pair.any() for pair in ends)


class Optimizers:
    def __init__(self, emit: Callable[[Event], None], weights: Weights, *, full: bool) -> None:
        self._emit = emit
        self._full = full
        self._weights = weights
        self._clips: dict[int, list[Clipping]] = {}  # by the id of the clipped tensor
        self._declared: dict[Tracked, None] = {}  # by the stack whose step is running

    def forget(self) -> None:
        self._clips.clear()

    def clipping(
        self, tensors: Sequence[Tensor], max_norm: Any, total: Any
    ) -> Callable[[Any], None]:
        """torch's own, or Megatron's. Its factor is measured: the norm may need a collective."""
        grads = [gradient_of(tensor) for tensor in tensors]
        before = list(map(sampling.sample_local, grads))
        is_known = self._full and (
            not isinstance(total, Tensor) or sampling.local(total) is not None
        )
        is_known = is_known and total is not None and not dtensor.is_pending(total)
        norms = [_norms(grad) if is_known else None for grad in grads]
        count = sum(grad is not None for grad in grads)
        given = (
            host.number(sampling.local(total) if isinstance(total, Tensor) else total)
            if is_known
            else None
        )

        def clipped(_: object) -> None:
            for tensor, old, sums in zip(tensors, before, norms, strict=True):
                if old and (new := sampling.sample_local(gradient_of(tensor))):
                    clip = Clipping(old, new, host.number(max_norm), given, sums, count=count)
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

    def declare_masters(self, declared: Masters) -> None:
        for weight, master, span in declared:
            if not self._weights.knows(weight):
                self._weights.models.search()
            tracked = self._weights.track(weight)
            tracked.link = None if master is None else Link(master, span, "declared")
            tracked.elsewhere = master is None
            self._declared[tracked] = None

    def take_elsewhere(self) -> None:
        """The weights of a stack's step that only other ranks step, before they send new values."""
        declared, self._declared = self._declared, {}
        self._take([t for t in declared if t.elsewhere and t.is_pending])

    def link_masters(self, optimizer: Optimizer, optimized: set[int], rank: int) -> None:
        loose = {
            id(tracked.tensor): tracked
            for tracked in self._weights
            if tracked.is_pending
            and not (tracked.link or tracked.elsewhere or id(tracked.tensor) in optimized)
        }
        if not loose:
            return
        reached = {id(t.link.master if t.link else t.tensor) for t in self._weights if t.turn}
        spare = [t for t in parameters_of(optimizer) if t.grad is not None and id(t) not in reached]
        declared = {id(t.link.master) for t in self._weights if t.link and t.is_declared}
        spare = [tensor for tensor in spare if id(tensor) not in declared]
        if spare:
            slots = self._weights.models.slots()
            ordered = [loose.pop(id(tensor)) for _, tensor in slots if id(tensor) in loose]
            masters.link(spare, [*ordered, *loose.values()], rank)

    def take_gradients(
        self, optimizer: Optimizer, label: str, scale: Array | None, *, whole: bool
    ) -> None:
        weights = [tracked for some in self.behind(optimizer).values() for tracked in some]
        trained = [t for t in weights if t.is_pending or t.tensor.requires_grad]
        gradients = tuple(self._gradient(optimizer, tracked) for tracked in trained)
        for tensor in (*parameters_of(optimizer), *(tracked.tensor for tracked in weights)):
            self._clips.pop(id(tensor), None)
        self._emit(Gradients(label, gradients, whole, scale))

    def take_unoptimized(self, optimized: set[int]) -> None:
        """The weights that got gradients, and belong to no optimizer."""
        stepped = ((t, t.link.master if t.link else t.tensor) for t in self._weights)
        loose = (t for t, tensor in stepped if id(tensor) not in optimized)
        self._take([t for t in loose if t.is_pending and not t.is_declared])

    def _take(self, weights: list[Tracked]) -> None:
        found = []
        for tracked in weights:
            turn, part = self._weights.turn(tracked), values_of(tracked.tensor)[0]
            value = part.sample(turn) if part and not part.partial else None
            found.append(Gradient(self._weights.layout(tracked), value, turn))
            tracked.taken()
        self._emit(Gradients(None, tuple(found)))

    def begin_update(
        self, optimizer: Optimizer, facts: Updates, *, own: bool
    ) -> Callable[[bool], None]:
        """Returns what to do after the step, given whether it has stepped another optimizer.

        `own` is false if a wrapping optimizer called this one.
        """
        behind = self.behind(optimizer)
        endings = [
            self._begin(optimizer, group, settings, tracked, own=own)
            for group in optimizer.param_groups
            for settings in [states.settings_of(optimizer, group)]
            for tensor in group["params"]
            for tracked in behind[id(tensor)]
        ]
        facts = replace(
            facts,
            classes=tuple(own.__name__ for own in type(optimizer).__mro__[:-2]),
            base=states.base_of(optimizer),
            stock=states.is_stock(optimizer),
            hooked=internals.has_step_hooks(optimizer),
        )

        names = {key: self._weights.name(some[0]) for key, some in behind.items()}
        whole = rules.watch(optimizer, facts, names, self._weights.step) if own else None

        def end(wraps: bool) -> None:
            self._emit(replace(facts, updates=tuple(own() for own in endings), wraps=wraps))
            for event in whole(wraps) if whole else ():
                self._emit(event)

        return end

    def _begin(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        settings: dict[str, Any],
        tracked: Tracked,
        *,
        own: bool,
    ) -> Callable[[], Update]:
        turn, link = self._weights.step, tracked.link or Link(tracked.tensor)
        tensor, gradient = link.master, gradient_of(link.master)
        part, grad = states.own_part(tensor, link), states.own_part(gradient, link)
        alike = part and grad and part.shape == grad.shape and not grad.partial
        row = grad.busiest_row() if grad and alike else None
        update = Update(
            self._weights.layout(tracked),
            settings,
            states.state_of(optimizer, group, link, turn, row),
            None,
            grad.sample(turn, row=row) if grad and alike else None,
            size=link.span.size if link.span else tensor.numel(),
            present=gradient is not None,
            partial=bool(grad and grad.partial),
            reached=tracked.is_pending if own else gradient is not None,
            trainable=tracked.tensor.requires_grad,
            on_cpu=tensor.is_cpu,
        )

        def end() -> Update:
            values = sampling.local(tensor)
            return replace(
                update,
                after=states.state_of(optimizer, group, link, turn, row),
                group_has_state=any(optimizer.state.get(other) for other in group["params"]),
                extremes=None if values is None else sampling.extremes(link.cut(values)),
                left=sampling.sample_local(megatron.accumulator(tracked.tensor)),
            )

        return end

    def _gradient(self, optimizer: Optimizer, tracked: Tracked) -> Gradient:
        weight, turn = self._weights.layout(tracked), self._weights.turn(tracked)
        link = tracked.link or Link(tracked.tensor)
        gradient, kept = gradient_of(link.master), states.master_of(optimizer, link.master)
        part, own = link.part(gradient, weight.shape), values_of(tracked.tensor)[0]
        master = link.part(link.master if kept is None and tracked.link else kept, weight.shape)
        clipped = next((t for t in (link.master, tracked.tensor) if id(t) in self._clips), None)
        tracked.taken()
        return Gradient(
            weight,
            own.sample(turn, sketch=True) if own else None,
            turn,
            master.sample(turn) if master else None,
            present=gradient is not None,
            gradient=part.sample(turn, sketch=True) if part else None,
            partial=bool(part and part.partial),
            totals=part.totals() if part and link.span is None else None,
            smallest=max(_smallest(tensor) for tensor in (tracked.tensor, link.master)),
            clips=() if clipped is None else tuple(self._clips[id(clipped)]),
            after_clips=None if clipped is None else sampling.sample_local(gradient_of(clipped)),
        )


def loss_scale(optimizer: Optimizer, keywords: dict[str, Any]) -> Array | None:
    """A fused kernel may take it out by itself: under GradScaler, or in DeepSpeed's CPU Adam."""
    scale = keywords.get("grad_scale", getattr(optimizer, "grad_scale", None))
    return host.number(scale) if isinstance(scale, Tensor | float) else None


def _norms(gradient: Tensor | None) -> Array | None:
    if (part := sampling.part_of(gradient)) is None or part.partial:
        return None
    if not part.values.numel():
        return np.zeros(3)
    wide = torch.promote_types(part.values.dtype, torch.float32)
    one, two, most = (
        torch.linalg.vector_norm(part.values, p, dtype=wide) for p in (1, 2, torch.inf)
    )
    return host.download(torch.stack([one, two.square(), most]))


def _smallest(tensor: Tensor) -> float:
    info = torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float32)
    return info.smallest_normal * info.eps
