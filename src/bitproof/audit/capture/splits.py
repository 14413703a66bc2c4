"""Samples the sums that the ranks of a split layer make together."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from bitproof.audit.capture import graph, host, internals, sampling
from bitproof.audit.capture.matrices import Unreadable
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.stacks import Split, dtensor, megatron, transformer_engine
from bitproof.audit.events import Array, Event, Role, Summand, Summed
from bitproof.audit.layout import Peers

_NODES = 4  # between a layer and its input. With more, a hook does more than to redistribute
_MOST = 32  # rows that are sampled of a sum


def split_of(module: nn.Module, weight: Tensor) -> Split | None:
    found = megatron.split_of(module) or transformer_engine.split_of(module)
    return found or dtensor.split_of(weight)


def own_rows(whole: Tensor, part: Tensor, peers: Peers | None) -> Array:
    """Which of the tokens of `whole` are in `part`: all, or this rank's share of the sequence."""
    outer, inner = tuple(whole.shape[:-1]), tuple(part.shape[:-1])
    rows = np.arange(np.prod(outer, dtype=int)).reshape(outer)
    if outer == inner:
        return rows.ravel()
    for axis in range(len(outer) if peers else 0):
        assert peers
        if outer[axis] % peers.size == 0:
            own = np.split(rows, peers.size, axis)[peers.index]
            if own.shape == inner:
                return own.ravel()
    raise Unreadable("its input and output do not fit a linear map by its matrix")


class Lines:
    """The rows and columns of a sum that all of its ranks sample, whatever each holds of it."""

    def __init__(self, part: Tensor, total: Tensor, peers: Peers, turn: int) -> None:
        """`part` has the tokens of this rank's summand, and `total` is what it gets of the sum."""
        count = min(sampling.SIDE * peers.size, _MOST)
        rows = sampling.lines(part.shape[:-1].numel(), count, turn)
        own = own_rows(part, total, peers)
        self.rows = host.upload(rows, total.device)
        self.columns = sampling.lines_on(total.device, total.shape[-1], sampling.SIDE, turn)
        self.summed = Summed(peers, turn, np.isin(rows, own))
        self._own = host.upload(np.searchsorted(own, rows).clip(max=len(own) - 1), total.device)

    def of_part(self, part: Tensor) -> Array:
        return self._read(part, self.rows)

    def of_total(self, total: Tensor) -> Array:
        return self._read(total, self._own)

    def _read(self, tensor: Tensor, rows: Tensor) -> Array:
        return host.download(tensor.reshape(-1, tensor.shape[-1])[rows[:, None], self.columns])


class Boundary:
    """torch's parallel styles leave a layer's own sums partial, and add them up in its hooks."""

    def __init__(
        self, emit: Callable[[Event], None], hook: graph.Hook, name: str, turn: int
    ) -> None:
        self._emit = emit
        self._hook = hook
        self._name = name
        self._turn = turn
        self._given: list[Tensor] = []
        self._waiting: Any = None  # this rank's part of y, and later of dgrad

    def entered(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """The module's own hooks have not run yet. Ours runs after them, once."""

        def after(_: nn.Module, args: object, result: object) -> None:
            handle.remove()
            compare(result)

        compare = self._hook(self._output)
        handle = module.register_forward_hook(internals.eager(after), always_call=True)
        self._given = inputs[:1]

    def left(self, x: Tensor, y: Tensor) -> None:
        """The layer itself has made y of x."""
        self._waiting, given, self._given = y, self._given, []
        if given and is_dtensor(x):
            self._watch_input(given[0], x)

    def _output(self, result: object) -> None:
        y, self._waiting, self._given = self._waiting, None, []
        self._compare("y", y, result)

    def _watch_input(self, given: Tensor, x: Tensor) -> None:
        nodes = graph.nodes_of_call([x], [given], 0)
        if x is not given and given.requires_grad and len(nodes) <= _NODES:
            graph.hook_gradients(nodes, x, {"dgrad": given}, self._gradient, self._hook)

    def _gradient(self, role: str, gradient: Tensor | None) -> None:
        if role == "dgrad":
            self._compare("dgrad", self._waiting, gradient)
        self._waiting = gradient if role == "dy" else None

    def _compare(self, role: Role, summand: Any, result: Any) -> None:
        peers, part, total = dtensor.summing(summand), *map(sampling.local, (summand, result))
        if not peers or part is None or total is None or dtensor.summing(result):
            return
        try:
            lines = Lines(part, total, peers, self._turn)
        except Unreadable:
            return
        if part.shape[-1] == total.shape[-1]:
            values = lines.of_part(part), lines.of_total(total)
            self._emit(Summand(self._name, role, lines.summed, *values))
