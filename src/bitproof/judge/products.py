"""Holds y, dgrad or wgrad of a layer to its high-precision tensors, without knowing the recipe.

If the GEMM that ran has roundings of those tensors as its operands, the result must be that GEMM's
output under the scales that best decode them. Otherwise it must be near the exact product.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from bitproof.formats import ELEMENT_FORMATS
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.ledger import times
from bitproof.judge.rounding import ROUNDOFF, Rounding, as_rounding, is_quantized
from bitproof.oracle import Array, cast, decode

_OUTPUT = 2 * ROUNDOFF["bf16"]  # a result may pass through bf16 before and after its bias
_STRAYS = 0.1  # the share of outputs that may be off, as where a straight-through estimator clips
_MARGIN = 2.5  # times the error of the simulated roundings
_DITHER = (1.0, 0.79, 0.61)  # the scales that are simulated, as shares of the largest


@dataclass(frozen=True)
class Source:
    """Sampled rows of a high-precision tensor, as one side of left @ right^T."""

    rows: Array
    length: int  # the number of rows that it has in all
    element: str = "bf16"  # what the layer rounds it to, as far as that is known
    amax: float | None = None  # of the whole tensor
    scale: float | None = None  # the multiplier in force, under delayed scaling


@dataclass(frozen=True)
class Ran:
    """The same sample of a GEMM that ran inside the layer."""

    shape: tuple[int, int]
    operands: tuple[Array, Array]
    elements: tuple[Sequence[str], Sequence[str]]  # what each may have been rounded to
    product: Array  # its output, less any bias
    bias: Array | float = 0.0

    def transposed(self) -> "Ran":
        shape, operands, elements = self.shape[::-1], self.operands[::-1], self.elements[::-1]
        return Ran(shape, operands, elements, self.product.T, np.transpose(self.bias))


@dataclass(frozen=True)
class Product:
    """What a layer's result should be, without its bias."""

    value: Array
    slack: Array | float  # for each element, or for the norm if no GEMM was matched
    elements: tuple[str, str]
    roundings: tuple[Rounding, Rounding] | None = None
    gain_limit: float = np.inf

    @property
    def norm_slack(self) -> float:
        return float(np.linalg.norm(self.slack))

    @property
    def is_blind(self) -> bool:
        """Whether a result of zeros would pass."""
        return not self.norm_slack < np.linalg.norm(self.value)


def expected_product(left: Source, right: Source, gemms: Iterable[Ran]) -> Product:
    for gemm in gemms:
        for turned in (gemm, gemm.transposed()):
            if product := _from_gemm(left, right, turned):
                return product
    return _from_sources(left, right)


def operand_for(source: Source, gemm: Ran, side: int) -> Array | None:
    """One operand of the GEMM without its padding along K, if it has the source's shape."""
    depth = source.rows.shape[1]
    operand = gemm.operands[side]
    if gemm.shape[side] != source.length or operand.shape[1] < depth or operand[:, depth:].any():
        return None
    return operand[:, :depth]


def _from_gemm(left: Source, right: Source, gemm: Ran) -> Product | None:
    found = []
    for side, source in enumerate((left, right)):
        if (operand := operand_for(source, gemm, side)) is None:
            return None
        tried = ((e, as_rounding(source.rows, operand, e)) for e in gemm.elements[side])
        if not (match := next(((e, r) for e, r in tried if r), None)):
            return None
        found.append(match)
    (left_element, a), (right_element, b) = found
    scales = np.outer(a.scale, b.scale)
    value = gemm.product * scales
    room = np.add.outer(a.scatter + a.bias, b.scatter + b.bias)
    slack = (room * (1 + room) + _OUTPUT) * np.abs(value) + _OUTPUT * np.abs(gemm.bias) * scales
    power = np.square(value)
    gain_limit = sum(
        _pooled(rounding, source.rows, power.sum(axis=axis))
        for rounding, source, axis in ((a, left, 1), (b, right, 0))
    )
    return Product(value, slack, (left_element, right_element), (a, b), gain_limit)


