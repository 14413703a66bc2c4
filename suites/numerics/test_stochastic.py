"""Stochastic rounding picks a neighbour, without bias, from random bits that are never reused.

Each comparison fails a correct stack with probability under `bounds.FALSE_ALARM`, by Hoeffding's
inequality. No particular stream of bits is expected.
"""

from dataclasses import replace

import inputs
import numpy as np
import pytest

from bitproof import oracle
from bitproof.judge.layer import Layer
from bitproof.oracle import BF16, bounds
from bitproof.oracle.quantizers import apply_scales
from bitproof.recipes import RANDOM_BITS, is_stochastic

RESOLUTION = 2.0**-RANDOM_BITS  # a probability is only this exact
stochastic_recipes = pytest.mark.only(lambda recipe: is_stochastic(recipe.grad_output))


def interval(scaled, fmt):
    """The codes on either side of each value, and the chance of the one away from zero."""
    near, far = oracle.neighbours(scaled, fmt)
    low, high = (abs(oracle.decode(codes, fmt)).astype(np.float64) for codes in (near, far))
    return near, far, np.where(near == far, 0, (abs(scaled) - low) / (high - low))


def rounded_away(check, codes, scaled, fmt):
    near, far, chance = interval(scaled, fmt)
    check.same_bits(
        "codes (a neighbour)", codes, np.where(codes == far, far, near), fmt, source=scaled
    )
    return codes != near, chance


def check_unbiased(check, away, chance, groups):
    """In each group, the share of elements rounded away from zero equals their mean chance."""
    _, group, count = np.unique(groups, return_inverse=True, return_counts=True)
    share, expected = (np.bincount(group.ravel(), v.ravel()) / count for v in (away, chance))
    slack = bounds.hoeffding(count, len(count)) / count + RESOLUTION
    check.within("share rounded away from zero", share, bounds.Estimate(expected, slack))


def check_independent(check, name, a, b=None):
    """At no offset does a correlate with b, or with itself if there is no b.

    Each element is the result of a fair coin, +1 or -1, or is 0 where no coin was tossed.
    """

    def correlate(u, v):
        spectra = [np.fft.rfft(w.ravel(), 2 * a.size) for w in (u, v)]
        return np.round(np.fft.irfft(spectra[0].conj() * spectra[1]))

    other = a if b is None else b
    agreement = correlate(a, other)
    pairs = abs(correlate(abs(a), abs(other)))
    if b is None:
        agreement[0] = 0
    slack = bounds.hoeffding(4 * pairs, pairs.size)
    check.within(f"reused bits {name}, by offset", agreement, bounds.Estimate(0 * slack, slack))


def quantize(check, backend, x, spec, columnwise):
    scaled, scales = apply_scales(x, spec, columnwise=columnwise)
    q = backend.quantize(x, spec, columnwise)
    for scale in spec.scales:
        check.same_bits(scale.name, q.scales[scale.name], scales[scale.name], scale.format)
    return rounded_away(check, q.elements(), scaled, spec.format)


def test_stochastic_cast(check, backend, fmt):
    values = inputs.grid(fmt)
    steps = [0, 1, len(values) // 2, len(values) - 2]  # from zero, subnormal, middle and top
    points = [values[i] + f * (values[i + 1] - values[i]) for i in steps for f in (0, 0.25, 0.9)]
    x = np.repeat(np.float32([*points, 2 * fmt.max])[:, None] * np.float32([1, -1]), 2**15)
    check_unbiased(check, *rounded_away(check, backend.cast(x, fmt, True), x, fmt), groups=x)


@stochastic_recipes
@pytest.mark.parametrize("columnwise", [False, True], ids=["rowwise", "columnwise"])
def test_stochastic_bias(check, backend, recipe, columnwise, rng):
    x = inputs.exact_under_hadamard(rng.standard_normal((1024, 1024)))
    away, chance = quantize(check, backend, x, recipe.grad_output, columnwise)
    scaled = apply_scales(x, recipe.grad_output, columnwise=columnwise)[0]
    check_unbiased(check, away, chance, groups=np.floor(scaled * 8))
    check_unbiased(check, away, chance, groups=np.indices(x.shape)[1] % 16)


@stochastic_recipes
def test_stochastic_fresh_bits(check, backend, recipe, rng):
    spec = replace(recipe.grad_output, hadamard=False)
    halves = rng.choice(inputs.midpoints(spec.format), inputs.SHAPE)
    x = inputs.with_unit_scale(halves, spec).astype(BF16)

    def coins(columnwise):
        away, chance = quantize(check, backend, x, spec, columnwise)
        return np.where(chance == 0.5, 2.0 * away - 1, 0)

    rowwise, again, columnwise = coins(False), coins(False), coins(True)
    check_independent(check, "within the rowwise copy", rowwise)
    check_independent(check, "within the columnwise copy", columnwise)
    check_independent(check, "between two calls", rowwise, again)
    check_independent(check, "between the copies", rowwise, columnwise)
    check_independent(check, "between the copies of one element", rowwise, columnwise.T)


@stochastic_recipes
def test_stochastic_layer(check, backend, recipe, rng):
    """Averaged over many steps, the gradients are those of an unrounded dy."""
    repeats = 256
    spec = recipe.grad_output
    x, w, dy = (inputs.exact_under_hadamard(rng.standard_normal((32, 32))) for _ in range(3))
    layer = Layer(backend, recipe, w)
    steps = [layer.step(x, dy) for _ in range(repeats)]
    operands = oracle.Linear(recipe).operands(x, w, dy)
    for name, columnwise in (("dgrad", False), ("wgrad", True)):
        left, right = operands[name]
        near, far, chance = interval(apply_scales(dy, spec, columnwise=columnwise)[0], spec.format)
        factor = left.block_factors() * left.tensor_factor()
        b = right.exact().T
        low, high = (oracle.decode(codes, spec.format) * factor for codes in (near, far))
        gap = abs(high - low)
        largest = abs(high) @ abs(b)
        slack = bounds.hoeffding(gap**2 @ b**2 / repeats, x.size) + RESOLUTION * (gap @ abs(b))
        relative_error = bounds.summation_error(32, backend.least_bits(recipe))
        slack += bounds.Estimate(largest, relative_error * largest).rounded(BF16).slack
        mean = np.mean([step[name].astype(np.float64) for step in steps], axis=0)
        check.within(
            f"mean {name}", mean, bounds.Estimate((low + chance * (high - low)) @ b, slack)
        )
        repeated = repeats - len({step[name].tobytes() for step in steps})
        check.at_most(f"steps that repeat an earlier {name}", repeated, 0)
