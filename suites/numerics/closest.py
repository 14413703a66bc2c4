"""Once a quantizer has failed, asks it for more results, to find the definition that it follows."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import inputs
import numpy as np
from variants import nearest

from bitproof.judge.arrays import DTYPES
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.definitions import search
from bitproof.judge.quantizer import check_quantized

# A reciprocal changes about one scale in four, and a tensor may have only one.
_SIZES = 2.0 ** np.linspace(-3, 6, 24)


@cache
def closest(backend, spec):
    rng = np.random.default_rng(0)
    dtypes = DTYPES["fp32"], DTYPES["bf16"]

    def results(arrays):
        found = []
        for x in arrays:
            for part in (x, x[:128, :256].copy()):  # a backend may take only whole tiles
                with suppress(Exception):  # if it crashes, its own case reports that
                    got = backend.quantize(part, nearest(spec))
                    found.append(partial(_matches, backend, part, got))
                    break
        return found

    families = [inputs.normal, inputs.near_ties, *[inputs.normal] * 4]
    ordinary = results(
        (families[i % len(families)](rng, spec, DTYPES["fp32"]) * np.float32(size)).astype(dtype)
        for i, size in enumerate(_SIZES)
        for dtype in dtypes
    )
    hard = [family(rng, spec, dtype) for family in inputs.FAMILIES for dtype in dtypes]
    hard += [family(rng, spec, DTYPES["fp16"]) for family in inputs.IN_FLOAT16]
    return search(spec, ordinary, results(hard))


def _matches(backend, x, got, spec):
    try:
        check_quantized(Check(), x, replace(got, spec=spec), findings=backend.findings)
    except Mismatch:
        return False
    return True
