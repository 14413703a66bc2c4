"""The pytest plugin of a rank: runs the cases that the store names, and posts what happened."""

import os
import socket
from itertools import count

import pytest
import torch
import torch.distributed as dist

from bitproof.backends import Unsupported
from bitproof.errors import BitproofError
from bitproof.harness.check import Mismatch
from bitproof.harness.collection import CASE, CHECK, Collector
from bitproof.harness.options import Options
from bitproof.harness.ranks.board import Board
from bitproof.harness.report.model import clean
from bitproof.harness.verdicts import with_traceback


class Worker(Collector):
    def __init__(self, options: Options, launch: int) -> None:
        super().__init__(options)
        self.board, self.launch, self.rank = Board(options), launch, int(os.environ["RANK"])
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    def refuse(self, error: BitproofError) -> None:
        self.board.post(f"{self.launch}/refused", f"on {socket.gethostname()}: {error}")

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        items = {item.stash[CASE].id: item for item in session.items}
        # Offloaded gradients need gloo beside NCCL.
        dist.init_process_group("cpu:gloo,cuda:nccl" if self.options.device == "cuda" else "gloo")
        self.board.post(f"{self.launch}/ready/{self.rank}", socket.gethostname())
        for self.turn in count():
            item = items[self.board.read(f"{self.launch}/{self.turn}/case")]
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.when == "teardown" or (call.when == "setup" and not call.excinfo):
            return
        check, error = item.stash[CHECK], call.excinfo.value if call.excinfo else None
        outcome, text = "passed", ""
        if isinstance(error, Unsupported | Mismatch):
            outcome, text = "skipped" if isinstance(error, Unsupported) else "failed", str(error)
        elif error is not None:
            outcome, text = "error", with_traceback(error)
        if call.when == "call":
            call.excinfo = None  # spares pytest the formatting of a traceback
        result = {"outcome": outcome, "text": clean(text), "check": check.export()}
        self.board.post(f"{self.launch}/{self.turn}/result/{self.rank}", result)
