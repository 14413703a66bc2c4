"""Turns a suite's pytest items into cases. Every process gets the same cases and ids."""

import hashlib
from collections import Counter
from collections.abc import Generator
from fnmatch import fnmatchcase

import pytest

from bitproof.errors import BadInput, BitproofError, CannotRun, from_os
from bitproof.harness.options import Options
from bitproof.harness.plan import Plan
from bitproof.judge.calls import noting_calls
from bitproof.judge.check import Check
from bitproof.judge.findings import Finding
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


def _is_placeholder(item: pytest.Item) -> bool:
    """pytest makes one skipped item for a check that has no parameters on this stack."""
    reasons = (marker.kwargs.get("reason", "") for marker in item.iter_markers("skip"))
    return any(reason.startswith("got empty parameter set") for reason in reasons)


class Collector:
    """The part of the pytest plugin that the reporting process and the ranks have in common."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.all_cases: list[Case] = []  # before any selection
        self.left_to_full: list[Case] = []

    def refuse(self, error: BitproofError) -> None:
        raise NotImplementedError

    def prepare(self, session: pytest.Session) -> None:
        self.plan = session.config.stash[PLAN] = Plan(self.options)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        try:
            self.prepare(session)
        except (BitproofError, OSError) as error:
            refusal = from_os(error) if isinstance(error, OSError) else error
            self.refuse(refusal)
            pytest.exit(str(refusal), refusal.exit_code)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.refuse(CannotRun(f"cannot collect {report.nodeid}:\n{report.longreprtext}"))

    @pytest.hookimpl(tryfirst=True)  # before pytest's -k and -m take items away
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        items[:] = [item for item in items if not _is_placeholder(item)]
        for item in items:
            item.stash[CASE] = self._case(item)
            item.stash[CHECK] = Check(past_mild=not world_of(item), past_explained=True)
        self._leave_slow_compiles(items)
        self._leave_repeated_deaths(items)
        self.all_cases = [item.stash[CASE] for item in items]
        for case_id, count in Counter(case.id for case in self.all_cases).most_common(1):
            if count > 1:
                self.refuse(CannotRun(f"{count} cases have the id {case_id}"))
        items.sort(key=self._order)
        if globs := self.options.case:
            ids = {item: item.stash[CASE].id for item in items}
            hits = {g: {i for i in items if ids[i] == g or fnmatchcase(ids[i], g)} for g in globs}
            if missed := [glob for glob in globs if not hits[glob]]:
                self.refuse(BadInput(f"--case {missed[0]!r} matches no case"))
                hits = {}
            items[:] = [item for item in items if any(item in hit for hit in hits.values())]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Watch for the functions through which this case could inherit a known finding."""
        case = item.stash[CASE]
        inheritable = (f for f in self.findings(case) if f.is_inherited_by(case.backend))
        functions = {f.function for f in inheritable if f.function and f.expects(case.id)}
        with noting_calls(item.stash[CHECK], functions):
            return (yield)

    def findings(self, case: Case) -> list[Finding]:
        backend = self.plan.backends.get(case.backend or "")
        return backend.findings if backend else []

    def is_fatal(self, case: Case) -> bool:
        return any(f.fatal and f.expects(case.id) for f in self.findings(case))

    def _leave_slow_compiles(self, items: list[pytest.Function]) -> None:
        """`--case` can still name any of them."""
        options = self.options
        if options.device != "xla" or options.full or options.case:
            return
        globs = options.definition.quick_on_xla
        slow = {i for i in items if not any(fnmatchcase(i.stash[CASE].id, g) for g in globs)}
        self.left_to_full = [item.stash[CASE] for item in items if item in slow]
        items[:] = [item for item in items if item not in slow]

    def _leave_repeated_deaths(self, items: list[pytest.Function]) -> None:
        """A default run restarts its ranks for a known fatal case only on the fewest of them."""
        options = self.options
        if options.full or options.case or options.ranks or options.backend:
            return
        fatal = sorted((item for item in items if self.is_fatal(item.stash[CASE])), key=world_of)
        first: dict[str, pytest.Function] = {}
        for item in fatal:
            first.setdefault(item.stash[CASE].id.replace(f"-{world_of(item)}ranks", ""), item)
        items[:] = [item for item in items if item not in fatal or item in first.values()]

    def _order(self, item: pytest.Item) -> tuple[int, bool]:
        """By world size, so that ranks start once for each. Cases known to kill them come last."""
        marker = item.get_closest_marker("ranks")
        return max(marker.args) if marker else 0, self.is_fatal(item.stash[CASE])

    def _case(self, item: pytest.Function) -> Case:
        marker = item.get_closest_marker("about")
        name, recipe = marker.args if marker else (None, None)
        label = item.callspec.id if hasattr(item, "callspec") else "unplaced"
        case_id = f"{item.originalname.removeprefix('test_')}/{label}"
        if len(case_id) > MAX_ID:
            digest = hashlib.sha256(case_id.encode()).hexdigest()[:12]
            case_id = f"{case_id[: MAX_ID - 13]}~{digest}"
        backend = self.plan.backends.get(name)
        quantizes = backend and self.plan.recipes
        arithmetic = backend.arithmetic(RECIPES.get(recipe)) if backend and quantizes else None
        return Case(id=clean(case_id), backend=name, recipe=recipe, arithmetic=arithmetic)
