"""Makes one report of the records of all processes, and gives the verdict."""

import glob
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from bitproof.audit.checks.rounding import is_quantized
from bitproof.audit.coverage import coverage
from bitproof.audit.merging import merged_cases, merged_lists, merged_tally
from bitproof.audit.notices import INFORMATIVE, WARNINGS
from bitproof.audit.record import PHASES, Failure, Record
from bitproof.errors import BadInput
from bitproof.judge.results import Case
from bitproof.printable import clean, gist
from bitproof.report.model import Coverage, Report, Survey

DEFAULT_FLOOR = 95.0
_LINEAR_FLOOR = 50.0
_NAMED = 3  # subjects that a warning names. The rest are counted
_LARGE = 0.01  # of all weights. A larger one is named if it is left in high precision
_LOST = 0.1  # the share of all updates from which their loss is a warning
# These cause no other failure. Any wrong gradient also makes the norm wrong.
_LAST = ("gradient/norm", "data/batches")
_ALLOWED = "allowed: the run means what this check takes for a fault"
_NOTHING = (
    "nothing could be judged: no Python process under the command trained with torch. The audit "
    "needs bitproof in the environment of that process, and cannot read tensors on XLA"
)
_NO_STEP = (
    "no optimizer of torch's took any of the chosen steps, so no gradient and no update was "
    "judged. Does the run get that far, and does a loss scaler skip every step?"
)


@dataclass(frozen=True)
class Policy:
    """What the user accepts."""

    allow: Sequence[str] = ()  # globs of cases, and ids of warnings
    fail_under: float = DEFAULT_FLOOR  # percent
    strict: bool = False  # warnings fail

    def __post_init__(self) -> None:
        if not 0 <= self.fail_under <= 100:
            raise BadInput(f"a coverage of {self.fail_under:g}%: give a percentage from 0 to 100")

    @property
    def has_usual_floor(self) -> bool:
        """That floor leaves room for what cannot be seen, and none for a difference that was."""
        return self.fail_under >= DEFAULT_FLOOR

    def allows(self, name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in self.allow)


def conclude(
    report: Report, records: Sequence[Record], command_error: str = "", policy: Policy | None = None
) -> Report:
    """`command_error` says how the command failed, if it did."""
    policy = policy or Policy()
    records = sorted(records, key=lambda record: record.rank or 0)
    cases = merged_cases(records)
    doubts = {name for record in records for name in record.doubts if not cases[name].failed}
    allowed = [n for n, case in cases.items() if (case.failed or n in doubts) and policy.allows(n)]
    for name in allowed:
        update = {"verdict": "known", "message": _ALLOWED, "symptom": cases[name].message}
        cases[name] = cases[name].model_copy(update=update)
    _offer_allow(cases, doubts - set(allowed))
    _group_failures(cases, records)
    survey = _survey(records, cases, full=report.level == "full")
    warnings = _warnings(records, survey, allowed, policy)
    for name in warnings.keys() - INFORMATIVE if policy.strict else ():
        cases[f"warning/{name}"] = Case(
            id=f"warning/{name}", verdict="failed", message=warnings[name]
        )
    error = next((record.error for record in records if record.error), "")
    if any(case.failed for case in cases.values()) or command_error:
        code, cause = 1, command_error
    elif error:
        code, cause = 3, f"the audit stopped on an error of its own, and the run went on:\n{error}"
    else:
        cause = _too_little(survey, policy) if any(r.stack for r in records) else _NOTHING
        open_doubts = sorted(doubts - set(allowed))
        hiding = [name for name in open_doubts if cases[name].check in ("kernel", "derivative")]
        open_doubts = hiding or open_doubts  # those explain a low coverage too
        if open_doubts and (hiding if cause else policy.has_usual_floor):
            cause = f"{_some(open_doubts)}: {cases[open_doubts[0]].message}"
        code = 3 if cause else 0
    stack = next((record.stack for record in records if "device" in record.stack), {})
    return report.model_copy(
        update={
            "status": {0: "passed", 1: "failed", 3: "cannot_run"}[code],
            "exit_code": code,
            "cause": clean(cause),
            "warnings": [f"[{name}] {text}" for name, text in warnings.items()],
            "stack": report.stack | stack,
            "cases": list(cases.values()),
            "survey": survey if any(record.stack for record in records) else None,
        }
    )


def _too_little(survey: Survey, policy: Policy) -> str:
    """Why what was judged is not enough to pass."""
    found: Coverage | None = survey.coverage
    if not (survey.steps and found and found.trained.total):
        return _NO_STEP
    advice = 'The reasons are under "Not judged". --fail-under moves this floor'
    if found.trained.percent < policy.fail_under or not found.trained.judged:
        return (
            f"the gradient and the update were compared for only {found.trained} trained weights, "
            f"and {policy.fail_under:g}% are needed. {advice}"
        )
    floor = min(_LINEAR_FLOOR, policy.fail_under)
    if found.linear.percent < floor:
        return (
            f"only {found.linear} weights of linear layers were in a judged GEMM or layer, and "
            f"{floor:g}% are needed. {advice}"
        )
    if (own := found.derivative) and not (own.judged and own.percent >= floor):
        return (
            f"the derivative was checked for only {own} modules, and {floor:g}% are needed. It is "
            f"checked from the second watched step on. {advice}"
        )
    return ""


