"""Runs `bitproof train` in forks of one preloaded process, and makes things go wrong for it."""

import hashlib
import multiprocessing
import os
import resource
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from bitproof import cli
from bitproof.harness import forks

IMPORTS = [
    "bitproof.cli",
    "bitproof.train.command",
    "bitproof.train.output.identity",
    "bitproof.train.launch",
    "bitproof.backends.runtime",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.symlink")


@dataclass
class Ended:
    code: int
    output: str
    changes: int  # to the output folder


@contextmanager
def trainer(config):
    """Yields `train(out, *flags, **options)` for this config.

    A process has one fork server, and pytest's preloads other modules. So a helper starts the runs.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, forks.preload, (IMPORTS,)) as helper:
        yield lambda *args, **options: helper.submit(_train, config, *args, **options).result()


def _train(config, out, *flags, kill_at=None, max_file_size=None):
    """With `kill_at`, all processes get SIGKILL just before that change to `out`, from 1."""
    log = out.with_name(f"{out.name}.log")
    tally = out.with_name(f"{out.name}.tally")
    tally.write_bytes(b"")
    main = partial(_main, out=out, tally=tally, kill_at=kill_at, max_file_size=max_file_size)
    words = ["train", str(config), f"--output-dir={out}", *flags]
    process = forks.start(main, words, log, {"OMP_NUM_THREADS": "1"}, fresh=False)
    process.join()
    output = log.read_text()
    assert "Traceback" not in output, output
    return Ended(process.exitcode, output, tally.stat().st_size)


def _main(words, out, tally, kill_at, max_file_size):
    def count(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and str(arguments[0]).startswith(f"{out}/"):
            with tally.open("ab") as file:
                file.write(b".")
            if tally.stat().st_size == kill_at:
                os.killpg(0, signal.SIGKILL)

    os.setsid()  # so that the kill reaches the launcher and its ranks, and nothing else
    sys.addaudithook(count)
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    return cli.main(words)


def contents(folder):
    """A digest of each file under `folder`, by its relative name."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def lost(before, folder):
    """The files of `before` that are neither where they were, nor in an earlier-run folder."""
    places = [contents(place) for place in (folder, *folder.glob("earlier-run-*"))]
    return [name for name in before if all(now.get(name) != before[name] for now in places)]
