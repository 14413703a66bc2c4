"""Runs a command in a process of its own, without paying for its imports each time."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path

from bitproof.audit.launch import startup

Main = Callable[[list[str]], int]


def preload(modules: Sequence[str]) -> None:
    """Start the fork server, which imports these modules while the caller goes on."""
    forkserver.set_forkserver_preload(["bitproof.harness.fork_server", __name__, *modules])
    forkserver.ensure_running()


def start(
    main: Main, words: list[str], log: Path, variables: Mapping[str, str], *, fresh: bool
) -> BaseProcess:
    """Run `main(words)` in a fork of the server, or with `fresh` in a new interpreter.

    `variables` are added to its environment. Those of an audit put it under that audit.
    """
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    process: BaseProcess = context.Process(target=_run, args=(main, words, log, variables))  # type: ignore[attr-defined]
    log.write_bytes(b"")
    process.start()
    return process


def _run(main: Main, words: list[str], log: Path, variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
    startup.arm()
    with log.open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    sys.exit(main(words))
