"""Families of inputs. Each takes a generator, the spec under test and a dtype."""

import ml_dtypes
import numpy as np

from bitproof import oracle
from bitproof.formats import E4M3
from bitproof.recipes import NVFP4Scaling

# Whole blocks of 16 and 32 both ways, and blocks of 128 with a ragged edge.
SHAPE = (160, 288)
ROWS, COLUMNS = np.indices(SHAPE)
# One element in every run of 16, along rows and down columns: it sets the amax of every block.
ANCHORS = (ROWS - COLUMNS) % 16 == 0


def signs(rng, shape=SHAPE):
    return rng.choice([-1.0, 1.0], shape)


def grid(fmt):
    """The finite, non-negative values of a format, ascending."""
    values = oracle.decode(np.arange(2 ** (fmt.bits - 1)), fmt).astype(np.float64)
    return values[np.isfinite(values)]


def midpoints(fmt):
    return (grid(fmt)[:-1] + grid(fmt)[1:]) / 2


def nudge(x, ulps):
    """Away from zero by this many units in the last place."""
    bits = f"i{x.itemsize}"
    return (x.view(bits) + np.where(x == 0, 0, ulps).astype(bits)).view(x.dtype)


def with_unit_scale(x, spec):
    """Set the anchors so that the multiplier is 1 in nearly every block."""
    x = np.where(ANCHORS, np.copysign(spec.format.max, x), x)
    if isinstance(spec, NVFP4Scaling):
        x[0, 0] *= E4M3.max
    return x


def normal(rng, spec, dtype):
    return rng.standard_normal(SHAPE).astype(dtype)


def heavy_tailed(rng, spec, dtype):
    return np.clip(rng.standard_cauchy(SHAPE) * 0.02, -6e4, 6e4).astype(dtype)


def negative(rng, spec, dtype):
    return (-np.abs(rng.standard_normal(SHAPE)) + 0.25).astype(dtype)


def ties(rng, spec, dtype):
    """Midpoints between codes, and their two neighbours in the input dtype."""
    x = with_unit_scale(rng.choice(midpoints(spec.format), SHAPE) * signs(rng), spec)
    return nudge(x.astype(dtype), np.where(ANCHORS, 0, rng.integers(-1, 2, SHAPE)))


def near_ties(rng, spec, dtype):
    """Ties under an inexact scale, where any other order of operations picks other codes."""
    x = ties(rng, spec, np.dtype(np.float32)) * rng.uniform(0.5, 1)
    return x.astype(dtype)


def scale_ties(rng, spec, dtype):
    """Block maxima that put an E4M3 block scale on a midpoint, down to the subnormal ones."""
    per_tile = rng.choice(midpoints(E4M3), (SHAPE[0] // 16, SHAPE[1] // 16))
    per_tile[0, 0] = E4M3.max
    x = np.where(ANCHORS, 1, rng.uniform(0, 1, SHAPE)) * per_tile[ROWS // 16, COLUMNS // 16]
    return (x * signs(rng) * 6 * rng.uniform(0.5, 1)).astype(dtype)


def scale_edges(rng, spec, dtype):
    """Row maxima within a few ulps of each place where a scale rule steps to the next power."""
    top = spec.format.max
    rows = np.arange(SHAPE[0])
    rounds_up = 2 - 2.0 ** -(spec.format.mantissa_bits + 1)
    edges = np.array([top / 2**spec.format.emax, 1, rounds_up])[rows % 3]
    amax = (edges * 2.0 ** (-12 - rows // 27 - 1)).astype(dtype)
    amax = nudge(amax, rows // 3 % 9 - 4)
    amax[0] = nudge((edges[:1] * 2.0**-12).astype(dtype), 2)[0]  # the tensor's own amax
    x = np.where(ANCHORS, 1, rng.uniform(0, 0.9, SHAPE)) * amax.astype(np.float64)[:, None]
    return (x * signs(rng)).astype(dtype)


def zero_blocks(rng, spec, dtype):
    x = rng.standard_normal(SHAPE)
    x[:128, 128:256] *= 0  # keeps the signs: half are -0
    x[rng.integers(SHAPE[0])] = x[:, rng.integers(SHAPE[1])] = 0
    x[128:144, :16] *= 2.0**-20  # a block whose NVFP4 scale rounds to zero
    return x.astype(dtype)


def zeros(rng, spec, dtype):
    return (0.0 * signs(rng)).astype(dtype)


def subnormal(rng, spec, dtype):
    return (rng.uniform(-1, 1, SHAPE) * float(ml_dtypes.finfo(dtype).smallest_normal)).astype(dtype)


def tiny(rng, spec, dtype):
    """An amax so small that format maximum / amax overflows float32, with zeros among the rest."""
    x = rng.uniform(-16, 16, SHAPE) * (rng.random(SHAPE) < 0.9)
    return (x * float(ml_dtypes.finfo(dtype).smallest_normal)).astype(dtype)


def huge(rng, spec, dtype):
    x = rng.uniform(-1, 1, SHAPE) * 2.0 ** -(ROWS // 32 + COLUMNS // 64)
    x[0, 0] = -1
    return (x * float(ml_dtypes.finfo(dtype).max)).astype(dtype)


def wide(rng, spec, dtype):
    """Every binade of the dtype, rising along rows and down columns."""
    info = ml_dtypes.finfo(dtype)
    place = (ROWS / SHAPE[0] + COLUMNS / SHAPE[1]) / 2
    exponents = np.floor(info.minexp + place * (info.maxexp - info.minexp))
    return (rng.uniform(-1, 1, SHAPE) * 2.0**exponents).astype(dtype)


def _sprinkled(rng, dtype, value):
    """Normal data with `value` at each of a block's 32 positions, along rows and down columns."""
    x = rng.standard_normal(SHAPE)
    x[np.arange(32), 32 + np.arange(32)] = value * signs(rng, 32)
    return x.astype(dtype)


def nan(rng, spec, dtype):
    return _sprinkled(rng, dtype, np.nan)


def inf(rng, spec, dtype):
    return _sprinkled(rng, dtype, np.inf)


FAMILIES = (
    *(normal, heavy_tailed, negative, ties, near_ties, scale_ties, scale_edges),
    *(zero_blocks, zeros, subnormal, tiny, huge, wide, nan, inf),
)
IN_FLOAT16 = (ties, subnormal, huge)


def exact_under_hadamard(x):
    """x as bf16, changed just enough that its 16-point sums down columns are exact in any order.

    The hardware chooses that order. Each run of 16 keeps the 19 bits below its largest magnitude.
    With 4 more bits for carries, every partial sum then fits float32.
    """
    matrix = oracle.tensor.as_matrix(x).astype(oracle.BF16).astype(np.float64)
    finite = np.isfinite(matrix)
    limit = 2.0**125  # no partial sum overflows
    matrix = np.where(finite, np.clip(matrix, -limit, limit), matrix)
    amax = oracle.tensor.tile_amax(np.where(finite, matrix, 0), (16, 1), skip_nan=True)
    unit = oracle.tensor.spread(np.ldexp(1.0, np.frexp(amax)[1] - 19), (16, 1), matrix.shape)
    return (np.trunc(matrix / unit) * unit).astype(oracle.BF16).reshape(x.shape)
