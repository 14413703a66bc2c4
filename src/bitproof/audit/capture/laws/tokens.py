"""Samples what a language model is asked to predict, and what each token weighs in the loss.

A row of the logits' gradient is w·(p - onehot), so its largest element is the token's label,
whatever code computed the loss.
"""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import dispatch, graph, host, internals, sampling
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Backward, Law, Scene, Visit
from bitproof.audit.capture.laws.applying import Gradients
from bitproof.audit.events import Array
from bitproof.audit.events.laws import LOSS, Batch, Labels, Read, TokenWeights, TwoSoftmaxes, Window

_TEXTS = 8  # embeddings of one forward pass that are kept
_LEAST = 8  # entries of a vocabulary
_PASSES = 4  # of a step whose labels are read
_RESHAPING = ("View", "UnsafeView", "ToCopy", "Clone", "Slice", "Transpose", "Permute", "Reshape")


class Text:
    """The tokens that one embedding was given."""

    def __init__(self, ids: Tensor, weight: Tensor, *, after_attention: bool) -> None:
        self.shape = (1, ids.numel()) if ids.ndim < 2 else (ids.shape[0], ids.shape[1])
        self.vocabulary = len(weight)
        self._ids = host.download(ids.reshape(self.shape))
        self._seen: list[tuple[str, Array]] = []
        self._beyond: list[tuple[Window, Array]] = []
        is_recorded = weight.requires_grad and internals.run_records_graph()
        self._node = internals.next_node() - 1 if is_recorded else None
        self._after_attention = after_attention
        self._reached: set[int] = set()

    def sees_next(self, label: str, seen: Tensor) -> None:
        self._seen.append((label, host.download(seen)))

    def sees_beyond(self, window: Window, seen: Tensor) -> None:
        self._beyond.append((window, host.download(seen)))

    def leads_to(self, keys: Node | None) -> bool:
        """Whether attention's keys come from this text, and not from an encoder."""
        if self._node is None or keys is None:
            return not self._after_attention
        first = self._node
        for node in graph.walk(
            [keys], lambda n: not graph.is_leaf(n) and internals.number_of(n) >= first
        ):
            if (number := internals.number_of(node)) == first or number in self._reached:
                self._reached.add(internals.number_of(keys))
                return True
        return False

    def read(self) -> Read:
        return Read(self._ids, tuple(self._seen), tuple(self._beyond))


