"""The oracle in the place of a backend, so that golden files judge it like any other."""

from collections.abc import Iterable, Iterator

import numpy as np

from bitproof import oracle
from bitproof.formats import Format
from bitproof.oracle import Array, QuantizedArray
from bitproof.recipes import DelayedScaling, Spec


class Reference:
    name = "oracle"

    def define(self, spec: Spec) -> Spec:
        return spec

    def cast(self, x: Array, fmt: Format) -> Array:
        return oracle.cast(x, fmt)

    def quantize(self, x: Array, spec: Spec, columnwise: bool = False) -> QuantizedArray:
        return oracle.quantize(x, spec, columnwise=columnwise)

    def hadamard(self, x: Array) -> Array:
        return oracle.hadamard(x)

    def swizzle(self, scales: Array) -> Array:
        return oracle.swizzle(scales)

    def delayed(
        self, steps: Iterable[Array], spec: DelayedScaling
    ) -> Iterator[tuple[QuantizedArray, Array, Array]]:
        state = oracle.DelayedState(spec)
        for x in steps:
            q = oracle.quantize(x, spec, scale=float(state.scale))
            state.record(x)
            state.update()
            yield q, np.array(state.scale), state.history.copy()

    def gemm(self, left: QuantizedArray, right: QuantizedArray, dtype: np.dtype) -> Array:
        return oracle.gemm(left, right, dtype=dtype)


ORACLE = Reference()
