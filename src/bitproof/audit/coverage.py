"""How much of a run was judged."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from bitproof.audit.record import Aspect, Record
from bitproof.report.model import Coverage, Share


def coverage(records: Sequence[Record], judged: Collection[str]) -> Coverage:
    """`judged` has the ids of the cases that were right, wrong or allowed."""
    cases: dict[Aspect, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for record in records:
        for aspect, by_weight in record.tally.cases_of.items():
            for name, some in by_weight.items():
                cases[aspect][name] |= some

    def all_judged(aspect: Aspect, name: str) -> bool:
        return bool(own := cases[aspect].get(name)) and all(case in judged for case in own or ())

    trained = {name: size for record in records for name, size in record.tally.trained.items()}
    linear = {name: size for record in records for name, size in record.tally.linear.items()}
    # The node with the first rank judges the gradients of all.
    has_first = any(not record.rank for record in records)
    with_gradient = {name for name in trained if all_judged("gradient", name) or not has_first}
    complete = {name for name in with_gradient if all_judged("update", name)}
    multiplied = {n for n in linear if any(case in judged for case in cases["product"].get(n, ()))}
    return Coverage(trained=_share(trained, complete), linear=_share(linear, multiplied))


def _share(sizes: Mapping[str, int], judged: Collection[str]) -> Share:
    return Share(
        judged=len(judged),
        total=len(sizes),
        judged_elements=sum(sizes[name] for name in judged),
        elements=sum(sizes.values()),
    )
