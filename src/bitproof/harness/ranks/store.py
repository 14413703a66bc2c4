"""JSON values in the run's TCP store."""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore

from bitproof.cluster import JOIN_SECONDS
from bitproof.harness.options import Options


class Store:
    def __init__(self, options: Options, listener: int | None = None) -> None:
        """Connect to the store, or host it on the listening socket `listener`."""
        cluster = options.cluster
        self.prefix = f"bitproof/{cluster.rdzv_id}/{options.suite}"
        self.tcp = TCPStore(
            cluster.host,
            cluster.port,
            is_master=listener is not None,
            timeout=timedelta(seconds=JOIN_SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener,
        )

    def post(self, key: str, value: object = None) -> None:
        self.tcp.set(f"{self.prefix}/{key}", json.dumps(value))

    def has(self, *keys: str) -> bool:
        return self.tcp.check([f"{self.prefix}/{key}" for key in keys])

    def read(self, key: str) -> Any:
        """Wait until there is a value. This raises if the store goes away."""
        self.tcp.wait([f"{self.prefix}/{key}"], timedelta(days=7))
        return json.loads(self.tcp.get(f"{self.prefix}/{key}"))

    def count(self, key: str, add: int = 0) -> int:
        return self.tcp.add(f"{self.prefix}/{key}", add)


def wait(done: Callable[[], object], seconds: float, meanwhile: Callable[[], None]) -> bool:
    """Poll until `done()`, and call `meanwhile` between polls. False means that time ran out."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        meanwhile()
        time.sleep(min(0.002 + waited / 30, 0.05))
    return True
