"""Compares y, dgrad or wgrad of a layer with its high-precision tensors, whatever the recipe.

If a GEMM ran on roundings of those tensors, the result must be the product of that GEMM's operands
under the scales that best decode them. Otherwise it must be near the exact product.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from bitproof.audit.checks.rounding import ROUNDOFF, Rounding, as_rounding, is_quantized
from bitproof.audit.checks.rows import decoded, operand_of
from bitproof.audit.events import Candidate, Rows, Source
from bitproof.formats import ELEMENT_FORMATS
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.claims import times
from bitproof.oracle import Array, cast, decode
from bitproof.oracle.limits import limits_of
from bitproof.oracle.modes import float32_noise

_OUTPUT = 2 * ROUNDOFF["bf16"]  # a result may pass through bf16 before and after its bias
_MARGIN = 2.5  # times the error of the simulated roundings
_DITHER = (1.0, 0.79, 0.61)  # the scales that are simulated, as shares of the largest
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Relu": lambda x: np.maximum(x, 0),
    "Gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "Silu": lambda x: x / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@dataclass(frozen=True)
class Side:
    """Sampled rows of a high-precision tensor, as one side of left @ right^T."""

    rows: Array
    element: str = "bf16"  # what the layer rounds it to, as far as that is known
    amax: float = 0.0  # of the whole tensor, or 0 if that is not known


@dataclass(frozen=True)
class Ran:
    """The same rows of the operands of a GEMM that ran inside the layer."""

    operands: tuple[Array, Array]
    elements: tuple[Sequence[str], Sequence[str]]  # what each may have been rounded to
    candidate: Candidate


@dataclass(frozen=True)
class Expected:
    """What a layer's result should be, without its bias."""

    value: Array
    slack: Array | float  # for each element, or for the norm if no GEMM was matched
    elements: tuple[str, str]
    roundings: tuple[Rounding, Rounding] | None = None
    gain_limit: float = np.inf
    ran: Ran | None = None
    # If the GEMM's operands need no further scale: their product, and how far its gain may be off.
    own: tuple[Array, float] | None = None

    @property
    def norm_slack(self) -> float:
        return float(np.linalg.norm(self.slack))

    @property
    def is_blind(self) -> bool:
        """Whether a result of zeros would pass."""
        return not self.norm_slack < np.linalg.norm(self.value)


def side_of(source: Source, rows: Rows | None = None) -> Side:
    return Side(
        decoded(rows or source.rows),
        source.rows.element,
        0.0 if source.size is None else float(source.size[0]),
    )


def as_fp8(side: Side, tensor: str) -> Side:
    element = "e5m2" if tensor == "gradient" else "e4m3"
    return replace(side, element=max(side.element, element, key=ROUNDOFF.__getitem__))


def expected_product(left: Side, right: Side, gemms: Iterable[Ran] = ()) -> Expected:
    matches = [found for gemm in gemms if (found := _from_gemm(left, right, gemm))]
    # Coarse formats let unrelated rows pass for roundings, when most of their elements underflow.
    return min(matches, key=_distance) if matches else _from_sources(left, right)


def _distance(expected: Expected) -> float:
    return sum(rounding.error for rounding in expected.roundings or ())


