"""torchrun on one node, for one launch."""

import faulthandler
import gc
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from typing import Any

import pytest
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from bitproof.cluster import JOIN_SECONDS, LOOPBACK
from bitproof.harness.lifeline import die_with
from bitproof.harness.options import NO_LOGGING, Options, pytest_arguments


def main(link: dict[str, Any]) -> None:
    os.setsid()  # so that one signal reaches the agent and its ranks
    gc.freeze()  # or the first collection would copy every page of the fork server's
    parent = multiprocessing.parent_process()
    assert parent
    die_with(parent.sentinel)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it asks the ranks for their stacks
    options, folder = Options(**link["options"]), Path(link["folder"])
    cluster = options.cluster
    config = LaunchConfig(
        min_nodes=cluster.nnodes,
        max_nodes=cluster.nnodes,
        nproc_per_node=link["per_node"],
        run_id=f"{cluster.rdzv_id}.{options.suite}.{link['launch']}",
        rdzv_backend="c10d",
        rdzv_endpoint=cluster.endpoint,
        rdzv_configs={"is_host": False, "join_timeout": JOIN_SECONDS},
        local_addr=cluster.local_addr or (LOOPBACK if cluster.on_loopback else None),
        max_restarts=0,
        start_method="fork" if options.device == "cpu" else "spawn",  # a GPU's state does not fork
        logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
    )
    try:
        elastic_launch(config, _rank)(link)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        (folder / "exit_codes").write_text(json.dumps(codes))


def _rank(link: dict[str, Any]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # torchrun's handler waits for Python to run
    with Path(link["folder"], f"stack-{os.environ['RANK']}").open("w") as stacks:
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
        arguments = pytest_arguments(link["options"]["suite"], link)
        sys.exit(pytest.main([*arguments, *NO_LOGGING, "-p", "no:terminal", "--capture=no"]) or 1)
