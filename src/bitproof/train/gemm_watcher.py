"""Counts the quantized GEMMs of one forward and backward pass, with the audit's tracer.

It judges nothing. For `--capture`, it also keeps the whole tensors of some layers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bitproof.audit.capture import dispatch, graph, internals
from bitproof.audit.capture.gemms import Multiplication
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.sampling import lines_on, plain
from bitproof.audit.capture.tracer import Call, Tracer
from bitproof.audit.checks.rounding import format_of, is_quantized

_GATHERS = [
    "c10d::allgather_",
    "c10d::_allgather_base_",
    "c10d::allgather_into_tensor_coalesced_",
    "_c10d_functional::all_gather_into_tensor",
]
Name = str | None  # of a call's layer. None for any other module


class GemmWatcher:
    def __init__(
        self,
        layers: dict[str, nn.Module],
        capturable: Iterable[str],
        grouped: Mapping[str, nn.Module],
    ) -> None:
        """Of the `capturable` layers, it captures the last to run of each kind, as `q_proj`."""
        layers = {**layers, **grouped}
        self.called: set[str] = set()
        # For each layer, "forward" and "backward" count quantized GEMMs, and "plain" the others.
        # All GEMMs that activation checkpointing runs again are counted under "recompute".
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in layers}
        self.tensors: dict[str, Tensor] = {}
        self.gathered = 0  # bytes that all-gathers produced in the forward pass
        self._names = {layer: name for name, layer in layers.items()}
        self._capturable = set(capturable)
        self._last_of_kind: dict[str, str] = {}
        self._errors: list[BaseException] = []
        self._guard = Guard(self._errors.append)

    @property
    def captured(self) -> set[str]:
        """The names of the layers whose tensors are kept."""
        return set(self._last_of_kind.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        tracer = Tracer(self, self._guard)
        with torch.compiler.set_stance("force_eager"), dispatch.listening(_GATHERS, self._gather):
            tracer.start()
            try:
                yield
            finally:
                tracer.stop(for_good=True)
        if self._errors:
            raise self._errors[0]

    def entered(self, module: nn.Module, inputs: list[Tensor], parent: Call[Name] | None) -> Name:
        if (name := self._names.get(module)) is None:
            return None
        if name in self._capturable and name not in self.called:
            self._last_of_kind[name.rpartition(".")[2]] = name
            kept = self.captured
            self.tensors = {k: v for k, v in self.tensors.items() if k.rpartition(".")[0] in kept}
        self.called.add(name)
        return name

    def running(self, call: Call[Name], inputs: list[Tensor]) -> None:
        pass

    def returning(self, call: Call[Name], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        pass

    def claims(self, state: Name) -> bool:
        return state is not None

    def left(
        self, call: Call[Name], inputs: list[Tensor], outputs: list[Tensor], nodes: list[Node]
    ) -> None:
        if call.state in self.captured and inputs and outputs:
            keep = partial(self._keep, call.state)
            keep("x", inputs[0])
            keep("y", outputs[0])
            differentiated = {"dgrad": inputs[0], "wgrad": call.module.weight}
            graph.hook_gradients(nodes, outputs[0], differentiated, keep, self._guard.hook)  # type: ignore[arg-type]

    def multiplying(self, gemm: Multiplication, call: Call[Name] | None) -> None:
        if call is None or call.state is None:
            return
        if call.running and call.recomputed:
            phase = "recompute"
        elif all(map(_is_quantized, gemm.operands, gemm.elements)):
            phase = "forward" if call.running else "backward"
        else:
            phase = "plain"
        self.counts[call.state][phase] += 1

    def quantized(self, call: Call[Name] | None, x: Tensor, result: Any) -> None:
        pass

    def missed(self, call: Call[Name] | None, reason: str) -> None:
        pass

    def _gather(self, name: str, given: dict[str, Any]) -> Any:
        def count(result: object) -> None:
            leaves = tree_leaves((given, result))
            self.gathered += max(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))

        return None if internals.in_backward() else count

    def _keep(self, name: Name, role: str, tensor: Tensor | None) -> None:
        if name in self.captured and (values := plain(tensor)) is not None:
            self.tensors[f"{name}.{role}"] = values.flatten(0, -2).to("cpu", copy=True)


def _is_quantized(operand: Tensor, element: str) -> bool:
    """An emulated GEMM has floats as its operands, which show their format in their values."""
    if is_quantized(element) or not operand.numel():
        return True
    matrix = operand[0] if operand.ndim == 3 else operand
    # Scales may lie along either axis.
    samples = (m[lines_on(m.device, len(m))].float().cpu().numpy() for m in (matrix, matrix.t()))
    return any(format_of(rows) or not rows.any() for rows in samples)
