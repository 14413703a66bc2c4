"""Sends each rank's samples to the first rank, through the store that the ranks met on.

It runs no collective, so it cannot disturb the order of the run's own, or hang in one.
"""

import os
import pickle
import time
from itertools import count
from typing import Any

import torch.distributed as dist

MAX_RANKS = 256  # beyond this, the first rank would have too much to read
STEP_WAIT = 30.0  # seconds for which the run is held up
WAIT = 120.0  # once it has ended
_CHUNK = 2**22  # bytes. A TCPStore takes values of up to twice this
_audits = count()


class Exchange:
    def __init__(self) -> None:
        self.rank: int | None = None
        self.world = 1
        self._store: Any = None
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"bitproof/{restart}/{next(_audits)}"

    def connect(self) -> None:
        """The store is kept, so that it outlasts `destroy_process_group`."""
        if dist.is_available() and dist.is_initialized() and dist.get_backend() != "fake":
            self.world = dist.get_world_size()
            self.rank = dist.get_rank() if self.world > 1 else None
            self._store = dist.distributed_c10d._get_default_store()

    def gather(self, topic: str, own: Any, wait: float = WAIT) -> list[Any] | None:
        """Every rank's value on the first rank, and [] on the others. None if that failed."""
        if self.rank is None:
            return [own]
        if self.world > MAX_RANKS:
            return None
        try:
            if self.rank:
                self._send(f"{self._prefix}/{topic}/{self.rank}", pickle.dumps(own))
                return []
            keys = [f"{self._prefix}/{topic}/{rank}" for rank in range(1, self.world)]
            self._wait(keys, wait)
            return [own, *(pickle.loads(self._receive(key)) for key in keys)]
        except (dist.DistError, TimeoutError):
            return None

    def _send(self, key: str, data: bytes) -> None:
        starts = range(0, len(data), _CHUNK)
        for i, start in enumerate(starts):
            self._store.set(f"{key}/{i}", data[start : start + _CHUNK])
        self._store.set(key, str(len(starts)))

    def _wait(self, keys: list[str], seconds: float) -> None:
        """The store's own wait would log errors, and block the run's use of it."""
        deadline = time.monotonic() + seconds
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.002)

    def _receive(self, key: str) -> bytes:
        parts = [f"{key}/{i}" for i in range(int(self._store.get(key)))]
        data = b"".join(map(self._store.get, parts))
        for name in (key, *parts):
            self._store.delete_key(name)
        return data
