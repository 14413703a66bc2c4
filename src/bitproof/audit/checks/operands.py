"""`weights/NAME`, for a GEMM in no layer, as in compiled code: it reads the updated weight."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from bitproof import oracle
from bitproof.audit.checks.layers import note_rounding
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.checks.rounding import ROUNDOFF, as_rounding, is_quantized, is_stale
from bitproof.audit.checks.rows import decoded, has_own_scale
from bitproof.audit.events import Array, Gathered, Matrices, Product, Rows
from bitproof.audit.layout import Weight
from bitproof.formats import ELEMENT_FORMATS
from bitproof.judge.claims import require, times

FROM_FLOAT32 = "torchao-gather-bf16-policy"
_LIKE = 0.9  # the cosine from which an operand is taken for a weight
_LEAST = 16  # elements that this rank must hold of a weight's sample
_FORMATS = ("bf16", "e4m3", "e5m2", "e2m1")


@dataclass
class _Matrix:
    weight: Weight
    expert: int
    versions: list[Array]  # its sample as it is now, then as it was in earlier steps
    fresh: bool = False
    stale: bool = False
    gains: list[float] = field(default_factory=list)


class Operands:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._by_shape: dict[tuple[int, ...], list[_Matrix]] = {}
        self._stacked: dict[tuple[int, ...], tuple[list[tuple[_Matrix, int]], Array]] = {}
        self._earlier: dict[tuple[str, int], list[Array]] = {}

    def forget(self) -> None:
        self._earlier.clear()

    def matrices(self, event: Matrices) -> None:
        self._by_shape = defaultdict(list)
        for weight, expert, sample in event.samples:
            now = sample.dense()[: sample.values[0].size]
            if np.unique(now[np.isfinite(now)]).size >= min(_LEAST // 2, now.size):
                seen = self._earlier.get((weight.name, expert), [])
                versions = [now, *(old for old in seen if old.shape == now.shape)]
                self._by_shape[weight.shape[-2:]].append(_Matrix(weight, expert, versions))
        self._stacked = {}
        for shape, some in self._by_shape.items():
            keys = [(matrix, age) for matrix in some for age in range(len(matrix.versions))]
            self._stacked[shape] = keys, np.stack([m.versions[age] for m, age in keys])

    def recognise(self, product: Product) -> Weight | None:
        """The weight that one of the operands was made from."""
        found = []
        for rows, columns in product.steady:
            shape = rows.length, rows.depth
            used = decoded(rows)[:, columns].astype(np.float64)
            for key, turned in ((shape, used.ravel()), (shape[::-1], used.T.ravel())):
                if key in self._stacked:
                    keys, versions = self._stacked[key]
                    cosines = _cosines(turned, versions)
                    best = int(cosines.argmax())
                    found.append((cosines[best], *keys[best], rows, turned))
        if not found or (best_fit := max(found, key=lambda fit: fit[0]))[0] < _LIKE:
            return None
        self._note(*best_fit)
        return best_fit[1].weight

    def end_step(self) -> None:
        matrices = [matrix for some in self._by_shape.values() for matrix in some]
        # Experts may start as copies of each other, so one that is read anew speaks for all.
        fresh = {matrix.weight.name for matrix in matrices if matrix.fresh}
        for matrix in matrices:
            name = matrix.weight.name
            self._earlier[name, matrix.expert] = [matrix.versions[0], *matrix.versions[1:][-1:]]
            if not (matrix.fresh or matrix.stale):
                continue
            with self.ledger.case("weights", name) as check:
                # A reference model may have the old values, but then the new ones are read too.
                problem = "the forward pass read the weight as it was before the update"
                require(check, "the weight that is read", name in fresh, problem)
                for gain in matrix.gains:
                    problem = f"a GEMM decodes it {times(gain)}: its scale is wrong"
                    require(check, "its scale", abs(gain - 1) < ROUNDOFF["e2m1"], problem)
        self._by_shape, self._stacked = {}, {}

    def _note(self, cosine: float, matrix: _Matrix, age: int, rows: Rows, used: Array) -> None:
        held = np.isfinite(matrix.versions[0])
        used, now, best = (x[None, held] for x in (used, matrix.versions[0], matrix.versions[age]))
        element = rows.element
        if not is_quantized(element):  # an emulated GEMM shows its format only by its error
            element = _format_with_error(math.sqrt(max(1 - cosine**2, 1e-12)), element)
        elif has_own_scale(rows):
            matrix.gains.append(float(np.sum(used * best) / np.sum(best * best)))
        stale = bool(age) and is_stale(used, now, best, element)
        matrix.stale |= stale
        matrix.fresh |= not stale
        self.ledger.tally.linear[matrix.weight.name] = matrix.weight.size
        self.ledger.tally.weights.setdefault(matrix.weight.name, (element, matrix.weight.size))


def check_gathered(ledger: Ledger, event: Gathered) -> None:
    """Note how the rows that this rank holds were rounded, and a known finding that they show."""
    if event.shard is None or not (held := event.shard.held[0].all(axis=1)).any():
        return
    own, rows = event.shard.values[0][held].astype(np.float32), event.rows
    if rounding := as_rounding(own, decoded(rows)[held][:, event.columns], rows.element):
        note_rounding(ledger, event.weight.module, "weight", rows.element, rounding)
    if event.encoding_scale is not None:
        fmt, scale = ELEMENT_FORMATS[rows.element], event.encoding_scale.astype(np.float32)
        from_shard, from_copy = (
            np.array_equal(rows.values[held][:, event.columns], oracle.cast(x * scale, fmt))
            for x in (own, own.astype(event.dtype).astype(np.float32))
        )
        if from_shard and not from_copy:  # both are roundings of the weight, so neither is wrong
            with ledger.case("weights", event.weight.name) as check:
                check.findings.add(FROM_FLOAT32)


def _cosines(used: Array, weights: Array) -> Array:
    held = np.isfinite(weights)
    weights = np.where(held, weights, 0)
    sizes = np.sqrt((held @ np.square(used)) * np.square(weights).sum(axis=1))
    cosines = np.nan_to_num(weights @ used / sizes, posinf=0)
    return np.where(held.sum(axis=1) >= min(_LEAST, max(used.size, 4)), cosines, 0)


def _format_with_error(error: float, own: str) -> str:
    """Rounding to nearest errs by about 0.4 of the roundoff."""
    nearest = min(_FORMATS, key=lambda name: abs(math.log(error / (0.4 * ROUNDOFF[name]))))
    return own if nearest == "bf16" else nearest
