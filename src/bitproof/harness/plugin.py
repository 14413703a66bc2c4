"""The pytest side of a run: gives suites their backends, and tells the supervisor each verdict."""

import faulthandler
import gc
import json
import os
import re
import signal
import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from bitproof.devices import manual_seed
from bitproof.errors import BitproofError, brief
from bitproof.harness.check import Check, Mismatch
from bitproof.harness.collection import CASE, CHECK, PLAN, Collector, world_of
from bitproof.harness.lifeline import die_with
from bitproof.harness.options import Options
from bitproof.harness.ranks.pool import Pool
from bitproof.harness.ranks.worker import Worker
from bitproof.harness.report.model import Case
from bitproof.harness.stack import describe_device
from bitproof.harness.verdicts import conclude
from bitproof.harness.xla_ranks import XlaRanks
from bitproof.train.command import require_packages
from bitproof.train.resolve import load_config

MAX_SAVED_VECTORS = 20
_BATCH = 24  # quick cases that a runner claims at a time. Neighbours share what they load


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bitproof", help="set by `bitproof check`")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "about(backend, recipe): the case's cell in the report")
    config.addinivalue_line("markers", "ranks(n, devices): it runs on n ranks, or XLA devices")
    link = json.loads(config.getoption("bitproof"))
    on_a_rank = "launch" in link
    role = Worker(Options(**link["options"]), link["launch"]) if on_a_rank else Reporter(link)
    config.pluginmanager.register(role)


@pytest.fixture(scope="session")
def options(pytestconfig: pytest.Config) -> Options:
    return pytestconfig.stash[PLAN].options


@pytest.fixture(scope="session")
def xla_ranks(options: Options) -> Iterator[XlaRanks]:
    ranks = XlaRanks(options.timeout / 2)  # a hang fails its case before it ends the run
    yield ranks
    ranks.close()


@pytest.fixture
def check(request: pytest.FixtureRequest) -> Check:
    return request.node.stash[CHECK]


@pytest.fixture(autouse=True)
def rng(request: pytest.FixtureRequest, options: Options) -> np.random.Generator:
    """From `--seed` and the case's id alone, so a case repeats on its own. Seeds torch too."""
    case_id = request.node.stash[CASE].id
    generator = np.random.default_rng([options.seed, zlib.crc32(case_id.encode())])
    manual_seed(int(generator.integers(2**63)))
    return generator


class Reporter(Collector):
    def __init__(self, link: dict[str, Any]) -> None:
        super().__init__(Options(**link["options"]))
        die_with(link["events"])
        os.set_inheritable(link["events"], False)
        self.events = os.fdopen(link["events"], "w", buffering=1)
        self.stacks = Path(link["stacks"]).open("w")  # noqa: SIM115 (open until the process dies)
        faulthandler.enable(self.stacks)
        faulthandler.register(signal.SIGUSR1, self.stacks)
        self.scratch, self.listener = Path(link["stacks"]).parent, link["listener"]
        self.runners = link["runners"]
        self.pool: Pool | None = None
        self.saved, self.next_beat, self.checked = 0, 0.0, False
        self.exit_code = 0  # for the other nodes: that of the worst case or refusal

    def send(self, **event: object) -> None:
        self.events.write(json.dumps(event) + "\n")

    def refuse(self, error: BitproofError) -> None:
        self.send(refused=str(error), exit_code=error.exit_code)
        self.exit_code = self.exit_code or error.exit_code

    def heartbeat(self) -> None:
        """While this process waits for ranks, their time limit applies and not its own."""
        if time.monotonic() > self.next_beat:
            self.next_beat = time.monotonic() + min(1, self.options.timeout / 4)
            self.send(waiting=True)

    def prepare(self, session: pytest.Session) -> None:
        if self.listener is not None:
            self.pool = Pool(self.options, self.listener, self.scratch, self.heartbeat)
        if self.options.suite in ("e2e-fp8", "bench"):
            require_packages()
        if self.options.config:
            config = load_config(self.options.config)
            self.options.backend = self.options.backend or [config.backend]
            self.options.recipe = self.options.recipe or [config.recipe or "current"]
        super().prepare(session)
        self.send(stack={"device": describe_device(self.options.device)})
        if self.pool:
            self.pool.meet()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        cases = [item.stash[CASE].model_dump(exclude_defaults=True) for item in session.items]
        self.send(collected=cases)
        gc.freeze()
        gc.enable()

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Runners share the cases: a batch goes to the first that makes its folder."""
        if self.runners == 1 or session.testsfailed:
            return None
        batch = 1 if self.options.full else _BATCH
        for start in range(0, len(session.items), batch):
            try:
                (self.scratch.parent / f"batch-{start}").mkdir()
            except FileExistsError:
                continue
            for item in session.items[start : start + batch]:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return True

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.send(started=item.stash[CASE].id)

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
            self.pool.run(pyfuncitem.stash[CASE].id, pyfuncitem.stash[CHECK])
        except BitproofError as error:  # a whole node is lost
            self.refuse(error)
            pyfuncitem.session.shouldstop = str(error)
            raise
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.when == "teardown" or (call.when == "setup" and not call.excinfo):
            return (yield)
        error = call.excinfo.value if call.excinfo else None
        case = item.stash[CASE]
        subject = self.plan.subjects.get(case.backend or "")
        case = conclude(case, item.stash[CHECK], error, subject.findings if subject else [])
        case.seconds = round(call.duration, 4)
        failed = case.verdict in ("failed", "error")
        self.checked |= case.verdict in ("passed", "known")
        if failed:
            self.exit_code = 1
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
        full = self.saved >= MAX_SAVED_VECTORS // self.runners
        if full or not (isinstance(error, Mismatch) and error.save):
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

    def pytest_unconfigure(self) -> None:
        if self.pool:
            with suppress(BitproofError):  # a node that is lost now changes no verdict
                self.pool.close(self.exit_code or (0 if self.checked else 3))
