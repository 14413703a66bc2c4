"""Puts together this rank's share of a step, from the events of its passes and its optimizers."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bitproof.audit import events
from bitproof.audit.checks.copies import Clip, Copy, Loss, Norms, RankStep, Term, Totals, Values
from bitproof.audit.checks.finite import FiniteChecks
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.checks.products import expected_product, side_of
from bitproof.audit.checks.rows import decoded
from bitproof.audit.events import Array, Gradient, Sample, same
from bitproof.audit.layout import Region, Stage, Weight
from bitproof.oracle.optimizers import WEIGHT

_TERMS = 8  # for one weight. Beyond these, passes are merged


@dataclass
class _Trace:
    """One weight, since its optimizer last stepped."""

    shape: tuple[int, ...]
    terms: list[Term] = field(default_factory=list)
    returned: list[Term] = field(default_factory=list)  # by `autograd.grad`
    losses: dict[int, Loss] = field(default_factory=dict)
    read: Array | None = None  # the values that the first pass computed with
    read_element: str = "fp32"
    carried: bool = False  # the first pass found the gradient of the step before
    unseen: str | None = None
    region: Region | None = None
    stage: Stage | None = None
    multiplied: bool = False
    reduced: Values | None = None
    withheld: bool = False  # the last pass left the shard with no gradient


@dataclass
class _Pass:
    loss: Loss
    returns: bool
    reached: dict[str, bool] = field(default_factory=dict)  # whether each one's term is finite


class Shares:
    def __init__(
        self, ledger: Ledger, finite: FiniteChecks, formats: Callable[[str], dict[str, str]]
    ) -> None:
        """`formats` gives what a layer quantizes each of its tensors to."""
        self.ledger = ledger
        self._finite = finite
        self._formats = formats
        self._step = RankStep()
        self._hidden: str | None = None  # why no gradient of this step can be judged
        self._passes: dict[int, _Pass] = {}
        self._traces: dict[str, _Trace] = {}
        self._left: dict[str, Array | None] = {}  # each weight's gradient after its last step
        self._previous: dict[str, Values] = {}
        self._gathered: dict[str, tuple[Array, str]] = {}

    def forget(self) -> None:
        for kept in (self._traces, self._left, self._previous):
            kept.clear()

    def dropped(self, _: events.PassesDropped) -> None:
        self._traces.clear()

    def end_step(self) -> RankStep:
        step, self._step = self._step, RankStep()
        self._gathered.clear()
        for copy in step.weights.values():
            copy.is_hidden = bool(self._hidden)
        self._hidden = None
        for total, count in step.clipped.items():
            own = [c for c in step.weights.values() if c.norms and c.norms.total == total]
            for copy in own if len(own) < count else ():  # the rest went to no optimizer's step
                copy.norms = copy.norms and replace(copy.norms, total=math.nan)
        return step

    def hidden(self, event: events.Hidden) -> None:
        self._hidden = event.reason
        self.ledger.doubt("kernel", event.subject, event.reason)

    def summand(self, event: events.Summand) -> None:
        self._step.summands.append(event)

    def pass_began(self, event: events.PassBegan) -> None:
        loss = Loss(
            value=0.0 if event.value is None else float(event.value.astype(np.float64).item()),
            exists=event.from_loss,
            factor=float(not event.from_loss),
            terms=event.terms,
            shape=event.shape,
            known=event.known,
            scaler=event.scaler,
            repeats=bool(event.seeds and np.array_equal(*event.seeds)),
            other_leaves=event.other_leaves,
            trial=event.trial,
            number=event.number,
            weights=zlib.crc32(b"".join(own.values.tobytes() for own in event.weights)),
        )
        self._passes[event.number] = _Pass(loss, event.returns)

    def loss_gradient(self, event: events.LossGradient) -> None:
        loss = self._passes[event.number].loss
        loss.parts += event.reduces
        if math.isfinite(size := abs(event.value.astype(np.float64).item())):
            loss.scale = max(loss.scale, size)
            loss.factor = max(loss.factor, size) if event.reduces else loss.factor

    def pass_ended(self, event: events.PassEnded) -> Loss:
        own = self._passes.pop(event.number)
        spoiled = [name for name, finite in own.reached.items() if not finite]
        own.loss.finite = math.isfinite(own.loss.value) and not spoiled
        self._finite.pass_ended(own.loss, list(own.reached), spoiled)
        self._step.crosses_ranks |= event.crosses_ranks
        for name in own.reached.keys() & self._traces.keys():
            trace = self._traces[name]
            trace.withheld = name in event.withheld
            trace.stage = event.stage or trace.stage
            trace.region = event.regions.get(name, trace.region)
            trace.reduced = Values.of(event.reduced[name]) if name in event.reduced else None
        own.loss.reached = len(own.reached)
        return own.loss

    def gathered(self, event: events.Gathered) -> None:
        grid = decoded(event.rows)[:, event.columns].ravel()
        read = np.concatenate([grid, np.full_like(grid, np.nan)])
        self._gathered.setdefault(event.weight.name, (read, event.rows.element))

    def term(self, event: events.Term) -> None:
        name, own = event.weight.name, self._passes[event.number]
        trace = self._trace(event.weight, event.number)
        if event.is_matrix:
            self.ledger.tally.linear[name] = event.weight.size
            trace.multiplied = True
        if event.read and trace.read is None:
            trace.read, trace.read_element = event.read.dense(), event.read_element
        if event.values is None:
            trace.unseen = "what its backward passes made cannot be read"
            return
        own.reached[name] = own.reached.get(name, True) and event.values.is_finite
        term = Term(event.number, Values.of(event.values), whole=event.values.whole)
        if event.fused:
            term.call = _next_call(trace, event.number)
        if event.before:
            term.values -= Values.of(event.before)
        if own.returns:
            self._add(trace, trace.returned, term)
            return
        term.restarts = not (event.found and event.found.values.any())
        if trace.terms:
            trace.carried &= not term.restarts
        elif event.found and not term.restarts:
            trace.carried = same(event.found.dense(), self._left.get(name))
            if name not in self._left:
                trace.unseen = "its gradient began before the watched steps"
        self._add(trace, trace.terms, term)

    def fused_term(self, event: events.FusedTerm) -> None:
        name = event.weight.name
        trace = self._trace(event.weight, event.number)
        formats = self._formats(event.weight.module).values()
        coarsest = "e2m1" if "e2m1" in formats else "e5m2" if formats else None
        grids = []
        for pair in event.sides:
            left, right = (replace(s, element=coarsest or s.element) for s in map(side_of, pair))
            grids.append(expected_product(left, right))
        values = np.stack([grid.value for grid in grids])
        reached = self._passes[event.number].reached
        reached[name] = reached.get(name, True) and bool(np.isfinite(values).all())
        call = _next_call(trace, event.number)
        slack = math.hypot(*(grid.norm_slack for grid in grids))
        term = Term(event.number, Values.of(Sample(values, event.held)), slack, call)
        self._add(trace, trace.terms, term)

    def gradients(self, event: events.Gradients) -> None:
        scale = 1.0 if event.loss_scale is None else event.loss_scale.item()
        traces = [self._traces.pop(g.weight.name, _Trace(g.weight.shape)) for g in event.gradients]
        for trace in traces:
            if trace.terms:  # then what `autograd.grad` returned went into a loss, or a log
                used = {term.backward for term in trace.returned}
                trace.losses = {n: loss for n, loss in trace.losses.items() if n not in used}
        losses = dict(sorted({n: own for t in traces for n, own in t.losses.items()}.items()))
        clips = [_clip(found, scale) for found in event.gradients]
        common = next(filter(None, clips), None)
        for found, trace, clip in zip(event.gradients, traces, clips, strict=True):
            name = found.weight.name
            if event.optimizer and (found.present or trace.losses):
                self.ledger.tally.trained[name] = found.weight.size
            if not trace.losses and self._was_taken(found):
                continue
            if found.value is None:
                self._step.has_untraced_gradients = True
                self.ledger.skip("gradient", name, "its weight cannot be read")
                continue
            copy = self._step.weights[name] = self._copy(found, found.value, trace)
            # A rank may run several stages of a pipeline, each with passes of its own.
            own = trace.losses if trace.stage else losses
            order = {number: i for i, number in enumerate(own)}
            copy.optimizer, copy.losses = event.optimizer, list(own.values())
            terms = trace.terms or trace.returned
            copy.terms = [replace(term, backward=order[term.backward]) for term in terms]
            copy.clip = clip or (common if found.clips or not found.value.held.any() else None)
            copy.norms = self._norms(found)
            if event.optimizer:
                self._add_gradient(copy, found, trace, scale, whole=event.whole)
            else:
                self._left.setdefault(name, None)
                copy.terms = [] if self._hidden else copy.terms
        if event.optimizer:
            self._step.idle |= not any(found.present for found in event.gradients)

    def updates(self, event: events.Updates) -> None:
        for update in event.updates:
            self._left[update.name] = update.left.dense() if update.left else None
            copy = self._step.weights.get(update.name)
            if copy and update.after and not (copy.shard or copy.layout.master):
                updated = update.after.samples[WEIGHT].steady()
                copy.updated = updated if updated.shape == copy.weight.grid.shape else None

    def _norms(self, found: Gradient) -> Norms | None:
        clip = found.clips[0] if len(found.clips) == 1 else None
        if clip is None or clip.total is None or not found.gradient:
            return None
        total, sums = float(clip.total.astype(np.float64).item()), np.full(3, np.nan)
        sums = sums if clip.sums is None else clip.sums.astype(np.float64)
        self._step.clipped[total] = max(clip.count, self._step.clipped.get(total, 0))
        return Norms(total, sums[:2], sums[2], found.gradient.fraction)

    def _was_taken(self, found: Gradient) -> bool:
        """Whether another optimizer has applied this very gradient in this step."""
        first = self._step.weights.get(found.weight.name)
        if not (first and first.gradient and found.gradient):
            return False
        return same(Values.of(found.gradient).steady().grid, first.gradient.grid)

    def _trace(self, weight: Weight, number: int) -> _Trace:
        trace = self._traces.setdefault(weight.name, _Trace(weight.shape))
        trace.losses[number] = self._passes[number].loss
        if trace.shape != weight.shape:
            trace.unseen = "its shape changes within a step"
        return trace

    def _add(self, trace: _Trace, terms: list[Term], term: Term) -> None:
        if trace.unseen:
            return
        loss = trace.losses[term.backward]
        before = trace.losses[terms[-1].backward] if terms else loss
        backed_off = loss.is_scaled and before.is_scaled and loss.scale == before.scale / 2
        if term.restarts and backed_off and (loss.scaler or not before.finite):
            terms.clear()  # a loss scaler has skipped all earlier passes
            trace.losses = {term.backward: loss}
        terms.append(term)
        if len(terms) > _TERMS:
            # A pass that found the gradient cleared may be where the sum starts, so it stays apart.
            later = [*range(_TERMS // 2, _TERMS - 1), *range(_TERMS // 2 - 1, 0, -1)]
            at = next((i for i in later if not terms[i].restarts), later[0])
            kept, taken = terms[at - 1], terms.pop(at)
            kept.values, kept.slack = kept.values + taken.values, kept.slack + taken.slack

    def _copy(self, found: Gradient, value: Sample, trace: _Trace) -> Copy:
        layout = found.weight
        copy = Copy(self.ledger.rank or 0, layout, Values.of(value), value.shard, found.turn)
        copy.side, copy.region, copy.carried = value.values.shape[2], trace.region, trace.carried
        copy.master = found.master.dense() if found.master else None
        copy.returned, copy.reduced = not trace.terms, trace.reduced
        copy.stage, copy.multiplied = trace.stage, trace.multiplied
        read, element = self._gathered.get(layout.name, (trace.read, trace.read_element))
        is_copy = found.master or layout.master or layout.gathered
        if is_copy and read is not None and read.shape == copy.weight.grid.shape:
            copy.read, copy.read_element = read, element
        return copy

    def _add_gradient(
        self, copy: Copy, found: Gradient, trace: _Trace, scale: float, *, whole: bool
    ) -> None:
        name = found.weight.name
        like = found.master or found.value
        assert like
        if trace.withheld and trace.terms and not (found.present or self._hidden):
            problem = "the last backward pass did not reduce its gradient, so the step has none"
            self.ledger.fail("gradient", name, f"{problem}. Is gradient sync still turned off?")
        if found.gradient:
            copy.gradient, copy.shard = Values.of(found.gradient, 1 / scale), found.gradient.shard
        elif not found.present:
            sketch = None if like.sketch is None else np.zeros(like.sketch.size, np.float32)
            zeros = Values(0 * Values.of(like).grid, sketch, like.fraction)
            copy.gradient, copy.shard = zeros, like.shard
        if copy.gradient is None:
            copy.unseen = "its gradient cannot be read"
        elif not found.is_finite:
            copy.unseen = "its gradient is not finite"
        elif not whole:
            copy.unseen = "its gradient began before the watched steps"
        elif trace.shape != found.weight.shape:
            copy.unseen = "its shape changes within a step"
        copy.unseen = self._hidden or copy.unseen or trace.unseen
        if copy.gradient is None or copy.unseen:
            copy.terms, copy.gradient = [], None
            return
        self._step.has_untraced_gradients |= not copy.terms and copy.gradient.any()
        if found.totals is not None and not found.partial:
            amax, count, power, row_power = found.totals.astype(np.float64)
            copy.totals = Totals(amax / scale, int(count), power / scale**2, row_power / scale**2)
        copy.partial, copy.smallest = found.partial, found.smallest
        previous = self._previous.get(name)
        copy.previous = (
            previous if previous and previous.grid.shape == copy.weight.grid.shape else None
        )
        self._previous[name] = copy.gradient.steady()


def _next_call(trace: _Trace, backward: int) -> int:
    last = trace.terms[-1] if trace.terms else None
    return 1 + (last.call or 0) if last and last.backward == backward else 0


def _clip(found: Gradient, scale: float) -> Clip | None:
    """How torch clipped this gradient, if this rank holds enough of it to show that."""
    if not found.clips:
        return None
    factor = math.prod(_ratio(clip.after, clip.before) for clip in found.clips)
    if not (math.isfinite(factor) and factor > 0):
        return None
    last = found.clips[-1]
    later = _ratio(found.after_clips, last.after) / scale if found.after_clips else 1.0
    return Clip(factor, last.max_norm.item(), later)


def _ratio(a: Sample, b: Sample) -> float:
    """The factor that takes b nearest to a. It is NaN if b is zero."""
    x, y = (np.nan_to_num(sample.dense()) for sample in (a, b))
    return float(np.divide(x @ y, y @ y))