class Tokens(Law):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.attended = 0  # calls of attention in the running forward pass
        self.texts: deque[Text] = deque(maxlen=_TEXTS)
        self._counts: list[Array] = []  # of labelled tokens, in losses that autograd did not see
        self._passes = 0

    def start(self, hooks: ExitStack) -> None:
        listen = self.scene.listener
        hooks.enter_context(dispatch.listening(["aten::embedding"], listen(self._embedding)))
        hooks.enter_context(dispatch.listening(["aten::nll_loss_forward"], listen(self._loss)))

    def new_step(self, step: int) -> None:
        self._passes = 0
        self._forget()

    def _forget(self) -> None:
        self.texts.clear()
        self.attended = 0

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        if (
            visit.is_outermost
            and internals.children(module)
            and any(True for _ in module.parameters())
        ):
            self.attended = 0

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if internals.in_backward() or not internals.run_records_graph():
            return
        if visit.is_outermost and inputs and any(True for _ in module.parameters()):
            self._batch(inputs)
        self.returned(visit.label, outputs)

    def returned(self, label: str, outputs: list[Tensor]) -> None:
        for output in outputs[:4] if self.texts else ():
            node: Node = output.grad_fn
            slot = output.output_nr
            if node and output.ndim in (2, 3) and sampling.has_memory(output):
                texts = [text for text in self.texts if _may_predict(output.shape, text)]
                if texts and (self, slot) not in node.metadata:
                    node.metadata[self, slot] = True
                    reached = partial(self._logits, label, texts, slot)
                    node.register_prehook(self.scene.guard.hook(reached))

    def backward(self, begun: Backward) -> None:
        counts, self._counts = self._counts, []
        if begun.nested:
            return
        self._passes += 1
        self._forget()
        losses = [
            n for n in begun.nodes if n.name() in ("LogSoftmaxBackward0", "LogsumexpBackward0")
        ]
        softmaxes = [node for node in losses if node.name().startswith("LogSoftmax")]
        for node in softmaxes or losses:
            weighed = self.scene.guard.hook(partial(self._weighed, begun.number, _dim(node)))
            begun.hooks.callback(node.register_prehook(weighed).remove)
        if any(map(_follows_softmax, softmaxes)):
            self.scene.emit(TwoSoftmaxes())
        if not losses and len(counts) == 1:
            self.scene.emit(TokenWeights(begun.number, None, counts[0]))

    def _embedding(self, name: str, given: dict[str, Any]) -> None:
        ids, weight = given["indices"], given["weight"]
        is_training = internals.run_records_graph() and not internals.in_backward()
        if not (
            is_training and sampling.has_memory(ids) and ids.ndim in (1, 2) and ids.numel() > 1
        ):
            return
        if self._passes >= _PASSES or len(weight) < _LEAST:
            return
        self.texts.append(Text(ids, weight, after_attention=self.attended > 0))

    def _loss(self, name: str, given: dict[str, Any]) -> None:
        """The logits of a fused or a compiled loss have no node, so this reads its labels."""
        targets, is_fused = given["target"], internals.in_function()
        if internals.in_backward() or not sampling.has_memory(targets):
            return
        labelled = targets != given["ignore_index"]
        if is_fused:
            self._counts.append(host.download(labelled.sum()))
        texts = tuple(text.read() for text in self.texts if _may_predict(given["self"].shape, text))
        if texts and (is_fused or self.scene.replays()):
            self.scene.emit(
                Labels(LOSS, texts, host.download(targets), host.download(labelled / 2))
            )

    def _weighed(self, number: int, dim: int | None, grads: Gradients) -> None:
        if (gradient := sampling.plain(grads[0])) is not None and gradient.ndim:
            weights = gradient if dim is None else -gradient.sum(dim, dtype=torch.float32)
            self.scene.emit(TokenWeights(number, host.download(weights.flatten())))

    def _logits(self, label: str, texts: list[Text], slot: int, grads: Gradients) -> None:
        if (gradient := sampling.plain(grads[slot])) is None:
            return
        (high, above), (low, below) = gradient.max(-1), gradient.min(-1)
        largest = torch.maximum(high, -low).float()
        share = largest / torch.linalg.vector_norm(gradient, 1, -1).float()
        found = map(host.download, (below.where(-low >= high, above), share))
        self.scene.emit(Labels(label, tuple(text.read() for text in texts), *found))

    def _batch(self, inputs: list[Tensor]) -> None:
        plain = [own for own in inputs if sampling.has_memory(own) and own.numel() > 1]
        spots = [torch.take(t.detach(), sampling.lines_on(t.device, t.numel(), 256)) for t in plain]
        if spots and not any(own.requires_grad for own in plain):
            self.scene.emit(Batch(tuple(map(host.download, spots))))


def _may_predict(shape: torch.Size, text: Text) -> bool:
    """A vocabulary may be padded, and the last position may have been left out."""
    batch, length = text.shape
    layouts = (batch, length), (batch, length - 1), (batch * length,), (batch * (length - 1),)
    return shape[:-1] in layouts and abs(shape[-1] - text.vocabulary) <= text.vocabulary / 8


def _dim(node: Node) -> int | None:
    return internals.dimension_of(node) if node.name().startswith("LogSoftmax") else None


def _follows_softmax(node: Node) -> bool:
    while (edges := graph.children(node)) and (node := edges[0][0]).name().startswith(_RESHAPING):
        pass
    return bool(edges) and node.name() == "SoftmaxBackward0"
