"""What the busiest rank of an audit does on 4,096 ranks, against 64."""

from simulated_ranks import Cluster
from timing import OURS, record

WEIGHTS = 16


def test_exchange(check, backend):
    times = {OURS: [], "4,096 ranks": []}
    for _ in range(3):
        for world, found in zip((64, 4096), times.values(), strict=True):
            first, seconds = Cluster(world, WEIGHTS).run()
            found.append(max(seconds))
            passed = sum(
                c.id.startswith("gradient/") and c.verdict == "passed" for c in first.cases
            )
            check.at_most("gradients that did not pass", WEIGHTS - passed, 0)
    record(check, times, dict.fromkeys(times, "on the busiest rank"))
