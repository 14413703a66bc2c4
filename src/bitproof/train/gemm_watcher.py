"""Watches one forward and backward pass: counts quantized GEMMs, and captures layers' tensors.

It looks at torch operators, and not at module names. A GEMM counts as quantized if both operands
are one-byte tensors, or were computed from such tensors inside the layer. That is evidence and not
proof, since an operand may depend on a one-byte tensor and still have full precision.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from bitproof.parallel.traffic import Traffic

_GEMMS = ("mm", "addmm", "bmm", "matmul", "linear", "gemm", "_scaled_mm", "_scaled_mm_v2")


class GemmWatcher(Traffic):
    def __init__(self, layers: dict[str, nn.Module], capturable: Iterable[str] = ()) -> None:
        """Of the `capturable` layers, it captures the last to run of each kind, as `q_proj`."""
        super().__init__()
        self.layers = layers
        self.called: set[str] = set()
        self._capturable = set(capturable)
        self._last_of_kind: dict[str, str] = {}
        # For each layer, "forward" and "backward" count quantized GEMMs, and "plain" the others.
        # All GEMMs that activation checkpointing runs again are counted under "recompute".
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in layers}
        self.tensors: dict[str, Tensor] = {}
        self.gathered = 0  # bytes that all-gathers produced in the forward pass
        self._inside: list[tuple[str, str]] = []  # the layer that is running, and in which pass
        self._from_codes = WeakIdKeyDictionary()  # tensors computed from one-byte tensors
        self._hooks = ExitStack()

    @property
    def captured(self) -> set[str]:
        """The names of the layers whose tensors are kept."""
        return set(self._last_of_kind.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._hooks as hooks, torch.compiler.set_stance("force_eager"), self:
            for name, layer in self.layers.items():
                enter, leave = partial(self._enter, name), partial(self._leave, name)
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
            yield

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        if "gather" in name and "c10d" in func.namespace and not _in_backward():
            self.gathered += max(t.nbytes for t in _tensors((args, result)))
        if not self._inside:
            return result
        quantized = sum(t in self._from_codes or _is_one_byte(t) for t in _tensors((args, kwargs)))
        layer, phase = self._inside[-1]
        if name in _GEMMS:
            self.counts[layer][phase if quantized >= 2 or phase == "recompute" else "plain"] += 1
        elif quantized:
            for tensor in _tensors(result):
                self._from_codes[tensor] = True
        return result

    def _enter(self, name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self._inside.append((name, "recompute" if _in_backward() else "forward"))
        if name in self._capturable and name not in self.called:
            self._capture(name)
        self.called.add(name)
        if not args:  # its input came by keyword
            return args
        x = args[0].view_as(args[0])  # the view's gradient comes from this layer alone
        self._keep(name, "x", x)
        self._on_gradient(x, name, "dgrad", self._inside.clear)
        if name in self.captured and isinstance(weight := layer.weight, Tensor):
            self._on_gradient(weight, name, "wgrad", lambda: None)
        return x, *args[1:]

    def _leave(self, name: str, layer: nn.Module, args: object, y: object) -> object:
        self._inside.pop()
        # A recomputation may stop half way, and a subclass, such as a router, may return a tuple.
        if isinstance(y, Tensor):
            y = y.clone() if y._is_view() else y  # a view loses its hook if it is changed in place
            self._keep(name, "y", y)
            self._on_gradient(y, name, "dy", lambda: self._inside.append((name, "backward")))
        return y

    def _capture(self, name: str) -> None:
        self._last_of_kind[name.rpartition(".")[2]] = name
        kept = self.captured
        self.tensors = {k: v for k, v in self.tensors.items() if k.rpartition(".")[0] in kept}

    def _on_gradient(self, tensor: Tensor, name: str, role: str, then: Callable[[], None]) -> None:
        def hook(grad: Tensor) -> None:
            self._keep(name, role, grad)
            then()

        if tensor.requires_grad:
            self._hooks.enter_context(tensor.register_hook(hook))

    def _keep(self, name: str, role: str, tensor: Tensor) -> None:
        if name in self.captured:
            self.tensors[f"{name}.{role}"] = tensor.detach().flatten(0, -2).to("cpu", copy=True)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_one_byte(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.dtype != torch.bool
