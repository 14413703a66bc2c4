"""Starts this machine's ranks under torchrun, and reports a failure as one message."""

import json
import logging
import os
import signal
import sys
import tempfile
import traceback
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import elastic_launch

from bitproof import simulate
from bitproof.cluster import JOIN_SECONDS, Cluster, schedule_for_gloo
from bitproof.errors import BadInput, BitproofError, CannotRun, Failed, brief
from bitproof.parallel.xla import launch as xla_launch
from bitproof.train.backend import load_backend
from bitproof.train.engine import Engine, rank_device
from bitproof.train.loop import Job, Trainer
from bitproof.train.xla import XlaEngine

_ERRORS = {kind.exit_code: kind for kind in (Failed, BadInput, CannotRun)}


def run_rank(job: Job) -> None:
    """Trains as one rank, in a process whose environment torchrun has set."""
    quiet()
    if job.simulate:
        simulate.install(job.simulate)
    device = rank_device(job.device)
    if device.type == "cpu":
        schedule_for_gloo()
    backend = load_backend(job.config.backend, device)
    engine = Engine(job.config, device, backend)
    Trainer(job, engine, backend).run()
    engine.close()


def launch_on_xla(job: Job, ranks: int) -> None:
    """On a CPU, XLA makes `ranks` devices. A TPU host always uses all of its devices."""
    os.environ["CPU_NUM_DEVICES"] = str(ranks)
    try:
        xla_launch.launch(_xla_rank, job)
    except BrokenProcessPool:
        raise Failed("the process of an XLA rank died") from None


def _xla_rank(job: Job) -> None:
    quiet()
    engine = XlaEngine(job.config)
    backend = load_backend(job.config.backend, engine.device)
    Trainer(job, engine, backend).run()
    engine.close()


def quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)


def launch(job: Job, cluster: Cluster, per_node: int) -> None:
    threads = os.environ.get("OMP_NUM_THREADS") or max(torch.get_num_threads() // per_node, 1)
    os.environ.update(cluster.environment() | {"OMP_NUM_THREADS": str(threads)})
    store, node = _rendezvous(cluster)
    with tempfile.TemporaryDirectory(prefix="bitproof-") as scratch:
        config = cluster.launch_config(
            per_node,
            job.device,
            Path(scratch),
            run_id=cluster.rdzv_id,
            rdzv_backend="static",
            rdzv_configs={"rank": node, "timeout": JOIN_SECONDS},
            local_addr=cluster.local_addr or cluster.host,
        )
        sys.stdout.flush()
        try:
            elastic_launch(config, _rank)(job, Path(scratch))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            raise _cause(error, Path(scratch)) from None
    del store


def _rendezvous(cluster: Cluster) -> tuple[Any, int]:
    """The store that torchrun will share, and this node's rank."""
    listener = cluster.claim()
    cluster.port = listener.getsockname()[1] if listener else cluster.port
    try:
        store = dist.TCPStore(
            cluster.host,
            cluster.port,
            is_master=bool(listener),
            timeout=timedelta(seconds=JOIN_SECONDS),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach() if listener else None,
        )
    except dist.DistError as error:
        raise CannotRun(f"no answer from {cluster.endpoint}: {brief(error)}") from None
    return store, 0 if listener else cluster.node_rank or store.add("bitproof/nodes", 1)


def _rank(job: Job, scratch: Path) -> None:
    # A Python signal handler cannot run until a blocked collective returns, so use the default
    # action. A rank gets SIGINT when its parent dies.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    try:
        run_rank(job)
    except Exception as error:
        crash = f"rank {os.environ['RANK']} failed:\n{traceback.format_exc()}"
        report = (error.exit_code, str(error)) if isinstance(error, BitproofError) else (1, crash)
        try:
            with (scratch / "errors").open("a") as errors:
                errors.write(json.dumps(report) + "\n")
        except OSError:  # the error may be that this very disk is full
            print(f"bitproof: {report[1]}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)


def _cause(error: ChildFailedError, scratch: Path) -> BitproofError:
    """The first failure. Later ones only say that a rank has lost its peer."""
    for rank, failure in error.failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            return Failed(f"rank {rank} died with {signal.Signals(-failure.exitcode).name}")
    with suppress(OSError, ValueError):
        code, message = json.loads((scratch / "errors").read_text().partition("\n")[0])
        return _ERRORS[code](message)
    rank, failure = error.get_first_failure()
    return Failed(f"rank {rank} ended with code {failure.exitcode}")
