"""Builds sample reports for the tests, without running a suite."""

import math

from bitproof.judge.results import Case, Map, Measure
from bitproof.report import files
from bitproof.report.model import Report

MARKUP = (
    "<script>alert(1)</script><img src=x onerror=alert(1)></pre></svg></style>\" onclick='x' ]]>&"
    "\n```\n````\n# heading\n![a](https://example.com/a.png) [b](javascript:x) @someone "
    "a|b \\| `c` {{ 7 * 7 }} \x00\x1b[31m\r\u202e\n::error::forged"
)


def case(name="quantize/ours-current", **fields):
    usual = {"backend": "ours", "recipe": "current", "verdict": "passed", "digest": "aa"}
    return Case(id=name, **usual | fields)


def report(*cases, **fields):
    failed = any(one.failed for one in cases)
    usual = {
        "session": "numerics",
        "status": "failed" if failed else "passed",
        "exit_code": int(failed),
        "started": "2026-01-01T00:00:00+00:00",
        "stack": {"torch": "2.13.0", "device": "cpu"},
    }
    return Report(cases=list(cases), **usual | fields)


def saved(results, *reports):
    for one in reports:
        (results / one.session).mkdir(parents=True)
        files.write(one, results / one.session)
    return results


def training():
    twin = [2 + 3 * math.exp(-step / 20) for step in range(60)]
    curves = {"loss: fp8": [v + 0.3 for v in twin], "loss: bf16 twin": twin}
    return report(case("loss/ours-current", curves=curves), session="e2e-fp8")


def hostile(count=3):
    """A report with markup in every text field, and a first message of 10 MB."""
    cases = [
        case(
            f"{i}{MARKUP}"[:160],
            backend=MARKUP,
            recipe=MARKUP,
            verdict=("failed", "known", "skipped")[i % 3],
            message=MARKUP + "<&>" * (10**7 // 3 if i == 0 else 3000),
            measures=[Measure(name=MARKUP, error=None, bound=None, floor=1)],
            notes={"accumulator_bits": MARKUP, MARKUP: MARKUP},
            curves={MARKUP: [1, None, 1e308, -1e308], "flat: a": [0, 0], "none: a": [None]},
            repeat=MARKUP,
            vector=MARKUP,
            map=Map(name=MARKUP, shape=(32, 64), cell=(1, 1), rows=["19" * 32] * 32),
        )
        for i in range(count)
    ]
    return report(*cases, cause=MARKUP, level=MARKUP, stack={MARKUP: MARKUP})