def _pooled(rounding: Rounding, rows: Array, power: Array) -> float:
    """The uncertainty of the mean scale. The scatter of rows that differ averages out."""
    share = power / (power.sum() or 1)
    repeats = len(rows) / np.unique(np.abs(rows).sum(axis=1)).size
    return float(
        np.sqrt(repeats) * np.linalg.norm(share * rounding.scatter) + share @ rounding.bias
    )


@np.errstate(all="ignore")
def _from_sources(left: Source, right: Source) -> Product:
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
    return Product(value, float(limit), (left.element, right.element))


def _rounded(source: Source, dither: float) -> Array:
    """The rows under one scale for the whole tensor, which is the coarsest that a recipe has."""
    rows = source.rows.astype(np.float64)
    fmt = ELEMENT_FORMATS.get(source.element)
    if fmt is None or fmt.bits < 8:  # 4-bit blocks have scales of their own
        step = 2 * max(ROUNDOFF[source.element], ROUNDOFF["bf16"])
        mantissa, exponent = np.frexp(rows * dither)
        return np.ldexp(np.round(2 * mantissa / step) * step / 2, exponent) / dither
    scale = source.scale or dither * fmt.max / (source.amax or np.abs(rows).max() or 1)
    return decode(cast(rows * scale, fmt), fmt) / scale


@np.errstate(all="ignore")
def check_product(
    check: Check, name: str, got: Array, want: Product, bias: Array | None = None
) -> None:
    """`got` is in the dtype that the layer gave it."""
    info = ml_dtypes.finfo(got.dtype)
    offset = np.zeros(()) if bias is None else bias.astype(np.float64)
    product = got.astype(np.float64) - offset
    rounding = _OUTPUT * np.abs(offset) + 2 * float(info.smallest_subnormal)
    rounding = np.broadcast_to(rounding, got.shape)
    size = float(np.linalg.norm(want.value))
    error = np.nan_to_num(np.abs(product - want.value), nan=np.inf, posinf=np.inf)
    gain = float(np.sum(product * want.value) / size**2) if size else 1.0
    if want.roundings:
        wrong = float(np.mean(error > want.slack + rounding))
        limit = want.gain_limit + _OUTPUT + np.linalg.norm(rounding) / (size or 1)
        check.measure(f"{name}, share of outputs that are off", wrong, _STRAYS)
        # The strays are left out, so that they cannot pull the gain.
        kept = np.where(error > want.slack + rounding, 0, want.value)
        drift = abs(np.sum((product - kept) * kept, where=kept != 0)) / (np.sum(kept**2) or 1)
        check.measure(f"{name}, gain", drift, limit)
        sound = wrong <= _STRAYS and drift <= limit
    else:
        limit = want.norm_slack + _OUTPUT * size + np.linalg.norm(rounding)
        check.measure(f"{name}, norm of the error", float(np.linalg.norm(error)), limit)
        sound = bool(np.linalg.norm(error) <= limit)
    if not sound:
        raise Mismatch(_describe(name, product, want, gain))
    if not want.is_blind:
        check.covers.add("values")


def _describe(name: str, product: Array, want: Product, gain: float) -> str:
    precision = " and ".join(dict.fromkeys(want.elements))
    if not np.isfinite(product).all():
        return f"{name} is not finite, though the tensors that it is made from are"
    size = np.linalg.norm(want.value) or 1.0
    rest = np.linalg.norm(product - gain * want.value)
    if rest <= abs(gain) * max(want.norm_slack, _OUTPUT * size):
        quantized = gain > 0 and any(map(is_quantized, want.elements))
        cause = ": a scale that decodes is not the one that encoded" if quantized else ""
        return f"{name} is {times(gain)}{cause}"
    return (
        f"{name} is off by {np.linalg.norm(product - want.value) / size:.1%}, "
        f"and {precision} can explain {want.norm_slack / size:.1%}"
    )