def _offer_allow(cases: dict[str, Case], doubts: set[str]) -> None:
    """Give each difference that may be meant the option that says so."""
    alike = defaultdict(list)
    for name, case in cases.items():
        if name in doubts:
            alike[case.check, case.message].append(name)
    for (kind, message), names in alike.items():
        patterns = [glob.escape(name) for name in names]
        if len(names) > _NAMED:
            patterns = list(dict.fromkeys(re.sub(r"(?<=[./@])\d+\b", "*", p) for p in patterns))
        patterns = patterns if len(patterns) <= 2 * _NAMED else [f"{kind}/*"]
        options = " ".join(f"--allow {shlex.quote(pattern)}" for pattern in patterns)
        sentence = message if message.endswith((".", "?")) else f"{message}."
        text = f"{sentence} If that is meant: {options}"
        if cause := next((c for c in cases.values() if c.failed and message in c.message), None):
            text = f"see the failure of {cause.id}"
        for name in names:
            cases[name] = cases[name].model_copy(update={"message": text})


def _group_failures(cases: dict[str, Case], records: Sequence[Record]) -> None:
    """Put the failures first, in the order in which they came, each under the one that it follows.

    One follows from another if it is the same problem elsewhere, or a later one in the same module.
    Anything follows from a value that is not finite.
    """
    found = [(i, f) for record in records for i, f in enumerate(record.failures)]
    found.sort(key=lambda f: (f[1].case in _LAST, f[1].step, PHASES[f[1].kind], f[0]))
    failed: dict[str, Case] = {}
    leaders: dict[str, str] = {}  # by problem and by module
    followers: dict[str, list[Failure]] = defaultdict(list)
    for _, failure in found:
        if failure.case in failed or not cases[failure.case].failed:
            continue
        problem = failure.kind + gist(failure.problem)[:60]
        is_parameter = failure.kind in ("resume", "weights", "gradient", "update", "parameters")
        module = failure.subject.rpartition(".")[0] if is_parameter else failure.subject
        leader = leaders.get("finite") or leaders.get(problem) or leaders.get(module)
        for key in (problem, module, *["finite"] * (failure.kind == "finite")):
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


def _warnings(
    records: Sequence[Record], survey: Survey, allowed: list[str], policy: Policy
) -> dict[str, str]:
    found = merged_lists(record.warnings for record in records)
    if (survey.lost_updates or 0) > _LOST and not found.keys() & {"rounded-updates", "weights-cut"}:
        found["lost-updates"] = []
    if (ranks := {record.rank for record in records} - {None}) and 0 not in ranks:
        found["other-node"] = []
    if allowed:
        found["allowed"] = allowed
    return {
        name: _line(WARNINGS[name].text, subjects)
        for name, subjects in found.items()
        if not (policy.allows(f"warning/{name}") or name in policy.allow)
    }


def _line(text: str, subjects: list[str]) -> str:
    return clean(f"{text}: {_some(subjects)}" if subjects else text)


def _some(subjects: Iterable[str]) -> str:
    names = list(dict.fromkeys(subjects))
    more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
    return ", ".join(names[:_NAMED]) + more


def _survey(records: Sequence[Record], cases: Mapping[str, Case], *, full: bool) -> Survey:
    tally = merged_tally([record.tally for record in records])
    weights, layers = tally.weights, tally.layers
    by_precision: Counter[str] = Counter()
    for precision, size in weights.values():
        by_precision[precision] += size
    quantized = {name for name in by_precision if is_quantized(name)}
    left_out = [
        name
        for name, (precision, size) in weights.items()
        if quantized
        and precision not in quantized
        and (name.rpartition(".")[0] in layers or size > _LARGE * by_precision.total())
    ]
    skipped = merged_lists({c.message: [c.id]} for c in cases.values() if c.verdict == "skipped")
    judged = {name for name, case in cases.items() if case.ran}
    has_first = any(not record.rank for record in records)
    derivative = (
        [name for name in cases if name.startswith("derivative/")] if full and has_first else None
    )
    return Survey(
        steps=sorted({step for record in records for step in record.steps}),
        ranks=max((record.world for record in records), default=1),
        flops=dict(Counter(tally.flops).most_common()),
        weights=dict(by_precision.most_common()),
        left_out=list(map(clean, left_out)),
        layers={clean(name): layer for name, layer in layers.items()},
        gradients=tally.gradients,
        changes=[clean(f"{_some(names)}: {text}") for text, names in tally.changes.items()],
        lost_updates=tally.lost_updates / tally.updates if tally.updates else None,
        layout=tally.layout,
        coverage=coverage(tally, judged, derivative, has_first=has_first),
        detects=tally.detects,
        unseen=[clean(f"{_some(names)}: {reason}") for reason, names in skipped.items()],
    )
