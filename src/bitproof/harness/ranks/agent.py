"""Runs torchrun's agent on one node, for one launch of the ranks."""

import faulthandler
import gc
import json
import multiprocessing
import os
import signal
import sys

import pytest
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import elastic_launch

from bitproof.cluster import JOIN_SECONDS, LOOPBACK, schedule_for_gloo
from bitproof.harness.parent_watch import exit_with_parent
from bitproof.harness.settings import NO_LOGGING, RankSettings, pytest_arguments


def main(settings: RankSettings) -> None:
    os.setsid()  # so that one signal reaches the agent and its ranks
    parent = multiprocessing.parent_process()
    assert parent
    exit_with_parent(parent.sentinel)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # that signal asks the ranks for tracebacks
    options = settings.options
    cluster = options.cluster
    config = cluster.launch_config(
        settings.per_node,
        options.device,
        settings.folder,
        run_id=f"{cluster.rdzv_id}.{options.suite}.{settings.launch}",
        rdzv_backend="c10d",
        rdzv_configs={"is_host": False, "join_timeout": JOIN_SECONDS},
        local_addr=cluster.local_addr or (LOOPBACK if cluster.on_loopback else None),
    )
    try:
        elastic_launch(config, _rank)(settings)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        (settings.folder / "exit_codes").write_text(json.dumps(codes))


def _rank(settings: RankSettings) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # torchrun's handler waits for Python to run
    if settings.options.device == "cpu":
        schedule_for_gloo()
    with (settings.folder / f"traceback-{os.environ['RANK']}").open("w") as file:
        faulthandler.enable(file, all_threads=False)
        faulthandler.register(signal.SIGUSR1, file, all_threads=False)
        arguments = [*pytest_arguments(settings), *NO_LOGGING, "-p", "no:terminal", "--capture=no"]
        gc.disable()  # until the cases are collected
        sys.exit(pytest.main(arguments) or 1)  # a rank serves until it is killed
