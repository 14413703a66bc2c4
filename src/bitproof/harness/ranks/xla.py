"""Ranks on XLA devices. They start once, and then run the functions that they are sent."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from select import select
from socket import AF_UNIX, socket
from typing import Any

from bitproof.backends import Unsupported
from bitproof.judge.check import Mismatch
from bitproof.judge.verdicts import RankError, with_traceback
from bitproof.parallel.xla.launch import in_turns, set_matmul_precision, spawn

_START_UP = 120.0  # seconds
_SHUT_DOWN = 30.0


class XlaRanks:
    """Keeps one set of ranks alive, since a TPU serves only one. After a failure they restart."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.connections: list[Connection] = []
        self.host: Any = None  # the process that spawns the ranks

    def run(self, world: int, function: Callable[..., Any], *args: Any) -> list[Any]:
        """What `function(rank, *args)` returns on each rank."""
        try:
            if len(self.connections) != world:
                self._start(world)
            for connection in self.connections:
                connection.send((function, args))
            return self._collect()
        except Unsupported:
            raise
        except BaseException:
            self.close()
            raise

    def _collect(self) -> list[Any]:
        results = {}
        refusal = None
        deadline = time.monotonic() + self.timeout
        while waiting := [
            connection for connection in self.connections if connection not in results
        ]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise Mismatch(f"{len(waiting)} XLA rank(s) hung for over {self.timeout:g} s")
            for connection in (connection for connection in waiting if connection in ready):
                try:
                    results[connection] = rank, outcome = connection.recv()
                except (EOFError, OSError):
                    raise Mismatch("the process of an XLA rank died: see pytest.log") from None
                if isinstance(outcome, RankError):
                    raise RankError(f"rank {rank}: {outcome}")
                refusal = outcome if isinstance(outcome, Unsupported) else refusal
        if refusal:
            raise refusal
        return [outcome for _, outcome in sorted(results.values(), key=lambda pair: pair[0])]

    def _start(self, world: int) -> None:
        self.close()
        with tempfile.TemporaryDirectory() as folder, socket(AF_UNIX) as listener:
            listener.bind(address := str(Path(folder, "ranks")))
            listener.listen(world)
            context = multiprocessing.get_context("spawn")
            self.host = context.Process(target=_host, args=(world, address))
            self.host.start()
            while len(self.connections) < world:
                if listener not in select([listener, self.host.sentinel], [], [], _START_UP)[0]:
                    raise RankError(f"{world} XLA ranks did not start: see pytest.log")
                self.connections.append(Connection(listener.accept()[0].detach()))

    def close(self) -> None:
        if self.host:
            lists = Path(f"/proc/{self.host.pid}/task").glob("*/children")
            ranks = [int(pid) for children in lists for pid in children.read_text().split()]
            for pid in ranks:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            if ranks:  # the host ends once it has seen them end, and only then are the chips free
                self.host.join(_SHUT_DOWN)
            self.host.kill()
            self.host.join()
        self.host = None
        self.connections = []


def _host(world: int, address: str) -> None:
    os.environ["CPU_NUM_DEVICES"] = str(world)
    try:
        spawn(_serve, address, start_method="fork")
    except BrokenProcessPool:  # its ranks were killed, and it has waited for each
        os._exit(1)


def _serve(index: int, address: str) -> None:
    import torch_xla.runtime as xr

    set_matmul_precision("highest")  # the checks hold float32 training to float32's bounds
    rank = xr.global_ordinal()
    with Client(address, "AF_UNIX") as connection, suppress(EOFError):
        while True:
            function, args = connection.recv()
            try:
                with in_turns():
                    outcome = function(rank, *args)
            except Unsupported as reason:
                outcome = reason
            except Exception as error:
                outcome = RankError(with_traceback(error))
            connection.send((rank, outcome))
