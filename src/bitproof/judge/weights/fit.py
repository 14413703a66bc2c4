"""One pass over a matrix: is each code the nearest one under its stored scale?"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from bitproof.formats import E4M3
from bitproof.judge.weights.coded import ALL, Coded, widened
from bitproof.oracle import BF16, Array, cast, decode
from bitproof.recipes import NVFP4_RANGE

_CHUNK = 2**16  # elements. The arrays of one pass then stay in the cache
_BF16 = 1.05 * 2.0**-8  # one rounding to bf16, and a few to float32
_EXPONENT = 0x7F800000
_SAMPLE = 64, 256  # rows and columns on which the format's own error is measured


@dataclass(frozen=True)
class Fit:
    off: int  # codes that are not the nearest
    error: float  # relative to the norm of the original
    off_tiles: Array  # for each row, whether each of its tiles has such a code
    amax: Array  # of the same


def slack_of(coded: Coded) -> float:
    """How far an exporter's arithmetic may move a scaled element, as a share of it.

    Many round it to bf16 before the cast. One with bf16 scales may have rounded those twice more.
    """
    some = coded.scales.ravel()[:64]
    in_bf16 = coded.kind == "float" and (some == some.astype(BF16)).all()
    return _BF16 * (3 if in_bf16 and (np.frexp(some)[0] != 0.5).any() else 1)


def half_step(sizes: Array, coded: Coded) -> Array:
    """Half the distance between the codes around each float32 magnitude."""
    power = np.maximum(sizes, np.float32(2.0**coded.format.emin)).view(np.int32)
    power &= _EXPONENT
    half = power.view(np.float32)
    half *= np.float32(2.0 ** -(coded.format.mantissa_bits + 1))
    return half


def fit(x: Array, coded: Coded, rows: slice = ALL) -> Fit:
    start, stop, _ = rows.indices(len(x))
    step = max(_CHUNK // x.shape[1], 1)
    chunks = [slice(at, min(at + step, stop)) for at in range(start, stop, step)]
    one = partial(_fit_rows, x, coded, np.float32(slack_of(coded)))
    off, squares, power, off_tiles, amax = zip(*_pool().map(one, chunks), strict=True)
    error = np.sqrt(sum(squares) / sum(power)) if sum(power) else 0.0
    return Fit(sum(off), float(error), np.concatenate(off_tiles), np.concatenate(amax))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 4))


@np.errstate(all="ignore")
def _fit_rows(
    matrix: Array, coded: Coded, slack: np.float32, rows: slice
) -> tuple[int, float, float, Array, Array]:
    x, values, factors = widened(matrix[rows]), coded.values(rows), coded.row_factors(rows)
    spread = coded.spread(factors)
    work = np.abs(x)
    amax = coded.across(np.maximum, work)
    np.multiply(values, spread, out=work)
    work -= x
    squares, power = float(np.vdot(work, work)), float(np.vdot(x, x))
    x /= spread
    if not factors.all():  # any code will do. Whether zero is the right scale is judged elsewhere
        x = np.where(spread == 0, values, x)
    top = np.float32(coded.format.max)
    np.clip(x, -top, top, out=x)
    np.abs(x, out=work)
    limit = half_step(work, coded)
    work *= slack
    limit += work
    x -= values
    near = np.abs(x, out=x) <= limit
    if near.all():
        return 0, squares, power, np.zeros(amax.shape, bool), amax
    off = ~near
    return int(off.sum()), squares, power, coded.across(np.logical_or, off), amax


@np.errstate(all="ignore")
def expected_error(x: Array, coded: Coded, amax: Array) -> float:
    """The error on a sample, under the least scales that clip nothing. `amax` is a `Fit`'s."""
    fmt = coded.format
    rows = np.unique(np.linspace(0, len(x) - 1, _SAMPLE[0]).astype(int))
    tiles = coded.down(np.maximum, amax)
    scales = tiles[rows // coded.tile[0]] / np.float32(fmt.max)
    if coded.kind == "mx":
        scales = np.exp2(np.ceil(np.log2(scales)))
    elif coded.kind == "nvfp4":
        factor = tiles.max() / np.float32(NVFP4_RANGE)
        scales = decode(cast(scales / factor, E4M3), E4M3) * factor
    columns = np.arange(0, x.shape[1], -(-x.shape[1] // _SAMPLE[1]) | 1)
    scales = scales[:, columns // coded.tile[1]]
    sample = widened(x[np.ix_(rows, columns)])
    back = np.where(scales > 0, decode(cast(sample / scales, fmt), fmt) * scales, 0)
    return float(np.nan_to_num(np.linalg.norm(back - sample) / np.linalg.norm(sample)))
