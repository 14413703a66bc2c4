"""GEMM operands built from chosen codes and scales, so that no quantizer is involved."""

import numpy as np

from bitproof import oracle


def by_hand(values, powers, spec):
    """`values` are exact in the element format. Tile (i, j) decodes by 2^powers(i, j)."""
    like = oracle.quantize(np.zeros(values.shape, np.float32), spec)
    block, *per_tensor = spec.scales
    i, j = np.indices(like.scales[block.name].shape)
    if block.tile != spec.tile:  # the tile's scale is stored once for each of its rows
        i //= spec.tile[0]
    power = powers(i, j)
    factors = np.ldexp(np.float32(1), power if block.direction == "decode" else -power)
    scales = {block.name: oracle.cast(factors, block.format) if block.format else factors}
    for scale in per_tensor:
        scales[scale.name] = np.full((1, 1), scale.unit, np.float32)
    codes = oracle.pack(oracle.cast(values, spec.format), spec.format)
    return oracle.QuantizedArray(codes, scales, spec, values.shape)


def exactly_summable(rng, specs, sizes, bits):
    """Two operands whose every partial sum is a whole number below 2^bits."""
    m, n, k = sizes
    density = 1.0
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


def draw(rng, shape, family):
    if family == "heavy":
        return rng.standard_t(3, shape).astype(np.float32)
    x = rng.standard_normal(shape, np.float32)
    return abs(x) if family == "positive" else x


def repeated(pool, rows):
    """The rows of `pool` over and over, since quantizing a large matrix in NumPy is slow.

    `pool` holds whole tiles.
    """
    scales = {}
    for scale in pool.spec.scales:
        stored = pool.scales[scale.name]
        count = -(-rows // scale.tile[0]) if scale.tile[0] else 1
        scales[scale.name] = stored[np.arange(count) % len(stored)]
    codes = pool.codes[np.arange(rows) % pool.shape[0]]
    return oracle.QuantizedArray(codes, scales, pool.spec, (rows, pool.shape[1]))
