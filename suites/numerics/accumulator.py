"""Measures how many bits a GEMM's accumulator keeps."""

from functools import cache
from itertools import permutations

import numpy as np
from operands import by_hand

from bitproof.backends import Unsupported
from bitproof.oracle import BF16
from bitproof.oracle.bounds import FLOAT32_BITS

SIZE, DEPTH = 32, 512


@cache
def measured_bits(backend, recipe):
    """Row n sums 2^16, 2^(16-n) and -2^16, and gives 2^(16-n) back only if n + 1 bits are kept.

    The terms come in every order, side by side and far apart, since the order of a sum is unknown.
    The result is a power of two, so the output dtype hides nothing. More than 24 reads as 24.
    """
    spec = recipe.input
    n = np.arange(SIZE).clip(max=FLOAT32_BITS - 1)
    # A narrow format cannot hold 2^8. Each term then gets its own block, and that block's scale.
    in_scales = spec.format.max < 2**8
    block = spec.tile[1]
    kept = np.ones(SIZE, bool)
    for gap in (block if in_scales else 1, 128):
        for big, small, back in permutations([0, gap, 2 * gap]):
            operands = []
            for sign, drop in ((-1, n // 2), (1, n - n // 2)):
                values, powers = np.zeros((2, SIZE, DEPTH), int)
                values[:, [big, small, back]] = 1, 1, sign
                powers[:, [big, back]] = 8
                powers[:, small] = 8 - drop
                if in_scales:
                    operands.append(by_hand(values, lambda i, j, p=powers: p[i, block * j], spec))
                else:
                    operands.append(by_hand(values * 2.0**powers, lambda i, j: 0 * i, spec))
            kept &= np.diag(backend.gemm(*operands, BF16)) == 2.0 ** (16 - n)
    return FLOAT32_BITS if kept.all() else int(kept.argmin())


def bits_for_bounds(backend, recipe):
    """The measured width. A backend that keeps fewer bits than it must gets no looser bound."""
    least = backend.least_bits(recipe)
    if least == FLOAT32_BITS:
        return least
    try:
        return max(least, measured_bits(backend, recipe))
    except Unsupported:
        return least
