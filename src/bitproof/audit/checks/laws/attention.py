"""`attention/MODULE`: a fused kernel's results are those of attention's definition."""

import numpy as np

from bitproof.audit.checks.laws import limit_of
from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.events.laws import Head
from bitproof.judge.check import Mismatch
from bitproof.oracle import attention

_UNITS = {2: 2.0**-8, 4: 2.0**-24, 8: 2.0**-24}  # by the size of an element
_HIDDEN = -1e4  # a row whose mask is all below this has no defined result


def check_head(ledger: Ledger, event: Head) -> None:
    given = {name: values.astype(np.float64) for name, values in event.operands.items()}
    mask = given.get("mask", np.zeros((len(event.rows), len(given["k"]))))
    if event.causal:
        mask = np.where(np.arange(mask.shape[1]) > event.rows[:, None], -np.inf, mask)
    kept = mask.max(axis=1) > _HIDDEN
    operands = given["q"][kept], given["k"], given["v"], mask[kept], event.scale
    if "dy" in given:
        stored = (given[name][kept] for name in ("dy", "out", "lse"))
        wanted = attention.backward(*operands, *stored)
    else:
        wanted = {"y": attention.forward(*operands)}
    unit = max(_UNITS[event.operands["q"].itemsize], 2.0**-11 * event.may_use_tf32)
    limit = limit_of(unit) / 2
    with ledger.case("attention", event.label) as check:
        for name, result in event.results.items():
            by_row = name in ("y", "dq")
            value, size = wanted[name]
            if not ((by_row or kept.all()) and np.isfinite(value).all() and size.any()):
                continue
            found = result[kept] if by_row else result
            # Under its dtype's normal range, a value has no relative precision, or is flushed.
            least = 2.0**-24 if result.dtype == np.float16 else 2.0**-126
            floor = least * np.sqrt(value.size) / limit
            if (scale := np.linalg.norm(size)) < least * np.sqrt(value.size):
                continue
            error = np.linalg.norm(found.astype(np.float64) - value) / (scale + floor)
            check.measure(f"error of {name}", error, limit)
            if not error <= limit:
                raise Mismatch(
                    f"the attention kernel's {name} is {error:.1%} from its definition, where "
                    f"rounding explains {limit:.1%}. Try another of torch's attention backends"
                )
            check.covers.add("values")
            ledger.detects("attention", limit)
