"""Puts together what this rank saw of each parameter in one step, for the first rank to judge."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from bitproof.audit.masters import Link, find_links
from bitproof.audit.models import Models
from bitproof.audit.passes import Passes, Trace, ratio
from bitproof.audit.sampling import Array, is_dtensor, sample, sample_local
from bitproof.audit.updates import gradient_scale
from bitproof.judge.copies import Clip, Copy, RankStep
from bitproof.judge.ledger import Ledger


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Steps:
    def __init__(self, ledger: Ledger, models: Models, passes: Passes) -> None:
        self.ledger = ledger
        self.models = models
        self.passes = passes
        self.step = RankStep({})
        self._links: dict[int, list[Link]] = {}  # by the id of the master
        self._previous: dict[int, Array | None] = {}
        self._unnamed: dict[int, str] = {}
        self._numbers = count()

    def forget(self) -> None:
        for kept in (self._links, self._previous):
            kept.clear()

    def release(self, ids: set[int]) -> None:
        for kept in (self._links, self._previous, self._unnamed, self.passes.left):
            for key in ids & kept.keys():
                del kept[key]

    def name(self, tensor: Tensor) -> str:
        links = self._links.get(id(tensor), ())
        if slot := self.models.slot_of(links[0].parameter if len(links) == 1 else tensor):
            return self.models.slot_name(slot)
        key = id(links[0].parameter if len(links) == 1 else tensor)
        if key not in self._unnamed:
            self._unnamed[key] = f"parameter{next(self._numbers)}"
        return self._unnamed[key]

    def reached(self, tensor: Tensor) -> bool:
        """Whether a backward pass made a gradient for this tensor of an optimizer."""
        return id(tensor) in self.passes.traces or id(tensor) in self._links

    def link(self, optimizer: Optimizer) -> None:
        """Find the parameters behind the optimizer's master weights."""
        masters = [
            tensor
            for tensor in parameters_of(optimizer)
            if not self.reached(tensor) and tensor.grad is not None and self.passes.follows_all
        ]
        taken = self._held()
        loose = {key: t for key, t in self.passes.traces.items() if key not in taken and t.terms}
        if masters and loose:
            ordered = [loose.pop(id(t)) for _, t in self.models.slots() if id(t) in loose]
            for link in find_links(masters, [*ordered, *loose.values()], self.ledger.rank or 0):
                self._links.setdefault(id(link.master), []).append(link)

    def take(self, optimizer: Optimizer, label: str, *, whole: bool) -> None:
        """Note the gradients that reach the optimizer. Without `whole`, some passes were missed."""
        found = [
            (link, self.passes.traces.pop(id(link.parameter), Trace(link.parameter)))
            for tensor in parameters_of(optimizer)
            if self.passes.follows(tensor)
            for link in self._links.get(id(tensor)) or [Link(tensor, tensor)]
        ]
        losses = dict(sorted(item for _, trace in found for item in trace.losses.items()))
        order = {number: i for i, number in enumerate(losses)}
        scale = gradient_scale(optimizer)
        clip = self._clip([link for link, _ in found], scale)
        for link, trace in found:
            if not (trace.terms or link.parameter.requires_grad):
                continue
            if (copy := self._copy(trace)) is None:
                continue
            copy.optimizer = label
            copy.losses = list(losses.values())
            copy.terms = [replace(term, backward=order[term.backward]) for term in trace.terms]
            copy.clip = self._clip([link], scale) or clip
            if link.master is not link.parameter:
                copy.master = link.sample(link.master)
            self._add_gradient(copy, link, trace, scale, whole=whole)
        self.step.idle |= all(link.master.grad is None for link, _ in found)
        self.passes.clips.clear()

    def _add_gradient(
        self, copy: Copy, link: Link, trace: Trace, scale: float, *, whole: bool
    ) -> None:
        name = self.name(link.parameter)
        grad = link.master.grad
        gradient = link.sample(link.master if grad is None else grad)
        if grad is None and gradient is not None:
            gradient = gradient * 0
        if gradient is None or trace.partial or not whole:
            self.ledger.cannot_see("gradients that are sparse, or began before the audit", name)
            copy.terms = []
            return
        if not trace.terms and np.nan_to_num(gradient).any() and self.ledger.rank is None:
            self.ledger.cannot_see("gradients that come from no backward pass", name)
        self.step.strays |= not trace.terms and bool(np.nan_to_num(gradient).any())
        if not all(loss.finite for loss in copy.losses[-1:]) or np.isinf(gradient).any():
            copy.terms = []
            return
        copy.gradient = gradient / scale
        copy.smallest = max(_smallest(t.dtype) for t in (link.parameter, link.master))
        copy.previous = self._previous.get(id(link.parameter))
        self._previous[id(link.parameter)] = copy.gradient

    def _clip(self, links: Sequence[Link], scale: float) -> Clip | None:
        """How torch clipped the first of these that has a gradient on this rank."""
        for tensor in (t for link in links for t in (link.master, link.parameter)):
            if found := self.passes.clips.get(id(tensor)):
                clip, clipped = found
                now = sample_local(tensor.grad)
                return clip if now is None else replace(clip, later=ratio(now, clipped) / scale)
        return None

    def _copy(self, trace: Trace) -> Copy | None:
        parameter = trace.parameter
        name = self.name(parameter)
        if (weight := sample(parameter)) is None:
            self.ledger.cannot_see("gradients of tensors that are split in a strided way", name)
            self.step.strays = True
            return None
        rank = self.ledger.rank or 0
        mesh = parameter.device_mesh.mesh.flatten().tolist() if is_dtensor(parameter) else [rank]  # type: ignore[attr-defined]
        slot = self.models.slot_of(parameter)
        copy = Copy(rank, tuple(mesh), weight, self.models.model_name(slot) if slot else name)
        copy.carried = trace.carried
        has_master = any(link.parameter is parameter for link in self._all_links())
        is_copied = has_master or (slot is not None and slot.sharded is not None)
        if is_copied and trace.read is not None and trace.read.shape == weight.shape:
            copy.read, copy.read_element = trace.read, trace.read_element
        self.step.parameters[name] = copy
        return copy

    def after_step(self, optimizer: Optimizer) -> set[int]:
        """Returns the ids under which something is kept for the next step."""
        ids = set()
        for tensor in filter(self.passes.follows, parameters_of(optimizer)):
            for link in self._links.get(id(tensor)) or [Link(tensor, tensor)]:
                self.passes.left[id(link.parameter)] = sample_local(link.parameter.grad)
                ids |= {id(tensor), id(link.parameter)}
        return ids

    def end(self) -> RankStep:
        """The step as a whole, with the parameters that got gradients and are in no optimizer."""
        held = self._held()
        for key in [key for key in self.passes.traces if key not in held]:
            trace = self.passes.traces.pop(key)
            self.passes.left.setdefault(key, None)
            if self.models.slot_of(trace.parameter) and (copy := self._copy(trace)):
                order = {number: i for i, number in enumerate(sorted(trace.losses))}
                copy.terms = [replace(t, backward=order[t.backward]) for t in trace.terms]
                copy.losses = [trace.losses[number] for number in order]
        step, self.step = self.step, RankStep({})
        return step

    def _all_links(self) -> Iterator[Link]:
        return (link for links in self._links.values() for link in links)

    def _held(self) -> set[int]:
        return self.passes.optimized | {id(link.parameter) for link in self._all_links()}


def _smallest(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps
