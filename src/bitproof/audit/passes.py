"""Keeps a sample of what each backward pass makes for each parameter, until its optimizer steps."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitproof.audit import graph
from bitproof.audit.losses import watch_loss
from bitproof.audit.models import Models
from bitproof.audit.sampling import ELEMENTS, Array, same, sample, sample_local
from bitproof.judge.copies import Clip, Loss, Term

MAX_PARAMETERS = 2048  # beyond about this many, only some are followed
_TERMS = 8  # for one parameter. Beyond these, the passes in the middle are merged
_ROOT = "bitproof.seed"


@dataclass(eq=False)
class Trace:
    """One parameter, since its optimizer last stepped."""

    parameter: Tensor  # under FSDP2, the shard
    terms: list[Term] = field(default_factory=list)
    losses: dict[int, Loss] = field(default_factory=dict)
    read: Array | None = None  # the values that the first pass computed with
    read_element: str = "fp32"
    carried: bool = False  # the first pass found the gradient of the step before
    partial: bool = False  # some pass was not seen, or could not be read
    calls: int = 0


class Passes:
    def __init__(self, models: Models, guard: Callable[[], Any]) -> None:
        self.models = models
        self.guard = guard
        self.traces: dict[int, Trace] = {}
        self.left: dict[int, Array | None] = {}  # each parameter's gradient after its last step
        self.clips: dict[int, tuple[Clip, Array]] = {}  # with the gradient after it
        self.optimized: set[int] = set()  # the ids of the tensors that optimizers hold
        self.number = 0
        self.loss: Loss | None = None  # of the pass that is running
        self._accumulating: set[int] = set()
        self._stride = 1
        self._eager_reached = torch.compiler.disable(self._reached)

    def forget(self) -> None:
        for kept in (self.traces, self.left, self.clips):
            kept.clear()

    def follows(self, parameter: Tensor) -> bool:
        """All ranks choose alike, by name."""
        slot = self.models.slot_of(parameter) if self._stride > 1 else None
        return not slot or zlib.crc32(self.models.slot_name(slot).encode()) % self._stride == 0

    @property
    def follows_all(self) -> bool:
        return self._stride == 1

    def trace(self, leaf: Tensor) -> Trace:
        slot = self.models.slot_of(leaf)
        parameter = leaf if slot is None else slot.tensor()
        assert parameter is not None
        return self.traces.setdefault(id(parameter), Trace(parameter))

    @contextmanager
    def backward(self, roots: Sequence[Any], seeds: Any, inputs: Sequence[Any]) -> Iterator[None]:
        """Reentrant checkpointing runs passes inside a pass. They count as part of it."""
        outermost = self.loss is None
        with ExitStack() as hooks:
            nodes = [getattr(root, "grad_fn", getattr(root, "node", None)) for root in roots]
            if outermost:
                self.number += 1
                self.models.refresh()
                self.loss = watch_loss(roots, hooks, self.guard)
                self.loss.repeats = len(nodes) == 1 and _repeats(nodes[0], seeds[0])
                hooks.callback(self._end)
            leaves = [node for node in graph.walk(nodes) if graph.is_leaf(node)]
            for node in self._parameters(leaves, inputs, outermost=outermost):
                if (key := id(node.variable)) not in self._accumulating:
                    self._accumulating.add(key)
                    hooks.callback(self._accumulating.discard, key)
                    hook = node.register_prehook(partial(self._eager_reached, node.variable))
                    hooks.callback(hook.remove)
            yield

    def _end(self) -> None:
        self.loss = None

    def _parameters(
        self, leaves: list[Any], inputs: Sequence[Any], *, outermost: bool
    ) -> list[Any]:
        assert self.loss
        wanted = {id(tensor) for tensor in inputs}
        found = []
        for node in leaves:
            leaf = node.variable
            if wanted and id(leaf) not in wanted:
                continue
            if isinstance(leaf, nn.Parameter) or id(leaf) in self.optimized:
                self.models.slot_of(leaf, search=id(leaf) not in self.left)
                found.append(node)
            elif outermost:
                self.loss.other_leaves = True
        if outermost and len(found) > MAX_PARAMETERS:
            self._stride = max(self._stride, -(-len(list(self.models.slots())) // MAX_PARAMETERS))
        return [node for node in found if self.follows(node.variable)]

    def _reached(self, leaf: Tensor, grads: tuple[Tensor | None, ...]) -> None:
        if grads[0] is None or self.loss is None:
            return
        with self.guard():
            trace = self.trace(leaf)
            # With fused accumulation, what autograd gets is a dummy.
            if any(t.call is not None for t in trace.terms) and hasattr(leaf, "main_grad"):
                return
            self._look_at_old_gradient(trace)
            values = sample(grads[0], summand=True)
            if values is None:
                trace.partial = True
            else:
                self.loss.finite &= not np.isinf(values).any() and not np.isnan(values).all()
                self._add(trace, leaf, Term(self.number, values))

    def add_fused(self, leaf: Tensor, values: Array, slack: float) -> None:
        """A layer's call gave autograd no weight gradient, so it adds that somewhere by itself."""
        if id(leaf) in self._accumulating:
            trace = self.trace(leaf)
            trace.calls = trace.calls + 1 if self.number in trace.losses else 0
            self._add(trace, leaf, Term(self.number, values, slack, trace.calls))

    def _add(self, trace: Trace, leaf: Tensor, term: Term) -> None:
        assert self.loss
        if trace.read is None:
            trace.read = sample(leaf)
            trace.read_element = ELEMENTS.get(leaf.dtype, "fp32")
        trace.losses[self.number] = self.loss
        trace.terms.append(term)
        if len(trace.terms) > _TERMS:
            kept, merged = trace.terms[_TERMS // 2 - 1], trace.terms.pop(_TERMS // 2)
            kept.values = kept.values + merged.values
            kept.slack += merged.slack

    def _look_at_old_gradient(self, trace: Trace) -> None:
        if trace.terms and not trace.carried:
            return
        parameter = trace.parameter
        old = sample_local(parameter.grad)
        is_empty = old is None or not old.any()
        if trace.terms:
            trace.carried = not is_empty
        elif not is_empty:
            trace.carried = same(old, self.left.get(id(parameter)))
            trace.partial |= id(parameter) not in self.left

    @contextmanager
    def clipping(self, parameters: Sequence[Tensor], max_norm: float) -> Iterator[None]:
        """torch's own clipping. Its factor is measured, since the norm may need a collective."""
        before = [sample_local(p.grad) if self.follows(p) else None for p in parameters]
        yield
        with self.guard():
            for parameter, old in zip(parameters, before, strict=True):
                if old is not None and (new := sample_local(parameter.grad)) is not None:
                    earlier = self.clips.get(id(parameter))
                    factor = ratio(new, old) * (earlier[0].factor if earlier else 1)
                    if np.isfinite(factor) and factor > 0:
                        self.clips[id(parameter)] = Clip(factor, float(max_norm)), new


@np.errstate(all="ignore")
def ratio(a: Array, b: Array) -> float:
    """The factor that takes b nearest to a. It is NaN if b is zero."""
    return float(np.divide(a @ b, b @ b))


def _repeats(root: Any, seed: Tensor | None) -> bool:
    """Whether an earlier pass started from this node, with the same gradient."""
    if root is None:
        return False
    values = sample_local(seed)
    repeats = same(values, root.metadata.get(_ROOT))
    root.metadata[_ROOT] = values
    return repeats
