"""torchrun's rendezvous options, and which node leads. Importing this module loads no torch."""

import argparse
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import BaseModel

from bitproof.errors import BadInput, CannotRun

if TYPE_CHECKING:
    from torch.distributed.launcher.api import LaunchConfig

LOOPBACK = "127.0.0.1"
MAX_RANKS = 4096
JOIN_SECONDS = 600  # for every node to turn up and start its ranks, as in torchrun
_NAME_SECONDS = 120  # for DNS, which may remember for a while that a name was missing
_FLAGS = {
    "nnodes": (int, "how many machines run this command (default: 1)"),
    "nproc-per-node": (str, "ranks on each; 'auto' or 'gpu' is one for each GPU"),
    "node-rank": (int, "0 leads and writes the report (default: the endpoint's machine leads)"),
    "rdzv-endpoint": (str, "HOST:PORT of the leading machine"),
    "rdzv-backend": (str, "c10d or static"),
    "rdzv-id": (str, "a name for this run, the same on every machine"),
    "master-addr": (str, "with --master-port, in place of --rdzv-endpoint"),
    "master-port": (int, "default: 29500"),
    "local-addr": (str, "the address at which the others reach this machine"),
}


class Cluster(BaseModel):
    nnodes: int = 1
    nproc_per_node: int | None = None
    one_per_gpu: bool = False  # --nproc-per-node is auto or gpu
    node_rank: int | None = None
    host: str = LOOPBACK
    port: int = 0  # 0 takes any free port
    rdzv_id: str = "none"
    local_addr: str | None = None

    @property
    def on_loopback(self) -> bool:
        return self.host in (LOOPBACK, "localhost", "::1")

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def environment(self) -> dict[str, str]:
        """The ranks' environment. gloo hangs where a container's host name does not resolve."""
        defaults = {"OMP_NUM_THREADS": "1"}
        if self.on_loopback and "lo" in dict(map(reversed, socket.if_nameindex())):  # type: ignore[arg-type]
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
        return defaults | dict(os.environ)

    def launch_config(
        self, per_node: int, device: str, logs: Path, **rendezvous: Any
    ) -> "LaunchConfig":
        """torchrun's settings for a job of fixed size. `rendezvous` says how its nodes meet."""
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        from torch.distributed.launcher.api import LaunchConfig

        return LaunchConfig(
            min_nodes=self.nnodes,
            max_nodes=self.nnodes,
            nproc_per_node=per_node,
            rdzv_endpoint=self.endpoint,
            max_restarts=0,
            start_method="fork" if device == "cpu" else "spawn",  # a GPU's state does not fork
            logs_specs=DefaultLogsSpecs(log_dir=str(logs)),
            **rendezvous,
        )

    def claim(self) -> socket.socket | None:
        """The listening socket of the endpoint if this node leads, and None if it follows."""
        if self.node_rank:
            return None
        try:
            family, *_, address = self._resolve()
            if self.node_rank is None:
                socket.create_server(address, family=family).close()  # only a local address binds
            host = str(address[0]) if self.on_loopback else ""
            return socket.create_server((host, self.port), family=family, backlog=1024)
        except OSError as error:
            if self.node_rank is None and self.nnodes > 1:
                return None
            raise CannotRun(f"cannot listen on {self.endpoint}: {error.strerror}") from error

    def _resolve(self) -> tuple[Any, ...]:
        """Waits for the endpoint's name: a Kubernetes pod gets one only after it has started."""
        deadline = time.monotonic() + _NAME_SECONDS
        told = False
        while True:
            try:
                return socket.getaddrinfo(self.host, 0, type=socket.SOCK_STREAM)[0]
            except socket.gaierror as error:
                if time.monotonic() >= deadline:
                    raise
                if not told:
                    waiting = f"trying again for {_NAME_SECONDS} s"
                    print(f"bitproof: {self.host}: {error.strerror}; {waiting}", file=sys.stderr)
                told = True
                time.sleep(1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several machines (as torchrun)")
    for name, (kind, text) in _FLAGS.items():
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
        group.add_argument(*spellings, type=kind, metavar="N" if kind is int else "X", help=text)


def from_arguments(args: argparse.Namespace) -> Cluster:
    cluster = Cluster(node_rank=args.node_rank, local_addr=args.local_addr)
    cluster.nnodes = 1 if args.nnodes is None else args.nnodes
    cluster.rdzv_id = args.rdzv_id or cluster.rdzv_id
    if cluster.nnodes < 1 or not 0 <= (args.node_rank or 0) < cluster.nnodes:
        raise BadInput(f"--nnodes {cluster.nnodes} has no node of rank {args.node_rank or 0}")
    if args.rdzv_backend not in (None, "c10d", "static"):
        raise BadInput(f"--rdzv-backend {args.rdzv_backend} is not supported: use c10d or static")
    cluster.one_per_gpu = args.nproc_per_node in ("auto", "gpu")
    if args.nproc_per_node is not None and not cluster.one_per_gpu:
        if not (args.nproc_per_node.isdecimal() and int(args.nproc_per_node)):
            raise BadInput(f"--nproc-per-node {args.nproc_per_node} is not a count, auto or gpu")
        cluster.nproc_per_node = int(args.nproc_per_node)
    if cluster.nnodes == 1:
        return cluster  # as in torchrun's standalone mode, so that two runs cannot collide
    if args.rdzv_endpoint:
        try:
            url = urlsplit(f"//{args.rdzv_endpoint}")
            host = url.hostname
            port = 29400 if url.port is None else url.port
        except ValueError as error:
            raise BadInput(f"--rdzv-endpoint {args.rdzv_endpoint}: {error}") from None
    else:
        host = args.master_addr
        port = 29500 if args.master_port is None else args.master_port
    if not host or not 0 < port < 2**16:
        raise BadInput("several nodes need --rdzv-endpoint HOST:PORT, with a port in 1..65535")
    cluster.host, cluster.port = host, port
    return cluster


def schedule_for_gloo() -> None:
    """Keep the threads that this process will start from preempting one another when they wake.

    gloo's network thread spins while the thread that it has preempted holds a lock. Where ranks
    share cores, that makes a small collective about four times as slow.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
