"""How far a sound GEMM may be from the exact product. docs/limits.md gives the method.

Errors are counted in units of each output's size: the root of the sum of its squared terms and its
own square. That is how large its partial sums typically get.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from bitproof.oracle import modes
from bitproof.oracle.bounds import UNIT, Estimate
from bitproof.oracle.elements import FLOAT32_MAX, Array
from bitproof.oracle.modes import Mode
from bitproof.oracle.operand import Operand, check_pair

f64 = np.float64
# Room for sound kernels whose schedules were not run. These are choices.
_ELEMENT_MARGIN = 3  # times the worst error of any schedule on any sampled output
_NOISE_MARGIN = 8  # times the mode's noise
_MEAN_MARGIN = 1.5  # times the worst schedule's norm or gain
_DEVIATIONS = 6  # of a gain that is measured on few outputs
# The schedules run on this many rows and as many columns.
_SIDE = 32
_SIDE_IN_FLOAT32 = 8
_SEGMENTS = 16  # partial sums are looked at in this many places along K


class Errors(NamedTuple):
    """What is left of a result's errors once the rounding of its output is taken off."""

    element: float  # the largest, as a share of its limit
    norm: float  # on the sample, relative to the norm of the product
    gain: float  # on the sample: 0.01 if the product is 1% too large


@dataclass(frozen=True)
class Limits:
    """The limits of one GEMM. Arrays are [m, n]."""

    exact: Array  # with the bias
    product: Array  # without it
    weights: Array  # 1 / size, or 0 where the product is not finite or has no terms
    slack: Array  # for the sum
    allowance: Array  # for the bias and for underflow
    dtype: np.dtype
    sample: tuple[Array, ...]  # an index for the outputs that the schedules ran on
    norm: float
    gain: tuple[float, float]
    own_norm: float  # the largest that a schedule of the mode really has
    own_gain: float  # likewise, the farthest from 0

    def estimate(self) -> Estimate:
        return Estimate(self.exact, self.slack + self.allowance).rounded(self.dtype)

    @np.errstate(all="ignore")
    def errors(self, got: Array) -> Errors:
        excess = _excess(got, self.exact, self.allowance, self.dtype)
        element = np.max(np.abs(excess) / self.slack, where=self.weights > 0, initial=0)
        weights = self.weights[self.sample]
        signal = _weighted(self.product[self.sample], weights)
        error = _weighted(excess[self.sample], weights)
        power = np.sum(signal**2)
        if power == 0:
            return Errors(float(element), 0, 0)
        norm = math.sqrt(np.sum(error**2) / power)
        return Errors(float(element), norm, float(np.sum(error * signal) / power))

    def passes(self, got: Array) -> bool:
        element, norm, gain = self.errors(got)
        return element <= 1 and norm <= self.norm and self.gain[0] <= gain <= self.gain[1]


def tolerance(
    left: Operand, right: Operand, mode: Mode, dtype: DTypeLike, bias: Array | None = None
) -> Estimate:
    """left @ right^T + bias, and how far each element of a sound result in `dtype` may be."""
    return limits_of(left, right, mode, np.dtype(dtype), bias).estimate()


