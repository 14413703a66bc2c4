"""Finds the model's parameter behind each tensor of an optimizer that no backward pass reaches.

Such a tensor is a master weight: a float32 or offloaded copy of one parameter, of several laid end
to end, or of this rank's share of either.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bitproof.audit.passes import Trace
from bitproof.audit.sampling import Array, grid, plain, same, sample, take

_BF16 = 2.0**-7
_TELLING = 8  # distinct values
_FLAT = 16  # an optimizer with more tensors than this is not searched for flat ones


@dataclass(frozen=True)
class Link:
    parameter: Tensor
    master: Tensor
    offset: int | None = None  # of the parameter's first element in the master. None: same shape

    def sample(self, tensor: Tensor | None) -> Array | None:
        """The parameter's sample, from the master or from a tensor like it."""
        if self.offset is None:
            return sample(tensor)
        inner = plain(tensor)
        shape = tuple(self.parameter.shape)
        return None if inner is None else take(inner, grid(shape) + self.offset)


def find_links(masters: Sequence[Tensor], traces: Sequence[Trace], rank: int) -> Iterator[Link]:
    """`traces` are those of parameters that no optimizer holds, in the order of their model."""
    left = {trace: (sample(trace.parameter), _total(trace)) for trace in traces}
    unlinked = []
    for master in masters:
        held = sample(master), sample(master.grad)
        alike = [trace for trace in left if trace.parameter.shape == master.shape]
        best = max(alike, key=lambda trace: _likeness(*held, *left[trace]), default=None)
        if best is not None and _likeness(*held, *left[best]):
            del left[best]
            yield Link(best.parameter, master)
        else:
            unlinked.append(master)
    starts = np.cumsum([0, *(trace.parameter.numel() for trace in traces)]).tolist()
    for master in unlinked:
        size = master.numel()
        end = 0
        for trace, start in zip(traces, starts, strict=False):
            count = trace.parameter.numel()
            offsets = [end, start - rank * size] if len(unlinked) <= _FLAT else []
            offsets += [-rank * size] if size <= count else []
            for offset in offsets if trace in left else ():
                link = Link(trace.parameter, master, offset)
                values = link.sample(master)
                # Equal values are enough, unless they are too alike to show where they belong.
                telling = end or (values is not None and np.unique(values).size > _TELLING)
                if _likeness(values, link.sample(master.grad), *left[trace]) >= (
                    1 if telling else 1.3
                ):
                    del left[trace]
                    end = offset + count
                    yield link
                    break
            if end >= size:
                break


def _total(trace: Trace) -> Array:
    return sum((term.values for term in trace.terms), np.zeros(()))


@np.errstate(all="ignore")
def _likeness(
    master: Array | None, gradient: Array | None, weight: Array | None, total: Array
) -> float:
    """1 for equal values, plus the cosine of the gradients. 0 if neither shows a copy."""
    cosine = 0.0
    if gradient is not None and gradient.shape == total.shape:
        both = np.isfinite(gradient * total)
        a, b = gradient[both], total[both]
        cosine = float(np.nan_to_num(a @ b / np.linalg.norm(a) / np.linalg.norm(b)))
    if same(master, weight, _BF16):
        return 1 + max(cosine, 0)
    # A model that is never updated drifts from its masters, and still gives them its gradients.
    return cosine if cosine > 0.99 and np.count_nonzero(total) >= 16 else 0
