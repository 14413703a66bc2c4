"""`layer/MODULE`, for a split layer: what its ranks get is the sum of all of their products."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bitproof.audit.checks.ledger import Fault, Ledger
from bitproof.audit.checks.rounding import ROUNDOFF
from bitproof.audit.events import Array, Summand
from bitproof.judge.check import Check
from bitproof.judge.claims import times


def check_sums(ledger: Ledger, summands: Sequence[Summand]) -> list[Summand]:
    """Judge each sum whose parts are all here. Returns the parts of the others."""
    calls: dict[object, dict[int, list[Summand]]] = defaultdict(lambda: defaultdict(list))
    for own in summands:
        peers = own.summed.peers
        calls[own.layer, own.role, own.summed.turn, peers.leader][peers.index].append(own)
    waiting = []
    for by_rank in calls.values():
        some = [own for ranks in by_rank.values() for own in ranks]
        if len(by_rank) < some[0].summed.peers.size:
            waiting += some
            continue
        # A call may be sampled again, as when it is recomputed.
        counts = {len(ranks) for ranks in by_rank.values()}
        for parts in zip(*by_rank.values(), strict=True) if len(counts) == 1 else ():
            with ledger.case("layer", parts[0].layer) as check:
                _check(check, parts)
    return waiting


def _check(check: Check, parts: Sequence[Summand]) -> None:
    values = [own.part.astype(np.float64) for own in parts]
    if len({part.shape for part in values}) > 1 or not np.isfinite(values).all():
        return
    want, size = np.sum(values, axis=0), np.linalg.norm(np.sum(np.abs(values), axis=0))
    # Each part and each running sum may be rounded to bf16.
    rounding = (2 + np.sqrt(len(parts))) * ROUNDOFF["bf16"]
    for own, part in zip(parts, values, strict=True):
        held, total = own.summed.held, own.total.astype(np.float64)
        if not held.any() or (own.total.dtype == np.float16 and not np.isfinite(total).all()):
            continue
        bias = np.zeros_like(total) + (0 if own.bias is None else own.bias.astype(np.float64))
        limit = sum(other.slack for other in parts) + rounding * (size + np.linalg.norm(bias))
        results = [total - bias, *[total] * own.bias_returned]
        error = min(float(np.linalg.norm((got - want)[held])) for got in results)
        check.measure(f"{own.role} against the sum over ranks, norm of the error", error, limit)
        if not error <= limit:
            got = results[0][held]
            how = _mistake(got, want[held], part[held], bias[held] * (len(parts) - 1), limit)
            raise Fault(f"{own.role} is not the sum of its {len(parts)} ranks' products{how}")
        if limit < np.linalg.norm(want[held]):
            check.covers.add("values")


def _mistake(got: Array, want: Array, own: Array, biases: Array, limit: float) -> str:
    if np.linalg.norm(got - own) <= limit:
        return ": each rank keeps its own, as if it were never reduced"
    if np.linalg.norm(got - want - biases) <= limit:
        return ": each rank has added the bias"
    gain = float(np.sum(got * want) / (np.sum(want * want) or 1))
    return f": it is {times(gain)}" if np.linalg.norm(got - gain * want) <= limit * gain else ""
