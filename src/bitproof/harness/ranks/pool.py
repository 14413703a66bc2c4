"""On the leading node: runs each case on all ranks, and restarts them when that is needed."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from bitproof.backends import Unsupported
from bitproof.cluster import JOIN_SECONDS
from bitproof.errors import BadInput, CannotRun
from bitproof.harness.options import Options
from bitproof.harness.ranks import node
from bitproof.harness.ranks.store import Store, wait
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.verdicts import RankError

_GRACE = 3.0  # once one rank has failed, the others get at least this many seconds to finish
_SHORT_GRACE = 0.25  # the same, where a known finding says that they will be left waiting
_STOP_SECONDS = 60.0


class Pool:
    def __init__(
        self, options: Options, listener: int, scratch: Path, heartbeat: Callable[[], None]
    ) -> None:
        self.options = options
        self.heartbeat = heartbeat
        self.store = Store(options, listener)
        self.nodes = range(options.cluster.nnodes)
        self.launch = 0  # how often the ranks have been restarted
        self.turn = 0  # how many cases they have run since then
        self.hosts: list[str] = []  # the host name of each rank; empty while none is running
        self.own_node = threading.Thread(target=node.serve, args=(options, scratch), daemon=True)
        self.own_node.start()

    def meet(self) -> None:
        """Wait for every node, and check that all were given the same options."""
        keys = [f"node/{i}" for i in self.nodes]
        ours = node.must_agree(self.options)
        if not self._wait(lambda: self.store.has(*keys), JOIN_SECONDS):
            joined = self.store.count("nodes")
            raise CannotRun(f"only {joined} of {len(keys)} nodes joined in {JOIN_SECONDS} s")
        for other in map(self.store.read, keys):
            for name, value in other["options"].items():
                if value != ours[name]:
                    raise BadInput(f"{name} is {ours[name]} here, but {value} on {other['host']}")

    def start(self, world: int) -> None:
        if len(self.hosts) == world:
            return
        if self.hosts:
            self._stop(tracebacks=False)
        self.store.post(f"{self.launch}/order", {"per_node": world // len(self.nodes)})
        ready = [f"{self.launch}/ready/{rank}" for rank in range(world)]
        refused = f"{self.launch}/refused"
        self._wait(lambda: self.store.has(*ready) or self._broken(), JOIN_SECONDS)
        if not self.store.has(*ready):
            why = self.store.read(refused) if self.store.has(refused) else None
            deaths, tracebacks = self._stop(tracebacks=True)
            why = why or self._by_rank(deaths or tracebacks) or "torchrun failed: see pytest.log"
            raise CannotRun(f"{world} ranks did not start: {why}")
        self.hosts = [self.store.read(key) for key in ready]

    def run(self, case_id: str, check: Check, *, fatal: bool) -> None:
        """Fill `check`, and raise what the case would have raised in one process."""
        results, timed_out = self._collect(case_id, fatal)
        for result in results.values():
            check.absorb(result["check"])
        check.notes["ranks"] = str(len(self.hosts))
        said = {rank: r["text"] for rank, r in results.items() if r["outcome"] != "passed"}
        outcomes = {result["outcome"] for result in results.values()}
        if missing := [rank for rank in range(len(self.hosts)) if rank not in results]:
            raise self._abandon(missing, said, timed_out)
        text = self._by_rank(said)
        first_lines = {message.partition("\n")[0] for message in said.values()}
        alike = len(said) == len(results) and len(first_lines) == 1
        if "error" in outcomes and not alike:
            self._stop(tracebacks=False)  # a collective may be half done
        # Each is a problem of its own, so that a finding for one rank's excuses no other rank's.
        wrong: dict[str, dict[int, str]] = defaultdict(dict)
        for rank in (rank for rank in said if results[rank]["outcome"] == "failed"):
            wrong[said[rank]][rank] = said[rank]
        check.mismatches += (Mismatch(self._by_rank(some)) for some in wrong.values())
        if "error" in outcomes:
            raise RankError(text)
        if outcomes == {"skipped"}:
            raise Unsupported(said[0])
        if "skipped" in outcomes:
            raise Mismatch(text)

    def close(self, exit_code: int) -> None:
        try:
            if self.hosts:
                self._stop(tracebacks=False)
        finally:
            self.store.post(f"{self.launch}/order", {"exit_code": exit_code})
            # A thread that returns from the store's C++ while Python exits aborts the process.
            self._wait(lambda: not self.own_node.is_alive(), _STOP_SECONDS)
        self._wait(lambda: self.store.count("left") >= len(self.nodes), 10)

    def _collect(self, case_id: str, fatal: bool) -> tuple[dict[int, Any], bool]:
        """The result of each rank that answered, and whether the time limit was reached."""
        turn = f"{self.launch}/{self.turn}"
        self.turn += 1
        self.store.post(f"{turn}/case", case_id)
        results: dict[int, Any] = {}
        start = time.monotonic()

        def finished() -> bool:
            if self.store.count(f"{turn}/results") > len(results):
                for rank in set(range(len(self.hosts))) - results.keys():
                    if self.store.has(key := f"{turn}/result/{rank}"):
                        results[rank] = self.store.read(key)
            return len(results) == len(self.hosts) or self._broken()

        def one_failed() -> bool:
            return any(result["outcome"] != "passed" for result in results.values())

        timed_out = not self._wait(lambda: finished() or one_failed(), self.options.timeout)
        if not timed_out:
            doomed = fatal and any(r["outcome"] in ("failed", "error") for r in results.values())
            self._wait(finished, max(_SHORT_GRACE if doomed else _GRACE, time.monotonic() - start))
        return dict(sorted(results.items())), timed_out

    def _abandon(self, missing: list[int], said: dict[int, str], timed_out: bool) -> Mismatch:
        """Stop all ranks, and explain why the `missing` ones gave no result."""
        name = self._namer()
        deaths, tracebacks = self._stop(tracebacks=True)
        if deaths:  # whatever the others say follows from this
            return Mismatch(self._by_rank(deaths, name))
        if timed_out:
            how = f"hung for over {self.options.timeout:g} s (--timeout)"
        else:
            how = "left waiting" if said else "lost with torchrun"
        waiting = {rank: f"{how}\n{tracebacks.get(rank, '  no stack')}" for rank in missing}
        return Mismatch(self._by_rank(said | waiting, name))

    def _stop(self, *, tracebacks: bool) -> tuple[dict[int, str], dict[int, str]]:
        """Stop the ranks. Returns how each dead one had died, and the traceback of each."""
        keys = [f"{self.launch}/stopped/{i}" for i in self.nodes]
        self.store.post(f"{self.launch}/stop", {"tracebacks": tracebacks})
        self.launch += 1
        self.turn = 0
        self.hosts = []
        if not self._wait(lambda: self.store.has(*keys), _STOP_SECONDS):
            lost = next(i for i in self.nodes if not self.store.has(keys[i]))
            raise CannotRun(f"node {self.store.read(f'node/{lost}')['host']} no longer answers")
        nodes = [self.store.read(key) for key in keys]
        where = {int(r): _trim(text) for n in nodes for r, text in n["tracebacks"].items() if text}
        codes = {int(rank): code for n in nodes for rank, code in n["exit_codes"].items()}
        return {r: f"{_death(c)}\n{where.get(r, '')}".strip() for r, c in codes.items()}, where

    def _broken(self) -> bool:
        return self.store.has(f"{self.launch}/broken")

    def _wait(self, done: Callable[[], object], seconds: float) -> bool:
        return wait(done, seconds, self.heartbeat)

    def _namer(self) -> Callable[[int], str]:
        hosts = self.hosts if len(self.nodes) > 1 else []
        return lambda rank: f"{rank} ({hosts[rank]})" if hosts else str(rank)

    def _by_rank(self, texts: Mapping[int, str], name: Callable[[int], str] | None = None) -> str:
        """One paragraph for each distinct text, headed by the ranks that gave it."""
        name = name or self._namer()
        ranks: dict[str, list[str]] = {}
        for rank, text in texts.items():
            ranks.setdefault(text, []).append(name(rank))
        return "\n".join(f"rank{'s' * (len(r) > 1)} {', '.join(r)}: {t}" for t, r in ranks.items())


def _death(code: int) -> str:
    return f"died with {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def _trim(traceback: str) -> str:
    """faulthandler's frames, innermost first, without those of pytest."""
    frames = (line for line in traceback.splitlines() if line.startswith("  File "))
    return "\n".join(takewhile(lambda line: "/_pytest/" not in line, frames))
