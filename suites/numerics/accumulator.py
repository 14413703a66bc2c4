"""Measures how many bits a GEMM's accumulator keeps, and how often it is promoted to float32."""

from itertools import permutations

import numpy as np
from operands import by_hand

from bitproof.oracle import BF16
from bitproof.oracle.bounds import FLOAT32_BITS

SIZE = 32
ROWS = np.arange(SIZE)
LONG = 4096


def survives(kernel, depth, big, small, back, n):
    """Row i sums 2^16, 2^(16-n[i]) and -2^16 at these places. Does the small term come back?

    The result is a power of two, so the output dtype hides nothing.
    """
    spec = kernel.recipe.input
    operands = []
    for sign, drop in ((-1, n // 2), (1, n - n // 2)):
        values, powers = np.zeros((2, SIZE, depth), int)
        values[:, [big, back]] = 1, sign
        powers[:, [big, back]] = 8
        values[ROWS, small] = 1
        powers[ROWS, small] = 8 - drop
        if needs_scales(spec):
            operands.append(by_hand(values, lambda i, j, p=powers: p[i, spec.tile[1] * j], spec))
        else:
            operands.append(by_hand(values * 2.0**powers, lambda i, j: 0 * i, spec))
    return np.diag(kernel(*operands, BF16)) == 2.0 ** (16 - n)


def needs_scales(spec):
    """A narrow format cannot hold 2^8. Each term then gets a block and a scale of its own."""
    return spec.format.max < 2**8


def measured_bits(kernel):
    """A term of 2^-n times the largest comes back only if n + 1 bits are kept.

    The terms come in every order, side by side and far apart, since the order of a sum is unknown.
    More than 24 reads as 24.
    """
    spec = kernel.recipe.input
    n = ROWS.clip(max=FLOAT32_BITS - 1)
    kept = np.ones(SIZE, bool)
    for gap in (spec.tile[1] if needs_scales(spec) else 1, 128):
        for places in permutations([0, gap, 2 * gap]):
            kept &= survives(kernel, 512, *places, n)
    return FLOAT32_BITS if kept.all() else int(kept.argmin())


def measured_interval(kernel):
    """After how many terms a narrow accumulator is emptied, rounded up to a power of two.

    A term that only float32 can keep beside the first one comes back if it is in another run of
    the accumulator. LONG means never. A slice of split-K reads as a promotion, and acts as one.
    """
    distances = 32 << ROWS.clip(max=6)
    kept = survives(kernel, LONG, 0, distances, LONG - 1, np.full(SIZE, FLOAT32_BITS - 1))
    return int(distances[kept].min(initial=LONG))