@np.errstate(all="ignore")
def limits_of(
    left: Operand,
    right: Operand,
    mode: Mode,
    dtype: np.dtype,
    bias: Array | None = None,
    *,
    rounds_before_bias: bool = False,
    got: Array | None = None,
    schedules: bool = True,
) -> Limits:
    """Run the schedules of the mode on a sample of the outputs, and scale their errors to all.

    The sample takes in the outputs where `got` is farthest off. So a result is not failed for an
    error that the hardware makes in only a few places.

    Without `schedules` the limits are only those of the mode's noise. They are never wider, and
    far quicker to find. So a result within them is sound, and any other needs the schedules.
    """
    check_pair(left, right)
    a, b = left.exact(), right.exact()
    product = a @ b.T
    spread = np.sqrt(np.square(a) @ np.square(b).T)
    size = np.sqrt(np.square(spread) + np.square(product))
    exact = product if bias is None else product + bias.astype(f64)
    usable = np.isfinite(exact) & (size > 0) & (size < np.inf)
    weights = np.where(usable, 1 / size, 0)
    allowance = _allowance(left, right, mode, dtype, product, bias, rounds_before_bias)

    side = _SIDE if modes.units_of(mode, left, right) else _SIDE_IN_FLOAT32
    if max(product.shape) <= side:
        rows, columns = np.arange(left.rows), np.arange(right.rows)
    else:
        # Terms of one sign lose the most, so without a result those sums are the suspects.
        suspicion = product if got is None else _excess(got, exact, allowance, dtype)
        rows, columns = _sample(np.abs(_weighted(suspicion, weights)), usable, side)
        left, right, a, b = left.take(rows), right.take(columns), a[rows], b[columns]
    sample = np.ix_(rows, columns)
    w = weights[sample]
    errors = np.zeros((1, *w.shape))
    if schedules:
        errors = _weighted(modes.sound_results(mode, left, right, dtype) - product[sample], w)
    signal = _weighted(product[sample], w)
    gains = np.sum(errors * signal, axis=(1, 2))

    # Where terms cancel, the partial sums outgrow the size. The errors on the way up and on the
    # way down may then cancel in one schedule and not in another, so the way up counts too.
    peaks, stop = _peaks(a, b, w) if schedules else (np.zeros(w.shape), 0)
    if peaks.max(initial=0) > 4:
        results = modes.sound_results(mode, left.part(0, stop), right.part(0, stop), dtype)
        errors = np.concatenate([errors, _weighted(results - a[:, :stop] @ b[:, :stop].T, w)])
    noise = modes.noise(mode, left, right, dtype) * np.maximum(peaks - 1, 1)
    worst = np.abs(errors).max(initial=0)
    element = max(_ELEMENT_MARGIN * worst, _NOISE_MARGIN * noise.max(initial=0))
    noise *= w > 0

    power = float(np.sum(signal**2)) or math.inf
    # Equal outputs, as from repeated rows, have equal errors. Those do not average out.
    distinct = np.unique(exact[sample][w > 0].astype(dtype).astype(np.float32)).size
    repeats = np.count_nonzero(w) / max(distinct, 1)
    own = math.sqrt(np.sum(errors**2, axis=(1, 2)).max())
    norm = _MEAN_MARGIN * max(own, math.sqrt(np.sum(noise**2))) + element * math.sqrt(repeats)
    variances = np.sum(np.square(np.concatenate([errors, noise[None]]) * signal), axis=(1, 2))
    scatter = math.sqrt(repeats * variances.max())
    room = _DEVIATIONS * scatter / power + 2 * modes.float32_noise(left.depth)
    gains /= power
    return Limits(
        exact=exact,
        product=product,
        weights=weights,
        slack=np.where(usable, element * size, 0),
        allowance=allowance,
        dtype=dtype,
        sample=sample,
        norm=norm / math.sqrt(power),
        gain=(
            _MEAN_MARGIN * float(gains.min(initial=0)) - room,
            _MEAN_MARGIN * float(gains.max(initial=0)) + room,
        ),
        own_norm=own / math.sqrt(power),
        own_gain=float(gains[np.abs(gains).argmax()]),
    )


def _weighted(x: Array, weights: Array) -> Array:
    """x in units of each output's size. What is not finite is for the check of elements."""
    x = x * weights
    return np.where(np.isfinite(x), x, 0)


def _half_ulp(x: Array, dtype: np.dtype) -> Array:
    return Estimate(x, np.zeros(())).rounded(dtype).slack


