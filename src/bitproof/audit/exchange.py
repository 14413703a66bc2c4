"""Sends each rank's samples towards the first rank, through the store that the ranks met on.

The ranks form a tree: the first of each block reads the rest of that block, and then stands for it
in a block of blocks. So a rank reads a few others at each level, however many there are.

It runs no collective, so it cannot disturb the order of the run's own, or hang in one. Nor does it
use the store's own wait, which would log errors and block the run's use of the store.
"""

import os
import pickle
from collections.abc import Iterator
from itertools import count
from typing import Any

_BLOCK = 8
_CHUNK = 2**22  # bytes. A TCPStore takes values of up to twice this
_audits = count()


def children(rank: int, world: int) -> list[range]:
    """The ranks that this one reads, level by level."""
    # The ranks that split a layer must meet in one block of the first level.
    step, width = 1, 3 * _BLOCK if world % 3 == 0 else _BLOCK
    levels = []
    while step < world and rank % (step * width) == 0:
        levels.append(range(rank + step, min(rank + step * width, world), step))
        step, width = step * width, _BLOCK
    return levels


class Exchange:
    def __init__(self, name: str | None = None) -> None:
        """All ranks of one audit must give one name. By default, each counts its audits."""
        self.rank = 0
        self.world = 1
        self._levels: list[range] = []
        self._store: Any = None
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"bitproof/{restart}/{name or next(_audits)}"

    def connect(self, store: Any, rank: int, world: int) -> None:
        """The store is kept, so that it outlasts `destroy_process_group`."""
        self._store, self.rank, self.world = store, rank, world
        self._levels = children(rank, world)

    def send(self, topic: str, value: object = None) -> None:
        """From any rank but the first. If the store's host has ended, nobody is left to read it."""
        if not self.rank or self._store is None:
            return
        key, data = f"{self._prefix}/{topic}/{self.rank}", pickle.dumps(value)
        starts = range(0, len(data), _CHUNK)
        try:
            for i, start in enumerate(starts):
                self._store.set(f"{key}/{i}", data[start : start + _CHUNK])
            self._store.set(key, str(len(starts)))
        except RuntimeError:
            self._store = None

    def has(self, topic: str) -> bool:
        """Whether all of this rank's children have sent this."""
        keys = self._keys(topic)
        return not keys or self._check(keys)

    def may_come(self, topic: str) -> bool:
        """False if a child that has not sent this has ended its audit, or has never begun one."""
        keys = zip(*map(self._keys, ("ended", topic, "began")), strict=True)
        found = ([self._check([key]) for key in own] for own in keys)
        return all(sent or (began and not ended) for ended, sent, began in found)

    def receive(self, topic: str) -> Iterator[list[Any]]:
        """What the children of each level have sent, in their order."""
        for level in self._levels:
            yield [self._take(f"{self._prefix}/{topic}/{rank}") for rank in level]

    def _take(self, key: str) -> Any:
        parts = [f"{key}/{i}" for i in range(int(self._store.get(key)))]
        value = pickle.loads(b"".join(map(self._store.get, parts)))
        for name in (key, *parts):
            self._store.delete_key(name)
        return value

    def _check(self, keys: list[str]) -> bool:
        try:
            return self._store is not None and self._store.check(keys)
        except RuntimeError:  # the store's host has ended
            self._store = None
            return False

    def _keys(self, topic: str) -> list[str]:
        return [f"{self._prefix}/{topic}/{rank}" for level in self._levels for rank in level]
