"""Hands each event to the checks that read it, and makes a record of what they found."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from bitproof.audit import events
from bitproof.audit.checks import parameters, resume
from bitproof.audit.checks.blocks import Block
from bitproof.audit.checks.finite import FiniteChecks
from bitproof.audit.checks.gemms import GemmChecks
from bitproof.audit.checks.laws import optimizers
from bitproof.audit.checks.laws.attention import check_head
from bitproof.audit.checks.laws.backward import BackwardChecks
from bitproof.audit.checks.laws.data import DataChecks
from bitproof.audit.checks.laws.derivative import Balances, DerivativeChecks
from bitproof.audit.checks.laws.labels import LabelChecks
from bitproof.audit.checks.laws.repeated import CompiledChecks, RecomputeChecks
from bitproof.audit.checks.layers import LayerChecks
from bitproof.audit.checks.ledger import Ledger, case_id
from bitproof.audit.checks.operands import Operands, check_gathered
from bitproof.audit.checks.replicas import StepJudge
from bitproof.audit.checks.rounding import is_quantized, precision_name
from bitproof.audit.checks.shares import Shares
from bitproof.audit.checks.splits import check_sums
from bitproof.audit.checks.updates import UpdateChecks
from bitproof.audit.events import laws
from bitproof.audit.record import Record
from bitproof.judge.findings import Finding

_LISTED = 1000  # of the latest steps that were judged


class Reader:
    def __init__(
        self, findings: Sequence[Finding] = (), send: Callable[[int, Block], None] | None = None
    ) -> None:
        """`send` takes this rank's share of a step, if there are other ranks. See `gather`."""
        self.ledger = ledger = Ledger(findings)
        self.world = 1
        self.device = ""
        self._send = send
        self._steps: deque[int] = deque(maxlen=_LISTED)
        self._flops: Counter[tuple[str, events.Phase, str, str]] = Counter()
        self._layers = layers = LayerChecks(ledger, lambda part: shares.summand(part))
        self._operands = operands = Operands(ledger)
        self._updates = updates = UpdateChecks(ledger)
        finite = FiniteChecks(ledger)
        self._shares = shares = Shares(ledger, finite, layers.formats)
        self._judge = StepJudge(ledger)
        self._balances = Balances()
        self._derivative = derivative = DerivativeChecks(ledger)
        self._recompute = recompute = RecomputeChecks(ledger)
        self._labels = labels = LabelChecks(ledger)
        self._data = data = DataChecks(ledger)
        backward = BackwardChecks(ledger)
        self._readers: dict[type[events.Event], list[Callable[[Any], None]]] = {
            events.Joined: [self._joined],
            events.StepBegan: [self._step_began],
            events.StepEnded: [self._step_ended],
            events.Noticed: [lambda event: ledger.warn(event.warning, event.subject)],
            events.Unread: [self._unread],
            events.Hidden: [shares.hidden],
            events.Summand: [shares.summand],
            events.Flops: [lambda event: self._flops.update(event.counts)],
            events.Matrices: [operands.matrices],
            events.Gemm: [GemmChecks(ledger, operands).gemm],
            events.LayerCalled: [layers.called],
            events.LayerResult: [layers.result],
            events.Cast: [layers.cast],
            events.BiasGradient: [layers.bias_gradient],
            events.Gathered: [partial(check_gathered, ledger), shares.gathered],
            events.Extremes: [finite.extremes],
            events.PassBegan: [shares.pass_began],
            events.LossGradient: [shares.loss_gradient],
            events.Term: [shares.term],
            events.FusedTerm: [shares.fused_term],
            events.PassEnded: [
                lambda event: data.pass_ended(event.number, shares.pass_ended(event))
            ],
            events.PassesDropped: [shares.dropped],
            events.Gradients: [finite.gradients, finite.clipped, shares.gradients],
            events.Updates: [updates.updates, shares.updates, data.updates],
            events.Idle: [updates.idle],
            events.Thawed: [partial(parameters.check_thawed, ledger)],
            events.Tie: [partial(parameters.check_tie, ledger)],
            events.Resumed: [partial(resume.check_resume, ledger)],
            laws.Adjoint: [backward.adjoint],
            laws.Applied: [layers.applied],
            laws.LongSum: [backward.long_sum],
            laws.Escaped: [backward.escaped],
            laws.Severed: [backward.severed],
            laws.Overwrite: [backward.overwrite],
            laws.Computed: [recompute.computed],
            laws.Diverged: [recompute.diverged],
            laws.Replayed: [CompiledChecks(ledger).replayed],
            laws.Head: [partial(check_head, ledger)],
            laws.Labels: [labels.labels],
            laws.TwoSoftmaxes: [labels.two_softmaxes],
            laws.Reach: [labels.reach],
            laws.TokenWeights: [data.token_weights],
            laws.Batch: [data.batch],
            laws.Fetched: [data.fetched],
            laws.Narrowed: [data.narrowed],
            laws.Blank: [data.blank],
            laws.Balance: [lambda event: self._balances.add(event)],
            laws.Boundary: [lambda event: self._balances.boundary(event)],
            laws.Rescaled: [derivative.rescaled],
            laws.Refused: [derivative.refused],
            laws.WholeUpdate: [partial(optimizers.check_whole, ledger)],
            laws.Twins: [partial(optimizers.check_twins, ledger)],
        }

    def read(self, event: events.Event) -> None:
        for reader in self._readers[type(event)]:
            reader(event)

    def gather(self, step: int, own: Block, levels: Iterable[list[Block]]) -> Block | None:
        """Add the blocks of a rank's children to its own, and judge all that is then complete.

        Returns what to send on. The first rank has all of the step, and returns None.
        """
        now, self.ledger.step = self.ledger.step, step
        for blocks in levels:
            own = Block.joining([own.compressed() if own.ranks > 1 else own, *blocks])
            own.summands = check_sums(self.ledger, own.summands)
        if not self.ledger.rank:
            self._derivative.judge(own.balances, own.ranks)
            factor = self._judge.judge(own)
            self._data.judge(own.diet, own.ranks, factor, crossing=own.crosses_ranks)
        self.ledger.step = now
        return (own.compressed() if own.ranks > 1 else own) if self.ledger.rank else None

    def miss_step(self, own: Block, reason: str) -> None:
        """The first rank calls this if some of those blocks never come."""
        for name, (copy,) in own.weights.items():
            if copy.terms and name not in self.ledger.tally.cases_of["gradient"]:
                self.ledger.concerns("gradient", [copy.layout], case_id("gradient", name))
                self.ledger.skip("gradient", name, reason)

    def conclude(self) -> None:
        """No more steps follow for now."""
        self._judge.conclude()
        self._layers.conclude()

    def record(self) -> Record:
        ledger = self.ledger
        ledger.tally.flops = self._flops_by_precision()
        return Record(
            pid=os.getpid(),
            rank=ledger.rank,
            world=self.world,
            steps=list(self._steps),
            cases=ledger.cases(),
            failures=list(ledger.failures.values()),
            doubts=list(ledger.doubts),
            warnings={name: list(some) for name, some in ledger.warnings.items() if some},
            tally=ledger.tally,
        )

    def _joined(self, event: events.Joined) -> None:
        self.ledger.rank, self.world = event.rank, event.world

    def _step_began(self, event: events.StepBegan) -> None:
        self.ledger.step = event.step
        if not (event.follows and event.watched):
            for check in (self._shares, self._updates, self._operands):
                check.forget()

    def _step_ended(self, event: events.StepEnded) -> None:
        self.device = event.device or self.device
        self._operands.end_step()
        for name, precision in event.precisions.items():
            self.ledger.tally.weights.setdefault(name, precision)
        self._recompute.end_step()
        self._labels.end_step()
        share = Block.of(self._shares.end_step())
        share.diet, share.balances, self._balances = (
            self._data.end_step(),
            self._balances,
            Balances(),
        )
        if not event.complete:
            self._shares.forget()
            return
        self._steps.append(self.ledger.step)
        if self._send and self.world > 1:
            self._send(self.ledger.step, share)
        else:
            self.gather(self.ledger.step, share, ())

    def _unread(self, event: events.Unread) -> None:
        variant = {"gemm": "other", "update": "closure"}.get(event.kind, event.variant)
        if event.hides_scales:
            problem = f"its low-precision layers are not judged, since {event.reason}"
            self.ledger.doubt(event.kind, event.subject, f"{problem}. Audit it without compiling")
        else:
            self.ledger.skip(event.kind, event.subject, event.reason, variant)

    def _flops_by_precision(self) -> dict[str, int]:
        """An emulated GEMM multiplies floats. Its layer's check has found their formats."""
        found: Counter[str] = Counter()
        for (name, phase, left, right), flops in self._flops.items():
            layer = self.ledger.tally.layers.get(name)
            roles = ("y",) if phase == "forward" else ("wgrad", "dgrad")
            known = [layer.gemms[role] for role in roles if layer and role in layer.gemms]
            stored = is_quantized(left) and is_quantized(right)
            found[precision_name(left, right) if stored or not known else known[0]] += flops
        return {precision: flops for precision, flops in found.items() if flops}
