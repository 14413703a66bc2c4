"""Recognises a weight among the operands of a GEMM that is in no layer, as in compiled code."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from bitproof.audit.models import Models, Slot
from bitproof.audit.operators import Part
from bitproof.audit.record import Tally
from bitproof.audit.sampling import Array, grid, lines, sample
from bitproof.judge.ledger import Ledger, require, times
from bitproof.judge.rounding import ROUNDOFF, is_quantized, is_stale

_LIKE = 0.9  # the cosine from which an operand is taken for a weight
_LEAST = 16  # elements that this rank must hold of a weight's sample
_EXPERTS = 4  # that are sampled of a 3-D weight
_FORMATS = ("bf16", "e4m3", "e5m2", "e2m1")


@dataclass
class _Weight:
    slot: Slot
    expert: int
    size: int
    versions: list[Array]  # its sample as it is now, then as it was in earlier steps
    fresh: bool = False
    stale: bool = False
    gains: list[float] = field(default_factory=list)


class Operands:
    def __init__(self, ledger: Ledger, tally: Tally, models: Models) -> None:
        self.ledger = ledger
        self.tally = tally
        self.models = models
        self._by_shape: dict[tuple[int, ...], list[_Weight]] | None = None
        self._earlier: dict[tuple[int, int], list[Array]] = {}

    def recognise(self, part: Part) -> tuple[str, str] | None:
        """The name of the weight that is the right operand, and what it was rounded to."""
        shape = part.shape[1], part.right.depth
        used = part.right.exact()[:, lines(shape[1])]
        found = [
            (_cosine(turned.ravel(), version), age, weight, turned.ravel())
            for key, turned in ((shape, used), (shape[::-1], used.T))
            for weight in self._weights().get(key, ())
            for age, version in enumerate(weight.versions)
        ]
        cosine, age, weight, used = max(
            found, key=lambda f: (f[0], -f[1]), default=(0, 0, None, used)
        )
        if weight is None or cosine < _LIKE:
            return None
        held = np.isfinite(weight.versions[0])
        used, now, best = (x[None, held] for x in (used, weight.versions[0], weight.versions[age]))
        element = part.right.element
        if not is_quantized(element):  # an emulated GEMM shows its format only by its error
            element = _format_with_error(math.sqrt(max(1 - cosine**2, 1e-12)), element)
        elif np.any(np.asarray(part.right.scale) != 1) or part.right.blocks:
            weight.gains.append(float(np.sum(used * best) / np.sum(best * best)))
        stale = bool(age) and is_stale(used, now, best, element)
        weight.stale |= stale
        weight.fresh |= not stale
        name = self.models.slot_name(weight.slot)
        self.tally.weights.setdefault(name, (element, weight.size))
        return name, element

    def end_step(self) -> None:
        weights = [weight for some in (self._by_shape or {}).values() for weight in some]
        # Experts may start as copies of each other, so one that is read anew speaks for all.
        fresh = {id(weight.slot) for weight in weights if weight.fresh}
        for weight in weights:
            self._earlier[id(weight.slot), weight.expert] = [
                weight.versions[0],
                *weight.versions[1:][-1:],
            ]
            if not (weight.fresh or weight.stale):
                continue
            with self.ledger.case("weights", self.models.slot_name(weight.slot)) as check:
                # A reference model may have the old values, but then the new ones are read too.
                problem = "the forward pass read the weight as it was before the update"
                require(check, "the weight that is read", id(weight.slot) in fresh, problem)
                for gain in weight.gains:
                    problem = f"a GEMM decodes it {times(gain)}: its scale is wrong"
                    require(check, "its scale", abs(gain - 1) < ROUNDOFF["e2m1"], problem)
        self._by_shape = None

    def _weights(self) -> dict[tuple[int, ...], list[_Weight]]:
        if self._by_shape is None:
            self.models.scan_once()
            self._by_shape = defaultdict(list)
            for slot, tensor in self.models.slots():
                shape = tuple(tensor.shape[-2:])
                experts = lines(len(tensor), _EXPERTS) if tensor.ndim == 3 else [0]
                for expert in experts if tensor.ndim in (2, 3) else ():
                    now = sample(tensor, expert * math.prod(shape) + grid(shape))
                    if now is not None and np.unique(now[np.isfinite(now)]).size >= _LEAST // 2:
                        seen = self._earlier.get((id(slot), expert), [])
                        versions = [now, *(old for old in seen if old.shape == now.shape)]
                        self._by_shape[shape].append(
                            _Weight(slot, expert, tensor.numel(), versions)
                        )
        return self._by_shape


def _cosine(used: Array, weight: Array) -> float:
    held = np.isfinite(weight)
    a, b = used[held], weight[held]
    size = math.sqrt((a @ a) * (b @ b))
    return float(a @ b) / size if len(a) >= _LEAST and 0 < size < math.inf else 0.0


def _format_with_error(error: float, own: str) -> str:
    """Rounding to nearest errs by about 0.4 of the roundoff."""
    nearest = min(_FORMATS, key=lambda name: abs(math.log(error / (0.4 * ROUNDOFF[name]))))
    return own if nearest == "bf16" else nearest
