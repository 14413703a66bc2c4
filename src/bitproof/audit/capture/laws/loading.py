"""Notices a DataLoader whose workers all give the same batch."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from bitproof.audit.capture import extensions, host, internals, sampling
from bitproof.audit.capture.laws import Law, Scene
from bitproof.audit.events.laws import Fetched

_DEPTH = 3  # of the containers in a batch that are searched
_ROWS = 8


class Loading(Law):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._first: WeakKeyDictionary[Any, list[list[int]]] = WeakKeyDictionary()

    def start(self, hooks: ExitStack) -> None:
        original = internals.LOADER.__next__

        def fetch(loader: Any) -> Any:
            batch = original(loader)
            self.scene.guard.call(self._fetched, loader, batch)
            return batch

        hooks.enter_context(extensions.replaced(internals.LOADER, "__next__", fetch))
        hooks.callback(self._first.clear)

    def _fetched(self, loader: Any, batch: object) -> None:
        """Workers take turns, so a loader's first two batches come from two of them."""
        workers, number = internals.progress_of(loader)
        # Another sampler may repeat a batch on purpose, as that of GRPO does.
        samplers = internals.samplers_of(loader)
        is_stock = all(type(own).__module__.startswith("torch.") for own in samplers)
        if workers > 1 and number == 1 and is_stock:
            self._first[loader] = list(_fields(batch))
            return
        first = self._first.pop(loader, [])
        # A data set for a benchmark may hold one sample throughout.
        if number == 2 and any(len(set(rows)) > 1 for rows in first):
            self.scene.emit(Fetched(workers, is_repeated=first == list(_fields(batch))))


def _fields(batch: object, depth: int = 0) -> Iterator[list[int]]:
    """For each of its fields, a hash of each of some rows."""
    if isinstance(batch, Tensor):
        if batch.ndim and batch.is_cpu and sampling.has_memory(batch):
            rows = batch[sampling.lines_on(batch.device, len(batch), _ROWS)]
            yield [zlib.crc32(row.tobytes()) for row in host.download(rows)]
    elif isinstance(batch, list | tuple) and batch and all(map(_is_text, batch)):
        yield [zlib.crc32(ascii(row).encode()) for row in batch]
    elif depth < _DEPTH and isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _fields(item, depth + 1)


def _is_text(row: object) -> bool:
    is_tokens = isinstance(row, list) and all(isinstance(token, int) for token in row)
    return is_tokens or isinstance(row, str)
