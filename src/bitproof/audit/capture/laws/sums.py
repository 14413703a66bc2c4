"""Samples two gradients that torch's CPU kernels add up in the 16 bits of their operands."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from bitproof.audit.capture import dispatch, host, sampling
from bitproof.audit.capture.laws import Law
from bitproof.audit.capture.taps import Operation, tensors_in
from bitproof.audit.events.laws import LongSum

_FORWARD = {"aten::native_layer_norm": "input", "aten::embedding": "weight"}
_NORM, _EMBEDDING = "aten::native_layer_norm_backward", "aten::embedding_dense_backward"


def is_short(weight: Tensor | None) -> bool:
    return weight is not None and weight.is_cpu and weight.itemsize == 2


def weights_of(operation: Operation) -> list[Tensor]:
    """Those whose gradients will be such sums."""
    if not is_short(operation.given.get(_FORWARD.get(operation.name, ""))):
        return []
    return tensors_in([operation.given.get(name) for name in ("weight", "bias")])


class Sums(Law):
    def start(self, hooks: ExitStack) -> None:
        hooks.enter_context(dispatch.listening([_NORM, _EMBEDDING], self.scene.listener(self._ran)))

    def _ran(self, name: str, given: dict[str, Any]) -> Callable[[Any], None] | None:
        dy: Any = given.get("grad_out", given.get("grad_output"))
        if (
            not (is_short(dy) and sampling.has_memory(dy) and dy.numel())
            or self.scene.turn(name) is None
        ):
            return None

        def norm(result: Any) -> None:
            if result[2] is not None:
                exact = dy.reshape(-1, result[2].numel()).sum(0, dtype=torch.float32)
                self._emit("layer norm", result[2].flatten(), exact)

        def embedding(result: Tensor) -> None:
            ids = given["indices"].flatten()
            kept = ids[ids != given["padding_idx"]]
            if len(kept) and not given["scale_grad_by_freq"]:
                commonest = kept.mode().values
                exact = dy.reshape(len(ids), -1)[ids == commonest].sum(0, dtype=torch.float32)
                self._emit("an embedding", result[commonest], exact)

        return norm if name == _NORM else embedding

    def _emit(self, operator: str, result: Tensor, exact: Tensor) -> None:
        self.scene.emit(LongSum(operator, host.download(result), host.download(exact)))
