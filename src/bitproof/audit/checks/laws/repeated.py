"""`recompute/MODULE` and `compiled/MODULE`: code gives the same values when it runs again."""

import math
from collections import defaultdict

import numpy as np

from bitproof.audit.checks.laws import BLIND, FLOOR, rms
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.checks.rounding import ROUNDOFF
from bitproof.audit.events import Array
from bitproof.audit.events.laws import Computed, Diverged, Replayed
from bitproof.judge.check import Mismatch

_AGAIN = "when activation checkpointing runs it again"
_SO = (
    "so the gradient is of other values than the loss. Are the random state, autocast and hooks "
    "the same in both runs, and does a scale or other state move twice?"
)
_JITTERS = 6  # a compiler may be this many times as far from eager code as one rounding takes it


class RecomputeChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._first: dict[tuple[int, str], list[Array]] = defaultdict(list)
        self._has_failed = False  # in this step. All that comes later differs too

    def end_step(self) -> None:
        self._first.clear()
        self._has_failed = False

    def diverged(self, event: Diverged) -> None:
        if not self._has_failed:
            self._has_failed = True
            self.ledger.fail("recompute", event.label, f"{_AGAIN}, {event.how}, {_SO}")

    def computed(self, event: Computed) -> None:
        first = self._first[event.module, event.role]
        if not event.again:
            return first.append(event.sums)
        errors = [rms(event.sums - own) / rms(own) for own in first if 0 < rms(own) < math.inf]
        if self._has_failed or not errors or len(errors) < len(first) or np.isnan(errors).any():
            return None
        # A kernel that adds atomically gives other last bits.
        error, limit = min(errors), max(2 * ROUNDOFF[event.element], FLOOR)
        with self.ledger.case("recompute", event.label) as check:
            check.measure("difference from the first run", error, limit)
            if error > limit:
                self._has_failed = True
                raise Mismatch(
                    f"{_AGAIN}, its {event.role} is {error:.1%} from that of the first run, {_SO}"
                )
            check.covers.add("values")
            self.ledger.detects("recompute", limit)
        return None


class CompiledChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._wrong_in: dict[tuple[str, str], int] = {}  # the first of the last steps, in a row

    def replayed(self, event: Replayed) -> None:
        ledger = self.ledger
        with ledger.case("compiled", event.label) as check:
            for own in event.tensors:
                compiled, eager, jittered = (
                    sums.astype(np.float64) for sums in (own.compiled, own.eager, own.jittered)
                )
                if not (0 < (size := rms(eager)) < math.inf and compiled.shape == eager.shape):
                    continue
                limit = max(_JITTERS * rms(jittered - eager) / size + 4 * event.unit, FLOOR)
                error, subject = rms(compiled - eager) / size, (event.label, own.name)
                if error <= limit < BLIND:
                    self._wrong_in.pop(subject, None)
                    check.measure("difference from eager code", error, limit)
                    check.covers.add("values")
                    ledger.detects("compiled", limit)
                # One rounding may route a token elsewhere, so one step is never enough.
                elif (
                    not error <= limit
                    and self._wrong_in.setdefault(subject, ledger.step) < ledger.step
                ):
                    raise Mismatch(
                        f"compiled code gives another result than its own graph does eagerly: "
                        f"{own.name} is off by {error:.1%}, where rounding explains {limit:.1%}. "
                        "Try backend='aot_eager' to see which stage of the compiler is at fault"
                    )
