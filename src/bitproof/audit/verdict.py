"""Makes one report of the records of all processes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from bitproof.audit.record import Record
from bitproof.judge.ledger import PHASES, Failure
from bitproof.judge.results import Case, Measure
from bitproof.judge.rounding import is_quantized
from bitproof.printable import clean
from bitproof.report.model import LayerPrecision, Report, Survey

_NAMED = 3  # subjects that a warning names. The rest are counted
_LARGE = 0.01  # of all weights. A larger one is named if it is left in high precision
_LOST = 0.1  # the share of all updates from which their loss is a warning
_BADNESS = {"passed": 0, "known": 1, "failed": 2, "error": 2}
_ALLOWED = "allowed: the run means what this check takes for a fault"
_NOTHING = (
    "nothing could be judged: no Python process under the command trained with torch. The audit "
    "needs bitproof in the environment of that process, and cannot read tensors on XLA"
)


def conclude(
    report: Report, records: Sequence[Record], trouble: str = "", allow: Sequence[str] = ()
) -> Report:
    """`trouble` says how the command failed, if it did. `allow` has globs of cases that may."""
    records = sorted(records, key=lambda record: record.rank or 0)
    cases = _merge_cases(records)
    allowed = [name for name, case in cases.items() if case.failed and _matches(name, allow)]
    for name in allowed:
        update = {"verdict": "known", "message": _ALLOWED, "symptom": cases[name].message}
        cases[name] = cases[name].model_copy(update=update)
    _group_failures(cases, records)
    survey = _survey(records)
    warnings = _listed(record.warnings for record in records)
    warnings += [f"these failed, and were allowed to: {_some(allowed)}"] * bool(allowed)
    if (survey.lost_updates or 0) > _LOST and not any("rounded away" in w for w in warnings):
        warnings.append(f"{survey.lost_updates:.0%} of all updates are rounded away")
    ranks = {record.rank for record in records if record.rank is not None}
    if ranks and 0 not in ranks:
        warnings.append("gradients and replicas are judged in the report of the node with rank 0")
    error = next((record.error for record in records if record.error), "")
    if any(case.failed for case in cases.values()) or trouble:
        code, cause = 1, trouble
    elif error:
        code, cause = 3, f"the audit stopped on an error of its own, and the run went on:\n{error}"
    elif not any(case.covers or case.findings for case in cases.values()):
        code, cause = 3, _NOTHING if not records else "nothing could be judged in the chosen steps"
    else:
        code, cause = 0, ""
    stack = next((record.stack for record in records if "device" in record.stack), {})
    return report.model_copy(
        update={
            "status": {0: "passed", 1: "failed", 3: "cannot_run"}[code],
            "exit_code": code,
            "cause": clean(cause),
            "warnings": [*report.warnings, *warnings],
            "stack": report.stack | stack,
            "cases": list(cases.values()),
            "survey": survey if records else None,
        }
    )


def _matches(case: str, globs: Sequence[str]) -> bool:
    return any(case == glob or fnmatchcase(case, glob) for glob in globs)


def _merge_cases(records: Sequence[Record]) -> dict[str, Case]:
    by_id: dict[str, list[Case]] = defaultdict(list)
    for record in records:
        for case in record.cases:
            by_id[case.id].append(case)
    merged = {}
    for name, some in by_id.items():
        worst = max(some, key=lambda case: _BADNESS[case.verdict])
        measures = sorted((m for case in some for m in case.measures), key=Measure.nearness)
        update: dict[str, object] = {
            "measures": list({measure.name: measure for measure in measures}.values()),
            "error": measures[-1].error if measures else None,
            "bound": measures[-1].bound if measures else None,
            "arithmetic": worst.notes.get("arithmetic"),
            "notes": {},
            "covers": [] if worst.failed else sorted({c for case in some for c in case.covers}),
        }
        merged[name] = worst.model_copy(update=update)
    return merged


def _group_failures(cases: dict[str, Case], records: Sequence[Record]) -> None:
    """Put the failures first, in the order in which they came, each under the one that it follows.

    One follows from another if it is the same problem elsewhere, or a later one in the same module.
    """
    found = [(i, f) for record in records for i, f in enumerate(record.failures)]
    found.sort(key=lambda item: (item[1].step, PHASES[item[1].kind], item[0]))
    failed: dict[str, Case] = {}
    leaders: dict[str, str] = {}  # by problem and by module
    followers: dict[str, list[Failure]] = defaultdict(list)
    for _, failure in found:
        if failure.case in failed or not cases[failure.case].failed:
            continue
        gist = failure.kind + re.sub(r"[-+]?\d[\d.]*(e[-+]?\d+)?", "#", failure.problem)[:60]
        is_parameter = failure.kind not in ("gemm", "layer")
        module = failure.subject.rpartition(".")[0] if is_parameter else failure.subject
        leader = leaders.get(gist) or leaders.get(module)
        for key in (gist, module):
            leaders.setdefault(key, leader or failure.case)
        if leader:
            followers[leader].append(failure)
        update = {"message": str(failure), "follows": leader}
        failed[failure.case] = cases.pop(failure.case).model_copy(update=update)
    for leader, some in followers.items():
        by_kind = defaultdict(list)
        for failure in some:
            by_kind[failure.kind].append(failure.subject)
        for kind, subjects in by_kind.items():
            failed[leader].message += f"\nThen the {kind} check fails for {_some(subjects)}"
    ordered = failed | cases
    cases.clear()
    cases.update(ordered)


def _listed(found: Iterable[Mapping[str, list[str]]]) -> list[str]:
    merged: dict[str, list[str]] = defaultdict(list)
    for mapping in found:
        for text, subjects in mapping.items():
            merged[text] += filter(None, subjects)
    return [clean(f"{text}: {_some(some)}" if some else text) for text, some in merged.items()]


def _some(subjects: Iterable[str]) -> str:
    names = list(dict.fromkeys(subjects))
    more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
    return ", ".join(names[:_NAMED]) + more


def _survey(records: Sequence[Record]) -> Survey:
    tallies = [record.tally for record in records]
    flops: Counter[str] = sum((Counter(tally.flops) for tally in tallies), Counter())
    weights = {name: found for tally in tallies for name, found in tally.weights.items()}
    by_precision: Counter[str] = Counter()
    for precision, size in weights.values():
        by_precision[precision] += size
    layers: dict[str, LayerPrecision] = {}
    for tally in tallies:
        for name, layer in tally.layers.items():
            layers[name] = layer.worst(layers.get(name, layer))
    quantized = {name for name in by_precision if is_quantized(name)}
    left_out = [
        name
        for name, (precision, size) in weights.items()
        if quantized
        and precision not in quantized
        and (name.rpartition(".")[0] in layers or size > _LARGE * by_precision.total())
    ]
    updates = sum(tally.updates for tally in tallies)
    return Survey(
        steps=sorted({step for record in records for step in record.steps}),
        ranks=max((record.world for record in records), default=1),
        flops=dict(flops.most_common()),
        weights=dict(by_precision.most_common()),
        left_out=list(map(clean, left_out)),
        layers={clean(name): layer for name, layer in layers.items()},
        gradients={name: text for tally in tallies for name, text in tally.gradients.items()},
        lost_updates=sum(tally.lost_updates for tally in tallies) / updates if updates else None,
        unseen=_listed(record.unseen for record in records),
    )
