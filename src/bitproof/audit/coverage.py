"""How much of a run was judged."""

from collections.abc import Collection, Mapping

from bitproof.audit.record import Aspect, Tally
from bitproof.report.model import Coverage, Share


def coverage(
    tally: Tally, judged: Collection[str], derivative: Collection[str] | None, *, has_first: bool
) -> Coverage:
    """`judged` has the ids of the cases that were right, wrong or allowed. At the full level,
    `derivative` has those of all cases of that kind.

    Only the node that `has_first` rank judges gradients, and it judges those of all.
    """
    cases, trained, linear = tally.cases_of, tally.trained, tally.linear

    def all_judged(aspect: Aspect, name: str) -> bool:
        return bool(own := cases[aspect].get(name)) and all(case in judged for case in own or ())

    with_gradient = {name for name in trained if all_judged("gradient", name) or not has_first}
    complete = {name for name in with_gradient if all_judged("update", name)}
    multiplied = {n for n in linear if any(case in judged for case in cases["product"].get(n, ()))}
    modules = dict.fromkeys(derivative or (), 1)
    return Coverage(
        trained=_share(trained, complete),
        linear=_share(linear, multiplied),
        derivative=None if derivative is None else _share(modules, modules.keys() & judged),
    )


def _share(sizes: Mapping[str, int], judged: Collection[str]) -> Share:
    return Share(
        judged=len(judged),
        total=len(sizes),
        judged_elements=sum(sizes[name] for name in judged),
        elements=sum(sizes.values()),
    )
