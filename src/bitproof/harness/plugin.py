"""The pytest side of a run: gives suites their backends, and tells the supervisor each verdict."""

import faulthandler
import gc
import json
import os
import signal
import time
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress

import numpy as np
import pytest

from bitproof.backends import BUILT_IN
from bitproof.backends.packages import packages_of
from bitproof.devices import manual_seed
from bitproof.errors import BitproofError
from bitproof.harness import coverage
from bitproof.harness.collection import CASE, CHECK, PLAN, Collector, world_of
from bitproof.harness.failing_inputs import save_failing_input
from bitproof.harness.options import Options
from bitproof.harness.parent_watch import exit_with_parent
from bitproof.harness.ranks.pool import Pool
from bitproof.harness.ranks.worker import Worker
from bitproof.harness.ranks.xla import XlaRanks
from bitproof.harness.settings import OPTION, RankSettings, RunnerSettings, read_settings
from bitproof.judge.check import Check
from bitproof.judge.results import Case
from bitproof.judge.verdicts import conclude, worst_mismatch
from bitproof.printable import clean
from bitproof.report.stack import describe_device, versions_of
from bitproof.train.command import require_packages
from bitproof.train.config.resolve import load_config
from bitproof.train.config.stand_ins import stand_ins

# Quick cases that a runner claims at a time. Neighbouring cases use the same kernels and imports.
_BATCH = 24


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(OPTION, help="set by `bitproof check`")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "about(backend, recipe): what the case is about")
    config.addinivalue_line("markers", "ranks(n, devices): it runs on n ranks, or XLA devices")
    settings = read_settings(config.getoption(OPTION))
    role = Worker(settings) if isinstance(settings, RankSettings) else Reporter(settings)
    config.pluginmanager.register(role)


@pytest.fixture(scope="session")
def options(pytestconfig: pytest.Config) -> Options:
    return pytestconfig.stash[PLAN].options


@pytest.fixture(scope="session")
def xla_ranks(options: Options) -> Iterator[XlaRanks]:
    # With half the time limit, a hang fails its own case before the supervisor ends the run.
    ranks = XlaRanks(options.timeout / 2)
    yield ranks
    ranks.close()


@pytest.fixture
def check(request: pytest.FixtureRequest) -> Check:
    return request.node.stash[CHECK]


@pytest.fixture(autouse=True)
def rng(request: pytest.FixtureRequest, options: Options) -> np.random.Generator:
    """Seeded, as torch is here, from `--seed` and the case's id, so a case repeats on its own."""
    case_id = request.node.stash[CASE].id
    generator = np.random.default_rng([options.seed, zlib.crc32(case_id.encode())])
    manual_seed(int(generator.integers(2**63)))
    return generator


