"""Notes the extremes of what goes in and out of modules, to name the first that is not finite."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bitproof.audit.capture import graph, host, internals, sampling
from bitproof.audit.events import Event, Extremes, Phase

_BATCH = 1024  # tensors whose extremes go to the host in one copy
_FIRST = 4  # of a module's inputs, and of its outputs


@dataclass
class _Seen:
    tensor: "weakref.ref[Tensor]"
    version: int
    reader: str  # the module whose backward pass makes its gradient


class Finite:
    def __init__(self, emit: Callable[[Event], None], hook: graph.Hook) -> None:
        self._emit = emit
        self._hook = hook
        self._last: _Seen | None = None
        self._noted: list[tuple[str, Phase, Tensor, Tensor]] = []
        self._lane = host.lane(torch.device("cpu"))  # the device and stream of those

    def look(self, tensors: Iterable[Tensor], maker: str, reader: str) -> None:
        """These go from one module to another. Code outside a model has an empty name."""
        for tensor in list(tensors)[:_FIRST]:
            last = self._last
            if last and last.tensor() is tensor and last.version == internals.version_of(tensor):
                last.reader = reader
            elif not isinstance(tensor, torch.nn.Parameter) and self._note(
                maker, "forward", tensor
            ):
                self._last = seen = _Seen(weakref.ref(tensor), internals.version_of(tensor), reader)
                if tensor.grad_fn:
                    reached = partial(self._reached, seen, tensor.output_nr)
                    tensor.grad_fn.register_prehook(self._hook(reached))

    def flush(self) -> None:
        noted, self._noted = self._noted, []
        if noted:
            ends = [end for _, _, least, greatest in noted for end in (least, greatest)]
            makers = tuple((maker, phase) for maker, phase, _, _ in noted)
            with host.on(self._lane):
                values = host.download(torch.stack(ends).view(-1, 2))
            self._emit(Extremes(makers, values))

    def _reached(self, seen: _Seen, slot: int, grads: tuple[Tensor | None, ...]) -> None:
        self._note(seen.reader, "backward", grads[slot])

    def _note(self, maker: str, phase: Phase, tensor: Tensor | None) -> bool:
        # Reading the result of a collective would wait for it.
        values = None if hasattr(tensor, "trigger_wait") else sampling.local(tensor)
        if values is None or not values.numel():
            return False
        if len(self._noted) >= _BATCH or self._lane != host.lane(values.device):
            self.flush()
        self._lane = host.lane(values.device)
        self._noted.append((maker, phase, *values.aminmax()))
        return True
