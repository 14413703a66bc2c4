"""One machine's part in a run. It starts and stops its ranks when the store says so."""

import json
import os
import signal
import socket
import tempfile
from contextlib import suppress
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import torch
from torch.distributed import DistError

import bitproof
from bitproof.errors import CannotRun, brief
from bitproof.harness import forks
from bitproof.harness.options import Options
from bitproof.harness.ranks import agent
from bitproof.harness.ranks.store import Store, wait
from bitproof.harness.settings import RankSettings


def follow(options: Options) -> int:
    """Serve the leading node, and return its verdict. Only that node writes reports."""
    endpoint = options.cluster.endpoint
    print(f"{options.suite}: joining {endpoint}, which writes the reports", flush=True)
    forks.preload_for(options)
    try:
        with tempfile.TemporaryDirectory(prefix="bitproof-") as scratch:
            code = serve(options, Path(scratch))
    except DistError as error:
        raise CannotRun(f"no answer from the leading node at {endpoint}: {brief(error)}") from None
    print(f"{options.suite}: {'FAILED' if code else 'PASSED'}")
    return code


def must_agree(options: Options) -> dict[str, object]:
    """What every node needs to collect the same cases, with the same inputs."""
    names = {"backend", "recipe", "device", "level", "seed", "ranks"}
    cluster = options.cluster.model_dump(include={"nnodes", "nproc_per_node", "one_per_gpu"})
    versions = {"bitproof": bitproof.__version__, "torch": str(torch.__version__)}
    return options.model_dump(include=names) | cluster | versions


def serve(options: Options, scratch: Path) -> int:
    """Launch ranks on each order, until one gives the run's exit code."""
    store = Store(options)
    node = store.count("nodes", add=1) - 1
    store.post(f"node/{node}", {"host": socket.gethostname(), "options": must_agree(options)})
    for launch in count():
        order = store.read(f"{launch}/order")
        if "exit_code" in order:
            break
        folder = scratch / f"launch-{launch}"
        folder.mkdir()
        _run_agent(store, options, launch, order["per_node"], folder)
        codes = folder / "exit_codes"
        tracebacks = {
            file.name.removeprefix("traceback-"): file.read_text(errors="replace")
            for file in folder.glob("traceback-*")
        }
        exit_codes = json.loads(codes.read_text()) if codes.exists() else {}
        store.post(f"{launch}/stopped/{node}", {"tracebacks": tracebacks, "exit_codes": exit_codes})
    with suppress(DistError):  # the store may close before it answers
        store.count("left", add=1)
    return order["exit_code"]


def _run_agent(store: Store, options: Options, launch: int, per_node: int, folder: Path) -> None:
    settings = RankSettings(options=options, launch=launch, per_node=per_node, folder=folder)
    process = get_context("forkserver").Process(target=agent.main, args=[settings])
    try:
        process.start()
    except (OSError, EOFError):  # the fork server has died, and has printed why
        store.post(f"{launch}/broken")
        return
    assert process.pid
    try:
        while process.is_alive() and not store.has(f"{launch}/stop"):
            process.join(0.05)
        if not process.is_alive():
            store.post(f"{launch}/broken")
        if store.read(f"{launch}/stop")["tracebacks"] and process.is_alive():
            os.killpg(process.pid, signal.SIGUSR1)
            wait(lambda: not process.is_alive() or _all_answered(folder, per_node), 1, lambda: None)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _all_answered(folder: Path, ranks: int) -> bool:
    """Whether every rank has written its stack as far as pytest's frames. A dead one has not."""
    stacks = [file.read_bytes() for file in folder.glob("traceback-*")]
    return sum(s.startswith(b"Stack") and b"/_pytest/" in s for s in stacks) == ranks