def _from_gemm(left: Side, right: Side, gemm: Ran) -> Expected | None:
    found = []
    for side, operand, elements in zip((left, right), gemm.operands, gemm.elements, strict=True):
        tried = ((e, as_rounding(side.rows, operand, e, side.amax)) for e in elements)
        if not (match := next(((e, r) for e, r in tried if r), None)):
            return None
        found.append(match)
    (left_element, a), (right_element, b) = found
    x, y = (operand.astype(np.float64) for operand in gemm.operands)
    scales = np.outer(a.scale, b.scale)
    value = x @ y.T * scales
    room = np.add.outer(a.scatter + a.bias, b.scatter + b.bias)
    # Where terms cancel, the errors of the sum outweigh those of its rounding.
    spread = np.sqrt(np.square(x) @ np.square(y).T) * scales
    summing = ROUNDOFF["bf16"] + 8 * float32_noise(x.shape[1])
    slack = (room * (1 + room) + _OUTPUT) * np.abs(value) + summing * spread
    power = np.square(value)
    gain_limit = sum(
        _pooled(rounding, side.rows, power.sum(axis=axis))
        for rounding, side, axis in ((a, left, 1), (b, right, 0))
    )
    is_decoded = all((np.abs(r.scale - 1) <= r.scatter + r.bias).all() for r in (a, b))
    noise = np.linalg.norm(summing * spread) / (np.linalg.norm(value) or 1) / np.sqrt(value.size)
    own = (x @ y.T, float(noise)) if is_decoded else None
    return Expected(value, slack, (left_element, right_element), (a, b), gain_limit, gemm, own)


def on_tensor_cores(want: Expected, dtype: np.dtype) -> Expected | None:
    """With room for what the GEMM's own accumulator loses. That takes long to find."""
    if not (want.ran and want.roundings) or want.ran.candidate.mode.accumulation == "emulated":
        return None
    gemm = want.ran.candidate
    limits = limits_of(operand_of(gemm.left), operand_of(gemm.right), gemm.mode, dtype)
    scales = np.outer(want.roundings[0].scale, want.roundings[1].scale)
    slack = want.slack + limits.slack[:, : want.value.shape[1]] * scales
    gain = max(map(abs, limits.gain))
    own = want.own and (want.own[0], want.own[1] + gain)
    return replace(want, slack=slack, gain_limit=want.gain_limit + gain, own=own)


def _pooled(rounding: Rounding, rows: Array, power: Array) -> float:
    """The uncertainty of the mean scale. The scatter of rows that differ averages out."""
    if not rounding.bias.any():
        return 0.0
    share = power / (power.sum() or 1)
    repeats = len(rows) / np.unique(np.abs(rows).sum(axis=1)).size
    return float(
        np.sqrt(repeats) * np.linalg.norm(share * rounding.scatter) + share @ rounding.bias
    )


def _from_sources(left: Side, right: Side) -> Expected:
    """The limit comes from rounding these very rows, so errors that add up coherently count."""
    a, b = left.rows.astype(np.float64), right.rows.astype(np.float64)
    value = a @ b.T
    units = [max(ROUNDOFF[side.element], ROUNDOFF["bf16"]) for side in (left, right)]
    errors = [np.linalg.norm(_rounded(left, d) @ _rounded(right, d).T - value) for d in _DITHER]
    # A Hadamard transform spreads each error over its 16 terms.
    width = 16 if max(units) >= ROUNDOFF["e2m1"] else 1
    powers = (np.add.reduceat(np.square(x), np.arange(0, x.shape[1], width), 1) for x in (a, b))
    noise = np.sqrt(np.einsum("mk,nk->", *powers) / width) * math.hypot(*units) / 2
    limit = (_MARGIN + 4 / np.sqrt(value.size)) * max(*errors, noise)
    limit = max(limit, sum(units) * np.linalg.norm(value))
    return Expected(value, float(limit), (left.element, right.element))


def _rounded(side: Side, dither: float) -> Array:
    """The rows under one scale for the whole tensor, which is the coarsest that a recipe has."""
    rows = side.rows.astype(np.float64)
    fmt = ELEMENT_FORMATS.get(side.element)
    if fmt is None or fmt.bits < 8:  # 4-bit blocks have scales of their own
        step = 2 * max(ROUNDOFF[side.element], ROUNDOFF["bf16"])
        mantissa, exponent = np.frexp(rows * dither)
        return np.ldexp(np.round(2 * mantissa / step) * step / 2, exponent) / dither
    scale = dither * fmt.max / (side.amax or np.abs(rows).max() or 1)
    return decode(cast(rows * scale, fmt), fmt) / scale


