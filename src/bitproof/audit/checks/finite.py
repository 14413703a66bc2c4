"""`finite/MODULE`: no loss, gradient or weight is NaN or infinite, unless its step is skipped."""

import numpy as np

from bitproof.audit.checks.copies import Loss
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.events import Extremes, Gradients, Phase
from bitproof.judge.claims import require

_OUTSIDE = "(no module)"


class FiniteChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # Since the last pass ended, the first module that gave NaN or infinity, and the first that
        # gave minus infinity in a forward pass. Masks do that on purpose.
        self._first: dict[bool, tuple[str, Phase, str]] = {}
        self._waiting: dict[str, tuple[str, str]] = {}  # by weight, for a loss scaler to skip

    def extremes(self, event: Extremes) -> None:
        values = event.values.astype(np.float64)
        for i in np.flatnonzero(~np.isfinite(values).all(axis=1)):
            maker, phase = event.makers[i]
            may_be_mask = phase == "forward" and values[i, 1] < np.inf
            what = "NaN" if np.isnan(values[i]).any() else "an infinity"
            self._first.setdefault(may_be_mask, (maker, phase, what))

    def pass_ended(self, loss: Loss, reached: list[str], spoiled: list[str]) -> None:
        """`spoiled` are those of the `reached` weights whose gradients are not finite."""
        first, self._first = self._first, {}
        for name in reached:
            self._waiting.pop(name, None)
        if loss.finite:
            with self.ledger.case("finite", "loss") as check:
                require(check, "it is finite", True, "")
            return
        has_value = np.isfinite(loss.value)
        found = first.get(False) or (None if has_value else first.get(True))
        problem = f"the gradient of {spoiled[0]}" if has_value else "the loss"
        if found and found[0] and (has_value or found[1] == "forward"):
            subject = found[0]
            problem = f"its {found[1]} pass is the first to give {found[2]}, and then {problem}"
        elif has_value and not found:
            subject = spoiled[0].rpartition(".")[0] or spoiled[0]
        else:
            subject = _OUTSIDE
            problem = f"code outside the model, such as the data or the loss, is why {problem}"
        problem += " is not finite"
        if not loss.is_scaled:
            self.ledger.fail("finite", subject, problem)
        else:
            self._waiting |= dict.fromkeys(spoiled if has_value else reached, (subject, problem))

    def gradients(self, event: Gradients) -> None:
        """These reach an optimizer, so no loss scaler has skipped this step."""
        for found in event.gradients if event.optimizer else ():
            name = found.weight.name
            if waiting := self._waiting.pop(name, None):
                subject, problem = waiting
                self.ledger.fail("finite", subject, f"{problem}. No loss scaler skips that step")
            elif not found.is_finite and not self.has_failed:
                self.ledger.fail(
                    "finite", name, "the gradient that reaches its optimizer is not finite"
                )

    def clipped(self, event: Gradients) -> None:
        """A norm can overflow where no gradient does, as in fp16."""
        clips = [clip for found in event.gradients for clip in found.clips]
        if not (event.optimizer and all(found.is_finite for found in event.gradients)):
            return
        before, after = ([getattr(c, when).values for c in clips] for when in ("before", "after"))
        if any(own.any() for own in before) and not any(own.any() for own in after):
            problem = (
                "clipping sets all of its gradients to zero, though they are finite. Does their "
                "norm overflow, or is the threshold 0?"
            )
            self.ledger.fail("finite", event.optimizer, problem)
        elif any(clip.total is not None and np.isnan(clip.total).any() for clip in clips):
            problem = "its gradients are finite, and the norm by which they are clipped is NaN"
            self.ledger.fail("finite", event.optimizer, problem)

    @property
    def has_failed(self) -> bool:
        return any(failure.kind == "finite" for failure in self.ledger.failures.values())
