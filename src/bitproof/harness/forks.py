"""Runs a command in a process of its own, without paying for its imports each time."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path

from bitproof.audit.launch import startup
from bitproof.backends import BUILT_IN
from bitproof.harness.options import Options

Main = Callable[[list[str]], int]
_FOR_RANKS = ("bitproof.harness.ranks.agent", "bitproof.harness.plugin", "torch._dynamo")
# Other models share most of Llama's.
_FOR_TRAINING = (
    "bitproof.cli",
    "bitproof.train.command",
    "bitproof.train.launch",
    "bitproof.backends.runtime",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def preload_for(options: Options) -> None:
    """Start the fork server, if this run has ranks or trainings that are forks of it.

    A user's backend is left to the ranks, since it may read RANK on import.
    """
    suite = options.definition
    if options.forks_trainings:
        preload(_FOR_TRAINING)
    elif suite.ranks and not options.has_xla_ranks:
        modules = list(_FOR_RANKS)
        if options.device == "cpu":
            for name in sorted(set(options.backend or suite.backends) & BUILT_IN.keys()):
                modules += [BUILT_IN[name].partition(":")[0], *suite.preload.get(name, ())]
        os.environ.update(options.cluster.environment())
        preload(modules)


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
