"""The pytest plugin of a rank. It runs the cases that the store names, and posts what happened."""

import gc
import os
import socket
from itertools import count

import pytest
import torch
import torch.distributed as dist

from bitproof.backends import Unsupported
from bitproof.devices import open_device
from bitproof.errors import BitproofError
from bitproof.harness.collection import CASE, CHECK, Collector
from bitproof.harness.ranks.store import Store
from bitproof.harness.settings import RankSettings
from bitproof.judge.check import Mismatch
from bitproof.judge.verdicts import with_traceback
from bitproof.printable import clean

_YOUNG_OBJECTS = 20_000  # new objects between garbage collections, in place of Python's 700


class Worker(Collector):
    def __init__(self, settings: RankSettings) -> None:
        options = settings.options
        super().__init__(options)
        self.store = Store(options)
        self.launch = settings.launch
        self.rank = int(os.environ["RANK"])

    def prepare(self, session: pytest.Session) -> None:
        if self.options.device == "cuda":
            torch.cuda.set_device(open_device(f"cuda:{os.environ['LOCAL_RANK']}"))
        super().prepare(session)
        self.plan.memo = self.store.read("memo")

    def refuse(self, error: BitproofError) -> None:
        self.store.post(f"{self.launch}/refused", f"on {socket.gethostname()}: {error}")

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        items = {item.stash[CASE].id: item for item in session.items}
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()
        # NCCL alone, as in most training: a function that reduces a CPU tensor must not pass.
        dist.init_process_group("nccl" if self.options.device == "cuda" else "gloo")
        self.store.post(f"{self.launch}/ready/{self.rank}", socket.gethostname())
        for self.turn in count():
            item = items[self.store.read(f"{self.launch}/{self.turn}/case")]
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.when == "teardown" or (call.when == "setup" and not call.excinfo):
            return
        check = item.stash[CHECK]
        error = call.excinfo.value if call.excinfo else None
        outcome, text = _outcome(error)
        if call.when == "call":
            call.excinfo = None  # spares pytest the formatting of a traceback
        result = {"outcome": outcome, "text": clean(text), "check": check.export()}
        self.store.post(f"{self.launch}/{self.turn}/result/{self.rank}", result)
        self.store.count(f"{self.launch}/{self.turn}/results", add=1)


def _outcome(error: BaseException | None) -> tuple[str, str]:
    if error is None:
        return "passed", ""
    if isinstance(error, Unsupported):
        return "skipped", str(error)
    if isinstance(error, Mismatch):
        return "failed", str(error)
    return "error", with_traceback(error)
