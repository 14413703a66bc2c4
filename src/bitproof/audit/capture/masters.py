"""Infers the model's parameter behind each tensor of an optimizer that no backward pass reaches.

Such a tensor is a master weight: a float32 or offloaded copy of one parameter, of several laid end
to end, or of this rank's share of either. This looks at values, and so waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bitproof.audit.capture import host, sampling
from bitproof.audit.capture.stacks import Span
from bitproof.audit.capture.weights import Link, Tracked
from bitproof.audit.events import Array, Sample, same

_BF16 = 2.0**-7
_TELLING = 8  # distinct values
_FLAT = 16  # an optimizer with more tensors than this is not searched for flat ones


@dataclass(frozen=True)
class _Looks:
    """The steady samples of a tensor and of its gradient."""

    values: Array | None
    gradient: Array | None

    @classmethod
    def of(cls, values: Sample | None, gradients: Sequence[Sample | None]) -> "_Looks":
        host.wait()
        terms = [term.steady() for term in gradients if term]
        return cls(values.steady() if values else None, np.sum(terms, axis=0) if terms else None)


@np.errstate(all="ignore")
def link(masters: Sequence[Tensor], loose: Sequence[Tracked], rank: int) -> None:
    """`loose` are the parameters that no optimizer holds, in the order of their model."""
    own = [sampling.sample(tracked.tensor) for tracked in loose]
    theirs = [(sampling.sample(master), sampling.sample(master.grad)) for master in masters]
    left = {t: _Looks.of(values, t.terms) for t, values in zip(loose, own, strict=True)}
    flat = []
    for master, (values, gradient) in zip(masters, theirs, strict=True):
        looks = _Looks.of(values, [gradient])
        scores = {t: _likeness(looks, left[t]) for t in left if t.tensor.shape == master.shape}
        if any(scores.values()):
            best = max(scores, key=scores.__getitem__)
            best.link = Link(master)
            del left[best]
        else:
            flat.append(master)
    starts = np.cumsum([0, *(tracked.tensor.numel() for tracked in loose)]).tolist()
    for master in flat:
        size, end = master.numel(), 0
        for tracked, start in zip(loose, starts, strict=False):
            count = tracked.tensor.numel()
            offsets = [end, start - rank * size] if len(flat) <= _FLAT else []
            offsets += [-rank * size] if size <= count else []
            for offset in offsets if tracked in left else ():
                at, first = max(offset, 0), max(-offset, 0)
                place = Link(master, Span(at, first, max(min(size - at, count - first), 0)))
                if _lies_at(place, tracked, left[tracked], follows=end > 0):
                    tracked.link = place
                    del left[tracked]
                    end = offset + count
                    break
            if end >= size:
                break


def _lies_at(place: Link, tracked: Tracked, own: _Looks, *, follows: bool) -> bool:
    shape = tuple(tracked.tensor.shape)
    parts = (place.part(tensor, shape) for tensor in (place.master, place.master.grad))
    values, gradient = (part.sample() if part else None for part in parts)
    looks = _Looks.of(values, [gradient])
    # Equal values are enough, unless they are too alike to show where they belong.
    telling = follows or (looks.values is not None and np.unique(looks.values).size > _TELLING)
    return _likeness(looks, own) >= (1 if telling else 1.3)


def _likeness(master: _Looks, weight: _Looks) -> float:
    """1 for equal values, plus the cosine of the gradients. 0 if neither shows a copy."""
    cosine, count = 0.0, 0
    if master.gradient is not None and np.shape(weight.gradient) == master.gradient.shape:  # type: ignore[arg-type]
        assert weight.gradient is not None
        both = np.isfinite(master.gradient * weight.gradient)
        a, b = master.gradient[both], weight.gradient[both]
        cosine = float(np.nan_to_num(a @ b / np.linalg.norm(a) / np.linalg.norm(b)))
        count = int(np.count_nonzero(b))
    if same(master.values, weight.values, _BF16):
        return 1 + max(cosine, 0)
    # A model that is never updated drifts from its masters, and still gives them its gradients.
    return cosine if cosine > 0.99 and count >= 16 else 0
