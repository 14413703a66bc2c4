"""Finds out why codes do not give back their original, and which stored tensor is to blame."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bitproof.formats import E4M3, E5M2
from bitproof.judge.check import first
from bitproof.judge.claims import times
from bitproof.judge.weights.coded import Coded, widened
from bitproof.judge.weights.fit import Fit, fit, half_step, slack_of
from bitproof.oracle import Array, pack, unpack
from bitproof.oracle.layouts import swizzled_position

NOT_NEAREST = "codes are not the nearest ones"
_WINDOW = 2**20  # elements on which a cause is tried


@dataclass(frozen=True)
class Blame:
    tensor: str
    cause: str  # the same words wherever this has happened
    detail: str = ""


def window(coded: Coded, row: int = 0) -> slice:
    """Some whole rows of tiles, from the one that holds `row`."""
    height = coded.tile[0] if coded.tile[0] < len(coded.codes) else 1
    count = max(_WINDOW // coded.shape[1] // height, 1) * height
    start = row // height * height if count < len(coded.codes) else 0
    return slice(start, min(start + count, len(coded.codes)))


@np.errstate(all="ignore")
def blame(x: Array, coded: Coded, found: Fit) -> Blame:
    rows = window(coded, first(found.off_tiles)[0])
    if not coded.values(rows).any():
        return Blame(coded.names.codes, "the codes are all zero")
    for culprit, mended in _slips(coded, found):
        if not fit(x, mended, rows).off and np.isfinite(mended.scales).all():
            return culprit
    if x.shape[0] == x.shape[1] and not fit(x.T, coded, rows).off:
        return Blame(coded.names.codes, "the weight is transposed")
    return wrong_scales(x, coded, found, rows) or _wrong_codes(x, coded, found, rows)


def _slips(coded: Coded, found: Fit) -> Iterator[tuple[Blame, Coded]]:
    """Each known mistake, with the matrix as it would be without it."""
    names, scales = coded.names, coded.scales
    if names.factor and coded.factor:
        yield Blame(names.factor, "the scale is inverted"), replace(coded, factor=1 / coded.factor)
    down, across = scales.shape
    layouts = {"the scales are inverted": 1 / scales}
    if min(scales.shape) > 1:
        layouts["the scales are transposed"] = scales.reshape(across, down).T
        layouts["the scales are transposed, and reshaped"] = scales.T.reshape(down, across)
    if coded.kind != "float" and not (down % 128 or across % 4):
        at = swizzled_position(np.arange(down)[:, None], np.arange(across), across)
        layouts["the scales are swizzled, as for a GEMM"] = scales.ravel()[at]
    for cause, other in layouts.items():
        yield Blame(names.scales, cause), replace(coded, scales=other)
    if len(pair := np.flatnonzero(coded.down(np.logical_or, found.off_tiles).any(axis=1))) == 2:
        swapped = scales.copy()
        swapped[pair] = scales[pair[::-1]]
        culprit = Blame(names.scales, "two rows of scales are swapped", "{} and {}".format(*pair))
        yield culprit, replace(coded, scales=swapped)
    if coded.format.bits == 8:
        other_format = E5M2 if coded.format == E4M3 else E4M3
        yield (
            Blame(names.codes, f"its codes are {other_format}"),
            replace(coded, format=other_format),
        )
        return
    nibbles = coded.codes << 4 | coded.codes >> 4
    yield Blame(names.codes, "the nibbles of each byte are swapped"), replace(coded, codes=nibbles)
    for run in (size for size in (16, 32) if not coded.shape[1] % size):
        halves = unpack(coded.codes, coded.format, coded.shape[1]).reshape(-1, run // 2, 2)
        codes = pack(halves.transpose(0, 2, 1).reshape(coded.shape), coded.format)
        cause = f"each byte holds elements j and j + {run // 2}, as in GGUF"
        yield Blame(names.codes, cause), replace(coded, codes=codes)


@np.errstate(all="ignore")
def wrong_scales(x: Array, coded: Coded, found: Fit, rows: slice) -> Blame | None:
    """If each tile's codes are the nearest ones under some scale, the scales are to blame."""
    original, values = widened(x[rows]), coded.values(rows)
    sizes = np.abs(values)
    room = half_step(sizes, coded) + np.float32(2 * slack_of(coded)) * sizes
    least = np.where(sizes == coded.format.max, 0, np.abs(original) / (sizes + room))
    most = np.where(sizes == 0, np.inf, original * np.sign(values) / (sizes - room))
    least = coded.down(np.maximum, coded.across(np.maximum, least))
    most = coded.down(np.minimum, coded.across(np.minimum, most))
    if not (least <= most).all():
        return None
    stored = coded.down(np.maximum, coded.row_factors(rows))
    products, powers = (
        coded.down(np.add, coded.across(np.add, values * other)) for other in (original, values)
    )
    off = coded.down(np.logical_or, found.off_tiles)
    here = coded.down(np.logical_or, found.off_tiles[rows])
    if np.nanmax(least / stored) <= np.nanmin(most / stored) and (off.sum() > 1 or off.all()):
        ratio = np.median((stored * powers / products)[here])
        name = coded.names.factor or coded.names.scales
        return Blame(name, "a scale is wrong by one factor", f"the weight decodes {times(ratio)}")
    at = first(here)
    how = times(float(stored[at] * powers[at] / products[at])) if powers[at] else "wrong"
    count = "1 scale is" if off.sum() == 1 else f"{off.sum()} scales are"
    detail = f"{count} wrong of {off.size}. The first, at {list(first(off))}, is {how}"
    return Blame(coded.names.scales, "scales do not belong to their codes", detail)


def _wrong_codes(x: Array, coded: Coded, found: Fit, rows: slice) -> Blame:
    original, decoded = widened(x[rows]), coded.decoded(rows)
    names = coded.names
    if np.array_equal(np.sign(decoded), -np.sign(original) * (decoded != 0)) and decoded.any():
        return Blame(names.factor or names.scales, "the signs are flipped")
    if (coded.row_factors(rows) < 0).any():
        return Blame(names.scales, "a scale is negative")
    if (np.abs(decoded) <= np.abs(original) * (1 + slack_of(coded))).all() and decoded.any():
        return Blame(names.codes, "the codes are rounded toward zero")
    if not np.vdot(original, decoded) > 0.5 * np.linalg.norm(original) * np.linalg.norm(decoded):
        return Blame(names.codes, "the codes are those of another tensor, or in another order")
    row, tile = first(found.off_tiles)
    span = slice(tile * coded.tile[1], (tile + 1) * coded.tile[1])
    right, got = (each[row - rows.start, span] for each in (original, decoded))
    column = int(np.argmax(np.abs(got - right)))
    detail = f"at [{row}, {span.start + column}], {right[column]:.6g} decodes to {got[column]:.6g}"
    return Blame(names.codes, NOT_NEAREST, detail)
