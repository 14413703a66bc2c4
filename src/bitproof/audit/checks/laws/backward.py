"""`backward/MODULE`: a Function's backward pass is the derivative of its forward pass."""

import math

import numpy as np

from bitproof.audit.checks.laws import BLIND, Excesses, limit_of, rms
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.events.laws import Adjoint, AdjointInput, Escaped, LongSum, Overwrite, Severed
from bitproof.judge.check import Mismatch
from bitproof.judge.claims import times

_QUANTIZED = 0.4  # the limit where values or gradients pass through 8 bits
_NOISE = 4  # deviations of a difference quotient
_SHARE = 0.05  # a gradient that cancels has the rounding errors of this share of the largest
_TRACED = "ApplyTemplate"  # dynamo's name for any Function that it has traced
_ZEROED = "torch-compile-zeroes-gradient"


class BackwardChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._excesses = Excesses()

    def adjoint(self, event: Adjoint) -> None:
        place = event.label, event.function
        if event.communicates:
            reason = "it exchanges gradients with other ranks. --level full judges that"
            return self.ledger.skip("backward", event.label, reason, event.function)
        largest = max(map(_size, event.inputs), default=0)
        if not any(own.moves for own in event.inputs):
            reason = "torch's operators do not compute its outputs smoothly from its inputs"
            return self.ledger.skip("backward", event.label, reason, event.function)
        with self.ledger.case("backward", *place) as check:
            for own in event.inputs if 0 < largest < math.inf else ():
                size = max(_size(own), _SHARE * largest * (event.unit > 2.0**-12), 1e-3 * largest)
                limit = _QUANTIZED if event.quantizes or event.has_steps else limit_of(event.unit)
                limit += 0 if own.noise is None else _NOISE * math.sqrt(own.noise.mean()) / size
                claimed = 0 if own.claimed is None else own.claimed[0]
                error = rms(claimed - own.expected[0]) / size
                if not (math.isfinite(error) and limit < BLIND):
                    reason = "its precision is too low to show an error in its backward pass"
                    self.ledger.skip("backward", event.label, reason, event.function)
                elif self._excesses.is_wrong((event.function, own.name), error / limit):
                    self._differs(event, own, max(error, limit), limit)
                elif error <= limit:
                    check.measure("error of a gradient", error, limit)
                    check.covers.add("values")
                    self.ledger.detects("backward", limit)
        return None

    def _differs(self, event: Adjoint, own: AdjointInput, error: float, limit: float) -> None:
        ledger, name = self.ledger, event.function
        if event.is_identity:
            ledger.warn("changed-gradient", f"{name} in {event.label}")
        elif own.claimed is None and not own.needs_gradient:
            ledger.warn("changed-gradient", f"{name} in {event.label} gives {own.name} none")
        elif own.claimed is None:
            raise Mismatch(
                f"{name} gives its {own.name} no gradient, though the output depends on it"
            )
        elif event.has_steps or not own.moves:
            reason = "its output has steps, so its backward pass is an estimate by design"
            ledger.skip("backward", event.label, reason, name)
        else:
            raise Mismatch(
                f"the backward pass of {name} is not the derivative of its forward pass: the "
                f"gradient of its {own.name} {_how(own, error, limit)}{self._cause(event, own)}"
            )

    def _cause(self, event: Adjoint, own: AdjointInput) -> str:
        finding = self.ledger.findings.get(_ZEROED)
        is_zeroed = event.function == _TRACED and own.claimed is not None and not own.claimed.any()
        if not (finding and is_zeroed) or finding.is_of_other_versions():
            return ""
        return f". The likely cause is a known finding, {finding.headline(None)}"

    def long_sum(self, event: LongSum) -> None:
        error = rms(event.result.astype(np.float64) - event.exact) / (rms(event.exact) or math.inf)
        if error > limit_of(2.0**-8):
            text = f"{{:.0%}} in {event.operator}: torch-cpu-sums-in-16-bits"
            self.ledger.warn_of_most("short-sums", error, text)

    def severed(self, event: Severed) -> None:
        problem = (
            "its input needs a gradient, and its output has no graph, so no gradient passes "
            "through this layer. Does its kernel lack a backward pass?"
        )
        self.ledger.fail("backward", event.label, problem)

    def escaped(self, event: Escaped) -> None:
        problem = (
            "under reentrant checkpointing it computes a tensor that is not returned, and that "
            f"{event.reader} then uses. Such a tensor has no graph, so its gradient is lost. "
            "Return it, or pass use_reentrant=False"
        )
        self.ledger.fail("backward", event.label, problem)

    def overwrite(self, event: Overwrite) -> None:
        if not np.array_equal(event.before.dense(), event.after.dense(), equal_nan=True):
            problem = (
                "its backward pass overwrites the gradient that it is given, and another node, "
                "such as that of a residual connection, reads that tensor afterwards"
            )
            self.ledger.fail("backward", event.function, problem)


def _size(own: AdjointInput) -> float:
    """Of the inner products, from their terms. The gradient under test plays no part."""
    return math.sqrt(own.expected[1].mean())


def _how(own: AdjointInput, error: float, limit: float) -> str:
    assert own.claimed is not None
    claimed, expected = own.claimed[0].astype(np.float64), own.expected[0]
    factor = float(claimed @ expected / (expected @ expected)) if expected.any() else math.nan
    if rms(claimed - factor * expected) < min(limit, error / 16) * _size(own):
        return f"is {times(float(f'{factor:.2g}'))}"
    return f"is off by about {error:.1%}, where rounding explains {limit:.1%}"
