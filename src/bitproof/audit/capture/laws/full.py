"""Turns the laws of the full level on, once all ranks have agreed that those fit in memory."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bitproof.audit.capture import internals, taps
from bitproof.audit.capture.laws import Backward, Law, Scene, Visit, peers
from bitproof.audit.capture.laws.cuts import DIRECTIONS
from bitproof.audit.capture.laws.escapes import Escapes
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.laws.leaks import Leaks
from bitproof.audit.capture.laws.segments import Segments
from bitproof.audit.capture.laws.tangents import inner
from bitproof.audit.capture.taps import Operation
from bitproof.audit.events.laws import Refused

_COPIES = 8  # of the largest tensor, that exist while one operator's tangents are computed


class Full(Law):
    """The first watched step measures what the later ones will need."""

    def __init__(self, scene: Scene, segments: Segments, leaks: Leaks, escapes: Escapes) -> None:
        super().__init__(scene)
        self._laws = segments, leaks
        self._observers = segments.observe, leaks.observe, escapes.observe
        self._fits: bool | None = None
        self._kept = self._most = self._largest = 0  # elements
        self._device = torch.device("cpu")
        self._free: int | None = None  # bytes, when the forward passes held most

    def start(self, hooks: ExitStack) -> None:
        taps.keep_on(True)
        listener = self.scene.listener(self._observe)

        def observe(operation: Operation) -> Any:
            """A backward pass and an optimizer's step end here, before the guard."""
            return listener(operation) if operation.records or internals.in_function() else None

        hooks.enter_context(taps.everywhere(observe))

    def _observe(self, operation: Operation) -> Callable[[Any], object] | None:
        waiting = [then for observe in self._observers if (then := observe(operation))]
        return (lambda result: [then(result) for then in waiting]) if waiting else None

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        if visit.is_outermost:
            taps.keep_on(True)

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        weights = list(internals.own_parameters(module).values())
        if self._fits is None and weights and internals.run_records_graph():
            found = [own for own in map(inner, (*inputs[:1], *outputs)) if own is not None]
            self._kept += sum(own.numel() for own in found)
            self._largest = max(self._largest, *(own.numel() for own in (*found, *weights)))
            self._device = found[0].device if found else self._device

    def backward(self, begun: Backward) -> None:
        if self._fits is None and self._kept > self._most:
            self._most, self._free = self._kept, free_memory(self._device)
        self._kept = 0

    def stepped(self) -> None:
        if self._fits is not None:
            return
        needed = 4 * DIRECTIONS * (self._most + _COPIES * self._largest)
        lacking = self._free is not None and needed > self._free
        reason = ""
        try:
            world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
            world = world if world > 1 and dist.get_backend() != "fake" else 1
            short = peers.summed(tuple(range(world)), torch.tensor([float(lacking)], device="cpu"))
        except NoDerivative as error:
            reason = str(error)
        if lacking:
            reason = (
                f"it needs about {needed / 2**20:,.0f} MiB more on {self._device}, and "
                f"{(self._free or 0) / 2**20:,.0f} MiB are free. Audit a smaller micro-batch"
            )
        self._fits = not (reason or short.item())
        if reason:
            self.scene.emit(Refused(reason))
        for law in self._laws:
            law.active = self._fits


def free_memory(device: torch.device) -> int | None:
    """In bytes. None if the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    found = []
    if (meminfo := Path("/proc/meminfo")).exists():
        words = meminfo.read_text().split()
        found += [
            1024 * int(words[i + 1]) for i, word in enumerate(words) if word == "MemAvailable:"
        ]
    limit, stat = (Path("/sys/fs/cgroup", f"memory.{name}") for name in ("max", "stat"))
    if limit.exists() and (most := limit.read_text().strip()).isdecimal():
        found.append(int(most) - int(dict(map(str.split, stat.read_text().splitlines()))["anon"]))
    return min(found, default=None)
