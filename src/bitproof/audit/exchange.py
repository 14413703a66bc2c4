"""Sends each rank's samples to the first rank, through the store that the ranks met on.

It runs no collective, so it cannot disturb the order of the run's own, or hang in one. Nor does it
use the store's own wait, which would log errors and block the run's use of the store.
"""

import os
import pickle
from itertools import count
from typing import Any

MAX_RANKS = 256  # beyond this, the first rank would have too much to read
_CHUNK = 2**22  # bytes. A TCPStore takes values of up to twice this
_audits = count()


class Exchange:
    def __init__(self) -> None:
        self.rank = 0
        self.world = 1
        self.is_usable = False
        self._store: Any = None
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"bitproof/{restart}/{next(_audits)}"

    def connect(self, store: Any, rank: int, world: int) -> None:
        """The store is kept, so that it outlasts `destroy_process_group`."""
        self._store, self.rank, self.world = store, rank, world
        self.is_usable = world <= MAX_RANKS

    def send(self, topic: str, value: object = None) -> None:
        """From any rank but the first. If the store's host has ended, nobody is left to read it."""
        if not (self.rank and self.is_usable):
            return
        key, data = f"{self._prefix}/{topic}/{self.rank}", pickle.dumps(value)
        starts = range(0, len(data), _CHUNK)
        try:
            for i, start in enumerate(starts):
                self._store.set(f"{key}/{i}", data[start : start + _CHUNK])
            self._store.set(key, str(len(starts)))
        except RuntimeError:
            self.is_usable = False

    def has(self, topic: str) -> bool:
        """Whether all other ranks have sent this."""
        return self._store.check(self._keys(topic))

    def may_come(self, topic: str) -> bool:
        """False if a rank that has not sent this has ended its audit, or has never begun one."""
        keys = zip(*map(self._keys, ("ended", topic, "began")), strict=True)
        found = ([self._store.check([key]) for key in own] for own in keys)
        return all(sent or (began and not ended) for ended, sent, began in found)

    def receive(self, topic: str) -> list[Any]:
        """What the other ranks have sent, in their order."""
        values = []
        for key in self._keys(topic):
            parts = [f"{key}/{i}" for i in range(int(self._store.get(key)))]
            values.append(pickle.loads(b"".join(map(self._store.get, parts))))
            for name in (key, *parts):
                self._store.delete_key(name)
        return values

    def _keys(self, topic: str) -> list[str]:
        return [f"{self._prefix}/{topic}/{rank}" for rank in range(1, self.world)]
