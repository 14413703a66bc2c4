"""`gradient/norm`: the norm by which gradients are clipped is their true norm."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bitproof.audit.checks.copies import Copy, Norms
from bitproof.audit.checks.ledger import Fault, Ledger
from bitproof.judge.claims import require, times

_LIMIT = 2.0**-6  # a norm may have been computed in bf16


class NormJudge:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._wrong_in: int | None = None

    def judge(self, weights: Sequence[Sequence[Copy]]) -> None:
        """Each weight comes with the ranks that hold it as one, so a replica counts once."""
        by_total: dict[str, list[Norms]] = defaultdict(list)
        for copies in weights:
            if own := [copy.norms for copy in copies if copy.norms]:
                whole = sum(own[1:], own[0])
                by_total[f"{whole.total:.4g}"] += [whole] * (whole.fraction > 0)
        if "nan" in by_total:
            return  # `finite` fails that, unless a loss scaler skips the step
        for some in filter(None, by_total.values()):
            sizes, squares = np.sum([own.sums / own.fraction for own in some], axis=0)
            true, given = math.sqrt(squares), some[0].total
            if not 0 < true < math.inf:
                continue
            # The script may clip by the 1-norm, or by the largest element.
            error = min(abs(given / norm - 1) for norm in (true, sizes, max(n.amax for n in some)))
            before, step = self._wrong_in, self.ledger.step
            if error > _LIMIT and before != step - 1:
                self._wrong_in = step
                continue
            problem = (
                f"gradients are clipped by a norm of {given:.4g}, and their norm is {true:.4g}: "
                f"it is {times(given / true)}. Are replicas counted twice, or gradients left out?"
            )
            with self.ledger.case("gradient", "norm") as check:
                check.measure("error of the norm", error, _LIMIT)
                require(check, "it is the true norm", error <= _LIMIT, Fault(problem, step=before))