def check_product(
    check: Check,
    name: str,
    got: Array,
    want: Expected,
    bias: Array | None = None,
    excused: Array | None = None,
) -> None:
    """`got` is in the dtype that the layer gave it. The elements of `excused` may be anything."""
    info = ml_dtypes.finfo(got.dtype)
    offset = np.zeros(()) if bias is None else bias.astype(np.float64)
    product = got.astype(np.float64) - offset
    rounding = _OUTPUT * np.abs(offset) + 2 * float(info.smallest_subnormal)
    rounding = np.broadcast_to(rounding, got.shape)
    size = float(np.linalg.norm(want.value))
    error = np.nan_to_num(np.abs(product - want.value), nan=np.inf, posinf=np.inf)
    if want.roundings:
        shares = error / (want.slack + rounding)
        kept = np.ones(got.shape, bool) if excused is None else ~excused | (shares <= 1)
        worst = float(shares[kept].max(initial=0))
        value = want.value[kept]
        drift = abs((product[kept] - value) @ value) / (value @ value or 1)
        limit = want.gain_limit + _OUTPUT + np.linalg.norm(rounding) / (size or 1)
        # With few outputs, the errors of the sums do not average out.
        limit += np.min(np.asarray(want.slack)) / (size or 1)
        measures = {"largest error, as a share of its limit": (worst, 1.0), "gain": (drift, limit)}
        if want.own:
            value = want.own[0][kept]
            drift = abs((product[kept] - value) @ value) / (value @ value or 1)
            limit = want.own[1] + _OUTPUT + np.linalg.norm(rounding) / (size or 1)
            measures["gain over its GEMM"] = drift, limit
    else:
        limit = want.norm_slack + _OUTPUT * size + np.linalg.norm(rounding)
        measures = {"norm of the error": (float(np.linalg.norm(error)), limit)}
    for what, pair in measures.items():
        check.measure(f"{name}, {what}", *pair)
    if not all(found <= bound for found, bound in measures.values()):
        raise Mismatch(_describe(name, product, want))


def check_cast(check: Check, side: Side, values: Array, element: str) -> Rounding:
    """`values` are codes under their own scales. They must be a rounding of `side` as they are."""
    if (rounding := as_rounding(side.rows, values, element, side.amax)) is None:
        raise Mismatch(f"a cast to {element} does not give a rounding of its input")
    power = np.square(values.astype(np.float64)).sum(axis=1)
    gain = float(power @ (1 / rounding.scale) / power.sum()) if power.any() else 1.0
    limit = _pooled(rounding, side.rows, power) + ROUNDOFF["bf16"]
    check.measure("gain of a cast", abs(gain - 1), limit)
    if abs(gain - 1) > limit:
        cause = "a scale that decodes is not the one that encoded"
        raise Mismatch(f"a cast to {element} is {times(gain)}: {cause}")
    return rounding


def _describe(name: str, product: Array, want: Expected) -> str:
    precision = " and ".join(dict.fromkeys(want.elements))
    if not np.isfinite(product).all():
        return f"{name} is not finite, though the tensors that it is made from are"
    size = np.linalg.norm(want.value) or 1.0
    gain = float(np.sum(product * want.value) / size**2)
    rest = np.linalg.norm(product - gain * want.value)
    if abs(gain - 1) > _OUTPUT and rest <= abs(gain) * max(want.norm_slack, _OUTPUT * size):
        quantized = gain > 0 and any(map(is_quantized, want.elements))
        cause = ": a scale that decodes is not the one that encoded" if quantized else ""
        return f"{name} is {times(gain)}{cause}"
    error = np.linalg.norm(product - want.value)
    if error <= want.norm_slack:
        return f"some elements of {name} are further off than {precision} can explain"
    explained = want.norm_slack / size
    return f"{name} is off by {error / size:.1%}, and {precision} can explain {explained:.1%}"
