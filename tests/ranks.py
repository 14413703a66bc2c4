"""Runs a test's function on real gloo ranks."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["bitproof.backends.torchao", "bitproof.harness.plan", "hypothesis"]
)


def on_ranks(world, function, *arguments):
    """What each rank returns. A collective that waits for 30 seconds raises."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(world, _CONTEXT, max_tasks_per_child=1) as pool,
    ):
        ranks = [pool.submit(_rank, r, world, folder, function, arguments) for r in range(world)]
        errors = [error for rank in ranks if (error := rank.exception())]
    if errors:  # a rank that only lost its peer is not the cause
        raise min(errors, key=lambda error: "gloo" in str(error))
    return [rank.result() for rank in ranks]


def _rank(rank, world, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
    dist.barrier()
    return function(*arguments)
