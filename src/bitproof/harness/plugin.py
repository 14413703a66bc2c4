"""The pytest side of a run: gives suites their backends, and tells the supervisor each verdict."""

import faulthandler
import hashlib
import json
import os
import re
import signal
import zlib
from collections.abc import Generator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from bitproof.errors import BadInput, BitproofError, CannotRun, brief
from bitproof.harness.check import Check, Mismatch
from bitproof.harness.options import Options
from bitproof.harness.plan import Plan
from bitproof.harness.report.model import Case, clean
from bitproof.harness.stack import describe_device
from bitproof.harness.verdicts import conclude
from bitproof.recipes import RECIPES

PLAN = pytest.StashKey[Plan]()
_CASE = pytest.StashKey[Case]()
_CHECK = pytest.StashKey[Check]()
MAX_SAVED_VECTORS = 20
MAX_ID = 160


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bitproof", help="set by `bitproof check`")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "about(backend, recipe): the case's cell in the report")
    config.pluginmanager.register(Reporter(json.loads(config.getoption("bitproof"))))


@pytest.fixture(scope="session")
def options(pytestconfig: pytest.Config) -> Options:
    return pytestconfig.stash[PLAN].options


@pytest.fixture
def check(request: pytest.FixtureRequest) -> Check:
    return request.node.stash[_CHECK]


@pytest.fixture(autouse=True)
def rng(request: pytest.FixtureRequest, options: Options) -> np.random.Generator:
    """From `--seed` and the case's id alone, so a case repeats on its own. Seeds torch too."""
    case_id = request.node.stash[_CASE].id
    generator = np.random.default_rng([options.seed, zlib.crc32(case_id.encode())])
    torch.manual_seed(int(generator.integers(2**63)))
    return generator


class Reporter:
    def __init__(self, link: dict[str, Any]) -> None:
        self.options = Options(**link["options"])
        os.set_inheritable(link["events"], False)
        self.events = os.fdopen(link["events"], "w", buffering=1)
        self.stacks = Path(link["stacks"]).open("w")  # noqa: SIM115 (open until the process dies)
        faulthandler.enable(self.stacks)
        faulthandler.register(signal.SIGUSR1, self.stacks)
        self.saved = 0

    def send(self, **event: object) -> None:
        self.events.write(json.dumps(event) + "\n")

    def refuse(self, error: BitproofError) -> None:
        self.send(refused=str(error), exit_code=error.exit_code)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        try:
            self.plan = session.config.stash[PLAN] = Plan(self.options)
        except BitproofError as error:
            self.refuse(error)
            pytest.exit(str(error), error.exit_code)
        self.send(stack={"device": describe_device(self.options.device)})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.refuse(CannotRun(f"cannot collect {report.nodeid}:\n{report.longreprtext}"))

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        # pytest stands a placeholder in for a check that has no parameters on this stack.
        items[:] = [item for item in items if item.get_closest_marker("about")]
        for item in items:
            item.stash[_CASE], item.stash[_CHECK] = self._case(item), Check()
        if globs := self.options.case:
            ids = {item: item.stash[_CASE].id for item in items}
            hits = {g: {i for i in items if ids[i] == g or fnmatchcase(ids[i], g)} for g in globs}
            if missed := [glob for glob in globs if not hits[glob]]:
                self.refuse(BadInput(f"--case {missed[0]!r} matches no case"))
            items[:] = [item for item in items if any(item in hit for hit in hits.values())]

    def _case(self, item: pytest.Function) -> Case:
        marker = item.get_closest_marker("about")
        assert marker
        backend, recipe = marker.args
        case_id = f"{item.originalname.removeprefix('test_')}/{item.callspec.id}"
        if len(case_id) > MAX_ID:
            digest = hashlib.sha256(case_id.encode()).hexdigest()[:12]
            case_id = f"{case_id[: MAX_ID - 13]}~{digest}"
        subject = self.plan.subjects.get(backend)
        arithmetic = subject.arithmetic(RECIPES.get(recipe)) if subject else None
        return Case(id=clean(case_id), backend=backend, recipe=recipe, arithmetic=arithmetic)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        cases = [item.stash[_CASE].model_dump(exclude_defaults=True) for item in session.items]
        self.send(collected=cases)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.send(started=item.stash[_CASE].id)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.when == "teardown" or (call.when == "setup" and not call.excinfo):
            return (yield)
        error = call.excinfo.value if call.excinfo else None
        case = item.stash[_CASE]
        subject = self.plan.subjects.get(case.backend or "")
        case = conclude(case, item.stash[_CHECK], error, subject.findings if subject else [])
        case.seconds = round(call.duration, 4)
        failed = case.verdict in ("failed", "error")
        if failed:
            case.repeat = self.options.repeat(case.id, case.backend)
            self._save_vector(case, error)
        else:
            call.excinfo = None  # spares pytest the formatting of a traceback
        self.send(case=case.model_dump())
        report = yield
        if failed:
            report.outcome, report.longrepr = "failed", case.message
        elif case.verdict != "passed":
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, case.message)
        return report

    def _save_vector(self, case: Case, error: BaseException | None) -> None:
        if not (isinstance(error, Mismatch) and error.save) or self.saved >= MAX_SAVED_VECTORS:
            return
        self.saved += 1
        folder = Path("failures", f"{self.saved:02}-{re.sub(r'[^A-Za-z0-9.-]+', '_', case.id)}")
        try:
            error.save(self.options.folder / folder)
            case.vector = str(folder)
        except OSError as problem:
            case.message += f"\nThe failing input could not be saved: {brief(problem)}"

    def pytest_sessionfinish(self) -> None:
        self.send(finished=True)
