"""Counts the quantized GEMMs of one forward and backward pass, with the audit's tracer.

It judges nothing. For `--capture`, it also keeps the whole tensors of some layers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bitproof.audit.graph import in_backward
from bitproof.audit.linear import Linear
from bitproof.audit.operators import Gemm
from bitproof.audit.sampling import plain
from bitproof.audit.tracer import Call, Tracer
from bitproof.judge.rounding import is_quantized


class _Grouped(Linear):
    def weight(self, module: nn.Module) -> Tensor:
        return torch.empty(0)  # the layer is handed its weight, and holds none


class GemmWatcher(Tracer):
    def __init__(
        self,
        layers: dict[str, nn.Module],
        capturable: Iterable[str],
        grouped: Mapping[str, nn.Module],
    ) -> None:
        """Of the `capturable` layers, it captures the last to run of each kind, as `q_proj`."""
        super().__init__()
        layers = {**layers, **grouped}
        self._grouped = grouped
        self.called: set[str] = set()
        # For each layer, "forward" and "backward" count quantized GEMMs, and "plain" the others.
        # All GEMMs that activation checkpointing runs again are counted under "recompute".
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in layers}
        self.tensors: dict[str, Tensor] = {}
        self.gathered = 0  # bytes that all-gathers produced in the forward pass
        self._names = {layer: name for name, layer in layers.items()}
        self._capturable = set(capturable)
        self._last_of_kind: dict[str, str] = {}

    @property
    def captured(self) -> set[str]:
        """The names of the layers whose tensors are kept."""
        return set(self._last_of_kind.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), super().watching():
            yield

    def is_layer(self, module: nn.Module) -> Linear | None:
        if (name := self._names.get(module)) is None:
            return None
        if name in self._capturable and name not in self.called:
            self._last_of_kind[name.rpartition(".")[2]] = name
            kept = self.captured
            self.tensors = {k: v for k, v in self.tensors.items() if k.rpartition(".")[0] in kept}
        self.called.add(name)
        return (_Grouped if name in self._grouped else Linear)("weight", None)

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = super().run(operator, args, kwargs)
        if "gather" in operator.__name__ and "c10d" in operator.namespace and not in_backward():
            leaves = tree_leaves((args, result))
            self.gathered += max(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        return result

    def before_gemm(self, gemm: Gemm, call: Call | None) -> None:
        if not (call and call.linear):
            return
        if call.running and call.recomputed:
            phase = "recompute"
        elif all(map(is_quantized, self.elements(gemm))):
            phase = "forward" if call.running else "backward"
        else:
            phase = "plain"
        self.counts[self._names[call.module]][phase] += 1

    def forward(self, call: Call, x: Tensor, y: Tensor, *, alone: bool) -> None:
        self._keep(call, "x", x)
        self._keep(call, "y", y)

    def gradient(self, call: Call, role: str, grad: Tensor | None) -> None:
        self._keep(call, role, grad)

    def _keep(self, call: Call, role: str, tensor: Tensor | None) -> None:
        name = self._names[call.module]
        if name in self.captured and (values := plain(tensor)) is not None:
            self.tensors[f"{name}.{role}"] = values.detach().flatten(0, -2).to("cpu", copy=True)
