"""Turns a suite's pytest items into cases. Every process gets the same cases and ids."""

import hashlib
from fnmatch import fnmatchcase

import pytest

from bitproof.errors import BadInput, BitproofError, CannotRun
from bitproof.harness.options import Options
from bitproof.harness.plan import Plan
from bitproof.judge.check import Check
from bitproof.judge.results import Case
from bitproof.printable import clean
from bitproof.recipes import RECIPES

PLAN = pytest.StashKey[Plan]()
CASE = pytest.StashKey[Case]()
CHECK = pytest.StashKey[Check]()
MAX_ID = 160


def world_of(item: pytest.Item) -> int:
    """How many ranks run the case, or 0 if pytest's own process does."""
    marker = item.get_closest_marker("ranks")
    return marker.args[0] if marker else 0


class Collector:
    """The part of the pytest plugin that the reporting process and the ranks have in common."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def refuse(self, error: BitproofError) -> None:
        raise NotImplementedError

    def prepare(self, session: pytest.Session) -> None:
        self.plan = session.config.stash[PLAN] = Plan(self.options)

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
        # For a check that has no parameters on this stack, pytest makes a placeholder item.
        items[:] = [item for item in items if item.get_closest_marker("about")]
        for item in items:
            item.stash[CASE] = self._case(item)
            item.stash[CHECK] = Check()
        items.sort(key=self._order)
        if globs := self.options.case:
            ids = {item: item.stash[CASE].id for item in items}
            hits = {g: {i for i in items if ids[i] == g or fnmatchcase(ids[i], g)} for g in globs}
            if missed := [glob for glob in globs if not hits[glob]]:
                self.refuse(BadInput(f"--case {missed[0]!r} matches no case"))
            items[:] = [item for item in items if any(item in hit for hit in hits.values())]

    def _order(self, item: pytest.Item) -> tuple[int, bool]:
        """By world size, so that ranks start once for each. Cases known to kill them come last."""
        case = item.stash[CASE]
        backend = self.plan.backends.get(case.backend or "")
        findings = backend.findings if backend else []
        marker = item.get_closest_marker("ranks")
        world = max(marker.args) if marker else 0
        return world, any(f.fatal and f.expects(case.id) for f in findings)

    def _case(self, item: pytest.Function) -> Case:
        marker = item.get_closest_marker("about")
        assert marker
        name, recipe = marker.args
        case_id = f"{item.originalname.removeprefix('test_')}/{item.callspec.id}"
        if len(case_id) > MAX_ID:
            digest = hashlib.sha256(case_id.encode()).hexdigest()[:12]
            case_id = f"{case_id[: MAX_ID - 13]}~{digest}"
        backend = self.plan.backends.get(name)
        quantizes = backend and self.plan.recipes
        arithmetic = backend.arithmetic(RECIPES.get(recipe)) if backend and quantizes else None
        return Case(id=clean(case_id), backend=name, recipe=recipe, arithmetic=arithmetic)
