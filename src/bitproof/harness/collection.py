"""Turns a suite's pytest items into cases: the same ones, with the same ids, in every process."""

import hashlib
from fnmatch import fnmatchcase

import pytest

from bitproof.errors import BadInput, BitproofError, CannotRun
from bitproof.harness.check import Check
from bitproof.harness.findings import read_findings, with_own
from bitproof.harness.options import Options
from bitproof.harness.plan import Plan
from bitproof.harness.report.model import Case, clean
from bitproof.recipes import RECIPES

PLAN = pytest.StashKey[Plan]()
CASE = pytest.StashKey[Case]()
CHECK = pytest.StashKey[Check]()
MAX_ID = 160


def world_of(item: pytest.Item) -> int:
    """How many ranks run the case. 0 is pytest's own process."""
    marker = item.get_closest_marker("ranks")
    return marker.args[0] if marker else 0


class Collector:
    def __init__(self, options: Options) -> None:
        self.options = options

    def refuse(self, error: BitproofError) -> None:
        raise NotImplementedError

    def prepare(self, session: pytest.Session) -> None:
        own = read_findings(self.options.findings) if self.options.findings else []
        self.plan = session.config.stash[PLAN] = Plan(self.options)
        for name, subject in self.plan.subjects.items():
            subject.findings = with_own(subject.findings, own, name, subject.device.type)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        try:
            self.prepare(session)
        except BitproofError as error:
            self.refuse(error)
            pytest.exit(str(error), error.exit_code)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.refuse(CannotRun(f"cannot collect {report.nodeid}:\n{report.longreprtext}"))

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        # pytest stands a placeholder in for a check that has no parameters on this stack.
        items[:] = [item for item in items if item.get_closest_marker("about")]
        for item in items:
            item.stash[CASE], item.stash[CHECK] = self._case(item), Check()
        items.sort(key=self._turn)
        if globs := self.options.case:
            ids = {item: item.stash[CASE].id for item in items}
            hits = {g: {i for i in items if ids[i] == g or fnmatchcase(ids[i], g)} for g in globs}
            if missed := [glob for glob in globs if not hits[glob]]:
                self.refuse(BadInput(f"--case {missed[0]!r} matches no case"))
            items[:] = [item for item in items if any(item in hit for hit in hits.values())]

    def _turn(self, item: pytest.Item) -> tuple[int, bool]:
        """Ranks start once for each world size. Cases known to take them down come last."""
        case = item.stash[CASE]
        subject = self.plan.subjects.get(case.backend or "")
        findings = subject.findings if subject else []
        marker = item.get_closest_marker("ranks")
        return max(marker.args) if marker else 0, any(
            f.fatal and f.expects(case.id) for f in findings
        )

    def _case(self, item: pytest.Function) -> Case:
        marker = item.get_closest_marker("about")
        assert marker
        backend, recipe = marker.args
        case_id = f"{item.originalname.removeprefix('test_')}/{item.callspec.id}"
        if len(case_id) > MAX_ID:
            digest = hashlib.sha256(case_id.encode()).hexdigest()[:12]
            case_id = f"{case_id[: MAX_ID - 13]}~{digest}"
        subject = self.plan.subjects.get(backend)
        quantizes = subject and self.plan.recipes
        arithmetic = subject.arithmetic(RECIPES.get(recipe)) if subject and quantizes else None
        return Case(id=clean(case_id), backend=backend, recipe=recipe, arithmetic=arithmetic)
