"""Puts together what several processes found."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bitproof.audit.record import Failure, Record, Tally
from bitproof.judge.results import Case, Measure

_BADNESS = {"passed": 0, "known": 1, "skipped": 2, "failed": 3, "error": 3}


def as_one(records: Sequence[Record]) -> Record:
    """It gives the same report as they do, and is no larger than all that differs among them."""
    failures: dict[str, Failure] = {}
    for failure in sorted((f for own in records for f in own.failures), key=lambda f: f.step):
        failures.setdefault(failure.case, failure)
    return records[0].model_copy(
        update={
            "steps": sorted({step for own in records for step in own.steps}),
            "cases": list(merged_cases(records).values()),
            "failures": list(failures.values()),
            "doubts": list(dict.fromkeys(name for own in records for name in own.doubts)),
            "warnings": merged_lists(own.warnings for own in records),
            "tally": merged_tally([own.tally for own in records]),
            "error": next((own.error for own in records if own.error), ""),
        }
    )


def merged_cases(records: Sequence[Record]) -> dict[str, Case]:
    by_id: dict[str, list[Case]] = defaultdict(list)
    for record in records:
        for case in record.cases:
            by_id[case.id].append(case)
    merged = {}
    for name, some in by_id.items():
        worst = max(some, key=lambda case: _BADNESS[case.verdict])
        measures = sorted((m for case in some for m in case.measures), key=Measure.nearness)
        covers = sorted({covered for case in some for covered in case.covers})
        update: dict[str, object] = {
            "measures": list({measure.name: measure for measure in measures}.values()),
            "error": measures[-1].error if measures else None,
            "bound": measures[-1].bound if measures else None,
            "arithmetic": worst.notes.get("arithmetic", worst.arithmetic),
            "notes": {},
            "covers": covers if worst.verdict in ("passed", "known") else [],
        }
        merged[name] = worst.model_copy(update=update)
    return merged


def merged_lists(found: Iterable[Mapping[str, list[str]]]) -> dict[str, list[str]]:
    merged: dict[str, list[str]] = defaultdict(list)
    for mapping in found:
        for key, subjects in mapping.items():
            merged[key] = list(dict.fromkeys([*merged[key], *filter(None, subjects)]))
    return dict(merged)


def merged_tally(tallies: Sequence[Tally]) -> Tally:
    whole = Tally(
        flops=sum((Counter(tally.flops) for tally in tallies), Counter()),
        updates=sum(tally.updates for tally in tallies),
        lost_updates=sum(tally.lost_updates for tally in tallies),
        changes=merged_lists(tally.changes for tally in tallies),
        layout=list(dict.fromkeys(source for tally in tallies for source in tally.layout)),
    )
    for tally in tallies:
        whole.weights |= tally.weights
        whole.gradients |= tally.gradients
        whole.trained |= tally.trained
        whole.linear |= tally.linear
        whole.detects |= {k: max(own, whole.detects.get(k, 0)) for k, own in tally.detects.items()}
        for name, layer in tally.layers.items():
            whole.layers[name] = layer.worst(whole.layers.get(name, layer))
        for aspect, by_weight in tally.cases_of.items():
            for name, cases in by_weight.items():
                whole.cases_of[aspect].setdefault(name, set()).update(cases)
    return whole