class Reporter(Collector):
    """The plugin of a process that the supervisor started."""

    def __init__(self, settings: RunnerSettings) -> None:
        super().__init__(settings.options)
        self.settings = settings
        exit_with_parent(settings.events)
        os.set_inheritable(settings.events, False)
        self.events = os.fdopen(settings.events, "w", buffering=1)
        self.tracebacks = settings.tracebacks.open("w")  # it stays open until the process dies
        faulthandler.enable(self.tracebacks)
        faulthandler.register(signal.SIGUSR1, self.tracebacks)
        self.pool: Pool | None = None
        self.next_heartbeat = 0.0
        self.scope = coverage.Scope()
        self.cases: dict[str, Case] = {}  # the selected ones, with their verdicts so far
        self.exit_code = 0  # of the worst case or refusal so far; other nodes exit with it

    def send(self, **event: object) -> None:
        self.events.write(json.dumps(event) + "\n")

    def refuse(self, error: BitproofError) -> None:
        self.send(refused=str(error), exit_code=error.exit_code)
        self.exit_code = self.exit_code or error.exit_code

    def heartbeat(self) -> None:
        """Tell the supervisor that this process is waiting for ranks, and has not hung itself."""
        if time.monotonic() > self.next_heartbeat:
            self.next_heartbeat = time.monotonic() + min(1, self.options.timeout / 4)
            self.send(waiting=True)

    def prepare(self, session: pytest.Session) -> None:
        if (listener := self.settings.listener) is not None:
            self.pool = Pool(self.options, listener, self.settings.folder, self.heartbeat)
        if self.options.definition.needs_trainer:
            require_packages()
        if self.options.config:
            config = load_config(self.options.config)
            self.options.backend = self.options.backend or [config.backend]
            self.options.recipe = self.options.recipe or [config.recipe or "current"]
            self.send(warnings=stand_ins(self.options.config))
        self.send(loading=self.options.backend or self.options.definition.backends)
        super().prepare(session)
        self.send(loading=[], warnings=self.plan.warnings)
        own = {name: packages_of(name) for name in self.plan.backends if name not in BUILT_IN}
        stack = {name: versions_of(packages) for name, packages in own.items() if packages}
        self.send(stack=stack | {"device": describe_device(self.options.device)})
        if self.pool:
            self.pool.meet()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.cases = {item.stash[CASE].id: item.stash[CASE] for item in session.items}
        if ignored := session.config.option.ignore or session.config.option.ignore_glob:
            self.send(warnings=[f"pytest was told to leave out the checks in {', '.join(ignored)}"])
        if left := Counter(case.check for case in self.left_to_full):
            checks = ", ".join(f"{count} of {check}" for check, count in left.items())
            why = "take long to compile on XLA, and are left to --level full"
            self.send(warnings=[f"{left.total()} cases {why}: {checks}"])
        if narrowed := 0 < len(self.cases) < len(self.all_cases):
            share = f"{len(self.cases)} of its {len(self.all_cases)} cases"
            self.send(warnings=[f"--case or pytest's options narrow this run to {share}"])
        self.scope = coverage.scope_of(
            self.options, self.plan.needs(), self.all_cases, narrowed=narrowed or bool(ignored)
        )
        cases = [case.model_dump(exclude_defaults=True) for case in self.cases.values()]
        self.send(collected=cases, scope=self.scope.model_dump())
        if self.pool:
            self.pool.store.post("memo", self.plan.memo)
        gc.freeze()
        gc.enable()

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Share the cases among runners. A batch goes to the first runner that asks for it."""
        if self.settings.runners == 1 or session.testsfailed:
            return None
        batch = 1 if self.options.full else _BATCH
        for start in range(0, len(session.items), batch):
            if self._claim(f"batch-{start}"):
                for item in session.items[start : start + batch]:
                    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return True

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.send(started=item.stash[CASE].id)
        if not item.get_closest_marker("about"):
            raise LookupError(
                f"{item.nodeid} belongs to no backend. It must take one of the arguments from "
                "which its suite's conftest.py makes cases"
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        if self.pool and world_of(item):
            try:
                self.pool.start(world_of(item))
            except BitproofError as error:
                self.refuse(error)
                pytest.exit(str(error), error.exit_code)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if not (self.pool and world_of(pyfuncitem)):
            return None
        try:
            case = pyfuncitem.stash[CASE]
            self.pool.run(case.id, pyfuncitem.stash[CHECK], fatal=self.is_fatal(case))
        except BitproofError as error:  # a whole node is lost
            self.refuse(error)
            pyfuncitem.session.shouldstop = str(error)
            raise
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # pytest keeps all that each case printed until the end, and has no public way to cut it.
        sections = item._report_sections
        sections[:] = [(when, stream, clean(text)) for when, stream, text in sections]
        if call.when == "teardown" or (call.when == "setup" and not call.excinfo):
            return (yield)
        error = call.excinfo.value if call.excinfo else None
        case = item.stash[CASE]
        check = item.stash[CHECK]
        case = conclude(case, check, error, self.findings(case), self.options.fail_on)
        case.seconds = round(call.duration, 4)
        self.cases[case.id] = case
        if case.failed:
            self.exit_code = 1
            case.repeat = self.options.repeat(case)
            if mismatch := worst_mismatch(check, error):
                backend = self.plan.backends.get(case.backend or "")
                save_failing_input(case, mismatch, backend, self.options.folder, self._claim)
        else:
            call.excinfo = None  # spares pytest the formatting of a traceback
        self.send(case=case.model_dump())
        report = yield
        if case.failed:
            report.outcome, report.longrepr = "failed", case.message
        elif case.verdict != "passed":
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, case.message)
        return report

    def _claim(self, name: str) -> bool:
        """Whether this runner is the first of the run to ask for `name`."""
        try:
            (self.settings.folder.parent / name).mkdir()
        except FileExistsError:
            return False
        return True

    def pytest_sessionfinish(self) -> None:
        self.send(finished=True)

    def pytest_unconfigure(self) -> None:
        if self.pool:
            uncovered = self.scope.gaps(list(self.cases.values())) or not self.cases
            with suppress(BitproofError):  # a node that is lost now changes no verdict
                self.pool.close(self.exit_code or (3 if uncovered else 0))