def _excess(got: Array, exact: Array, allowance: Array, dtype: np.dtype) -> Array:
    """The signed distance from the exact value to the nearest number that rounds to `got`."""
    got = got.astype(f64)
    error = got - exact
    return np.copysign(np.maximum(np.abs(error) - _half_ulp(got, dtype) - allowance, 0), error)


def _allowance(
    left: Operand,
    right: Operand,
    mode: Mode,
    dtype: np.dtype,
    product: Array,
    bias: Array | None,
    rounds_before_bias: bool,
) -> Array:
    """The errors that do not scale with the size of the sum."""
    # Some processors flush each subnormal float32 term to zero.
    allowance = np.full(product.shape, left.depth * 2.0**-126)
    scales = np.abs(np.asarray(left.scale) * np.asarray(right.scale).T)
    if (scales < 2.0**-126).any():  # their float32 product is subnormal, and so is short of bits
        allowance += np.abs(product) * np.minimum(2.0**-149 / scales, 1)
    if mode.reduced_split:
        allowance += 4 * float(ml_dtypes.finfo(dtype).smallest_subnormal)
    if bias is not None:
        # A kernel may start its sum from the bias, which then takes part in every rounding.
        share = UNIT + 4 * modes.float32_noise(left.depth)
        share += float(ml_dtypes.finfo(dtype).eps) if mode.reduced_split else 0
        allowance += share * np.abs(bias.astype(f64))
        if rounds_before_bias:
            allowance += _half_ulp(product * (1 + 2.0**-6), dtype)
    return allowance


def _sample(suspicion: Array, usable: Array, side: int) -> list[Array]:
    """Rows and columns: a quarter hold the top suspects, and the rest are spread evenly."""
    chosen = []
    for axis in (1, 0):
        live = np.flatnonzero(usable.any(axis=axis))
        if len(live) > side:
            order = np.argsort(-suspicion.max(axis=axis)[live], kind="stable")
            suspects = order[: side // 4]
            others = np.sort(order[side // 4 :])
            evenly = np.linspace(0, len(others) - 1, side - len(suspects)).astype(int)
            live = live[np.concatenate([suspects, others[evenly]])]
        chosen.append(live)
    return chosen


def _peaks(a: Array, b: Array, weights: Array) -> tuple[Array, int]:
    """Each output's largest partial sum in units of its size, and where the largest of all ends."""
    length = max(1, a.shape[1] // _SEGMENTS)
    count = a.shape[1] // length
    if count == 0 or weights.size == 0:
        return np.zeros(weights.shape), 0
    x, y = (side[:, : count * length].reshape(-1, count, length) for side in (a, b))
    sums = np.cumsum(x.transpose(1, 0, 2) @ y.transpose(1, 2, 0), axis=0)
    sums = np.abs(_weighted(sums, weights))
    return sums.max(axis=0), length * (1 + int(sums.max(axis=(1, 2)).argmax()))


@np.errstate(all="ignore")
def may_not_be_finite(
    left: Operand, right: Operand, mode: Mode, limits: Limits, got: Array
) -> Array:
    """Where `got` is NaN or infinite, and a sound kernel could give that."""
    got = got.astype(f64)
    largest = float(ml_dtypes.finfo(limits.dtype).max)
    reach = np.abs(limits.exact) + limits.slack + limits.allowance
    overflows = (reach > largest) & (got == np.copysign(np.inf, limits.exact))
    # In the worst order, all the terms of one sign come first.
    one_sign = (np.abs(left.exact()) @ np.abs(right.exact()).T + np.abs(limits.product)) / 2
    overflows |= one_sign > (largest if mode.reduced_split else FLOAT32_MAX)
    # Whether an infinity turns into NaN depends on the order, but a NaN element always stays one.
    has_nan = np.logical_or.outer(*(np.isnan(side.values).any(axis=1) for side in (left, right)))
    allowed = np.where(has_nan, np.isnan(got), overflows | ~np.isfinite(limits.exact))
    return allowed & ~np.isfinite(got)
