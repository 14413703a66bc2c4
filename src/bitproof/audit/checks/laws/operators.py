"""`layer/MODULE`: a Function that multiplies by a weight applies no factor of its own.

Such a Function may compute anything, so a result that is not the product shows nothing. A result
that is the product times a number does, unless the Function was given that number.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from bitproof.audit.checks import products
from bitproof.audit.checks.laws import rms
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.checks.products import Expected
from bitproof.audit.checks.rounding import ROUNDOFF
from bitproof.audit.events import Array
from bitproof.audit.events.laws import Applied
from bitproof.judge.claims import times


def check_applied(ledger: Ledger, event: Applied) -> None:
    """For a Function outside any linear layer."""
    if not (problem := stray_factor(event)):
        return
    if event.quantizes:
        problem += ": a scale that decodes is not the one that encoded"
    if event.quantizes or event.is_stock:
        ledger.fail("layer", event.label, problem)
    else:
        ledger.doubt("layer", event.label, problem)


def stray_factor(event: Applied) -> str | None:
    """What is wrong, if its result is a multiple of the product that nothing explains."""
    x, result = products.side_of(event.x), event.result.astype(np.float64)
    pairs = [(x, products.side_of(weight)) for weight in event.weights]
    if not all(np.isfinite(own).all() for own in (result, x.rows, pairs[0][1].rows)):
        return None
    coarse = [(products.as_fp8(x, "input"), products.as_fp8(w, "weight")) for _, w in pairs]
    # A kernel that torch does not see may round in either way.
    for sides in [coarse] if event.quantizes else [pairs, *[coarse] * event.is_hidden]:
        gains = []
        for pair, bias in product(sides, (np.zeros(()), *event.biases)):
            want = products.expected_product(*pair)
            if not 2 * want.norm_slack < (size := np.linalg.norm(want.value)):
                continue
            share = want.norm_slack / size + 2 * ROUNDOFF["bf16"]
            if any(_is_near(result, own, share) for own in _meanings(event, want, x.rows, bias)):
                return None
            for got, whole in ((result - bias, want.value), (result, want.value + bias)):
                gain = float(np.sum(got * whole) / np.sum(whole * whole))
                gains += [gain] if _is_near(got, gain * whole, share) else []
        if gains:
            return f"{event.function} multiplies by its weight, and the result is {times(gains[0])}"
    return None


def _is_near(got: Array, want: Array, share: float) -> bool:
    return bool(np.linalg.norm(got - want) < share * np.linalg.norm(want))


def _meanings(event: Applied, want: Expected, x: Array, bias: Array) -> Iterator[Array]:
    """The results of sound Functions that can look like a multiple of the product."""
    means = list(map(float, event.means))
    numbers = [number for number in (*event.numbers, *means) if np.isfinite(number) and number]
    # A cast's scales are given to it as well, and must leave no factor.
    given = [] if event.quantizes else [*numbers, *(1 / number for number in numbers)]
    for factor in (1, *given):
        yield factor * want.value + bias
        yield factor * (want.value + bias)
    for activation in products.ACTIVATIONS.values():  # GELU halves small values
        yield activation(want.value + bias)
    for gamma in (1, *means):  # a norm divides all rows by about the same
        yield gamma * want.value / rms(x) + bias
