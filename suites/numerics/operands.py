"""GEMM operands made by hand, so that a GEMM is judged apart from any quantizer."""

import numpy as np

from bitproof import oracle
from bitproof.formats import E4M3
from bitproof.oracle.tensor import NVFP4_RANGE


def by_hand(values, powers, spec):
    """`values` are exact in the element format. Tile (i, j) decodes by 2^powers(i, j)."""
    like = oracle.quantize(np.zeros(values.shape, np.float32), spec)
    name, *second = spec.scale_names
    i, j = np.indices(like.scales[name].shape)
    power = powers(i // spec.tile[0] if second else i, j)
    scales = {
        name: {
            "scale_inv": np.ldexp(np.float32(1), power),
            "scale": np.ldexp(np.float32(1), -power),
            "scale_e8m0": (power + 127).astype(np.uint8),
            "scale_e4m3": oracle.cast(np.ldexp(np.float32(1), power), E4M3),
        }[name]
    }
    for key in second:
        scales[key] = np.full((1, 1), NVFP4_RANGE if key == "amax" else 1, np.float32)
    codes = oracle.pack(oracle.cast(values, spec.format), spec.format)
    return oracle.Quantized(codes, scales, spec, values.shape)


def exactly_summable(rng, specs, sizes, bits):
    """Two operands whose every partial sum is a whole number below 2^bits."""
    (m, n, k), density = sizes, 1.0
    table = rng.integers(0, 3, (2, max(m, n), k))
    while True:
        left, right = (
            by_hand(
                rng.choice([-6, -4, -3, -2, -1, 1, 2, 3, 4, 6], (rows, k))
                * (rng.random((rows, k)) < density),
                lambda i, j, side=side: table[side, i, j],
                spec,
            )
            for side, (rows, spec) in enumerate(zip((m, n), specs, strict=True))
        )
        if (abs(left.exact()) @ abs(right.exact()).T).max() < 2**bits:
            return left, right
        density /= 2
