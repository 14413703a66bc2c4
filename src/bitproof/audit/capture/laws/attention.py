"""Samples torch's fused attention kernels, and notes which tokens an attention can see."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import dispatch, graph, host, internals, sampling
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Law, Scene, Visit, jvp
from bitproof.audit.capture.laws.tokens import Text, Tokens
from bitproof.audit.capture.stacks import transformers
from bitproof.audit.events import Unread
from bitproof.audit.events.laws import Head, Window

_SOFTMAX = "aten::_softmax", "aten::_safe_softmax"
_WINDOWS = "sliding_window", "window_size"  # attributes of an attention
_SINKS = 0, 1  # columns that follow those of the keys
_ROWS = 16
_WHOLE = 2**16  # scores. A smaller head is read whole, which shows the gradients of k and v too
_HIDDEN = -30.0  # a mask that adds less hides its key
_NEAR = 16  # nodes between a softmax and the product of queries and keys, at most


class Attention(Law):
    def __init__(self, scene: Scene, tokens: Tokens) -> None:
        super().__init__(scene)
        self._tokens = tokens
        self._labels: dict[int, str] = {}  # by the number of the kernel's node
        self._windows: dict[str, Window] = {}  # by label

    def start(self, hooks: ExitStack) -> None:
        listen, backward = self.scene.listener, [f"{name}_backward" for name in jvp.ATTENTION]
        hooks.enter_context(dispatch.listening(jvp.ATTENTION, listen(self._forward)))
        hooks.enter_context(dispatch.listening(backward, listen(self._backward)))
        hooks.enter_context(dispatch.listening(_SOFTMAX, listen(self._softmax)))

    def new_step(self, step: int) -> None:
        self._labels.clear()
        self._windows.clear()

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        size = next((own for own in map(vars(module).get, _WINDOWS) if type(own) is int), 0)
        if exact := transformers.window_of(module):
            self._windows[visit.label] = Window(visit.label, exact, is_exact=True)
        elif size > 0 and not transformers.is_own(module):
            # Some count the token itself, and some do not.
            self._windows[visit.label] = Window(visit.label, size + 1)

    def _window(self, length: int) -> Window | None:
        """That of the running attention, if the text is longer."""
        window = self._windows.get(self.scene.visit().label)
        return window if window and window.size < length else None

    def _forward(self, name: str, given: dict[str, Any]) -> Callable[[Any], None] | None:
        query, key, mask = given["query"], given["key"], jvp.mask_of(given)
        if not (sampling.has_memory(query) and query.ndim == 4 and query.numel()):
            return None
        shape = (*query.shape[:3], key.shape[2])
        visit = self.scene.visit()

        def sees(ahead: int) -> Tensor:
            seen = torch.full((1, 1), ahead <= 0 or not given.get("is_causal"), device=query.device)
            if mask is None:
                return seen
            along = mask.expand(shape).diagonal(ahead, 2, 3)
            return seen & (along > _HIDDEN).any(1)

        for text in self._texts(shape, key.grad_fn):
            text.sees_next(visit.label, sees(1))
            if window := self._window(shape[2]):
                text.sees_beyond(window, sees(-window.size))
        if (turn := self.scene.turn(("attention", visit.label, internals.in_backward()))) is None:
            return None
        if not internals.in_backward():
            self._labels[internals.next_node() - 1] = visit.label
        return self._sample(visit.label, turn, given, lambda result: {"y": result[0]})

    def _backward(self, name: str, given: dict[str, Any]) -> Callable[[Any], None] | None:
        node = internals.running_node()
        label = None if node is None else self._labels.get(internals.number_of(node))
        if label is None or not sampling.has_memory(given["query"]):
            return None
        turn = internals.number_of(node)
        names = "dq", "dk", "dv"
        return self._sample(label, turn, given, lambda found: dict(zip(names, found, strict=False)))

    def _sample(
        self, label: str, turn: int, given: dict[str, Any], results: Callable[[Any], Any]
    ) -> Callable[[Any], None] | None:
        query, key, value = (given[name] for name in ("query", "key", "value"))
        (batch, heads, length, _), width = query.shape, key.shape[2]
        if given.get("dropout_p") or (given.get("is_causal") and length != width):
            reason = "it has dropout" if given.get("dropout_p") else "its causal mask is not square"
            self.scene.emit(Unread("attention", label, reason))
            return None
        b, h = turn % batch, turn // 2 % heads
        shared = h * key.shape[1] // heads
        is_whole = length * width <= _WHOLE and key.shape[1] == heads
        count = length if is_whole else _ROWS
        rows = sampling.lines_on(query.device, length, count, turn)
        mask = jvp.mask_of(given)
        by_row = {
            "q": query,
            "dy": given.get("grad_out", given.get("grad_out_")),
            "out": given.get("out"),
        }
        by_row["mask"] = None if mask is None else mask.expand(batch, heads, length, width)
        by_row["lse"] = given.get("logsumexp")
        read = {name: own[b, h][rows] for name, own in by_row.items() if own is not None}
        read |= {"k": key[b, shared], "v": value[b, shared]}
        operands = {name: host.download(own) for name, own in read.items()}

        def then(result: Any) -> None:
            found = {
                name: host.download(own[b, h][rows] if name in ("y", "dq") else own[b, h])
                for name, own in results(result).items()
                if own is not None and (is_whole or name in ("y", "dq"))
            }
            places = sampling.lines(length, count, turn)
            facts = jvp.scale_of(given), bool(given.get("is_causal")), query.is_cuda
            self.scene.emit(Head(label, places, operands, found, *facts))

        return then

    def _softmax(self, name: str, given: dict[str, Any]) -> Callable[[Tensor], None] | None:
        scores = given["self"]
        if not (sampling.has_memory(scores) and scores.ndim in (3, 4) and "out" not in given):
            return None
        keys = _keys_of(scores.grad_fn)
        is_attention = keys is not None or (scores.ndim == 4 and scores.grad_fn is None)
        if not is_attention or given["dim"] % scores.ndim != scores.ndim - 1:
            return None
        texts, label = self._texts(tuple(scores.shape), keys, _SINKS), self.scene.visit().label

        window = self._window(scores.shape[-2])

        def sees(weights: Tensor, text: Text, ahead: int) -> Tensor:
            batch, length = text.shape
            along = weights[..., :length].diagonal(ahead, -2, -1)
            return along.reshape(batch, -1, length - abs(ahead)).amax(1) > 1e-12

        def then(weights: Tensor) -> None:
            for text in texts:
                text.sees_next(label, sees(weights, text, 1))
                if window:
                    text.sees_beyond(window, sees(weights, text, -window.size))

        return then if texts else None

    def _texts(
        self, shape: tuple[int, ...], keys: Node | None, columns: tuple[int, ...] = (0,)
    ) -> list[Text]:
        """Those that this attention's queries and keys both come from.

        `columns` are how many more keys than queries it may have.
        """
        if internals.in_backward():
            return []
        self._tokens.attended += 1
        return [
            text
            for text in self._tokens.texts
            if shape[-2] == text.shape[1] > 1 and shape[-1] - shape[-2] in columns
            if shape[0] == text.shape[0] or (len(shape) == 3 and shape[0] % text.shape[0] == 0)
            if text.leads_to(keys)
        ]


def _keys_of(scores: Node | None) -> Node | None:
    """The node that gave the keys, or that of the product if they need no gradient."""
    for node in _nearest([scores] if scores else []):
        if node.name().startswith(("Bmm", "Baddbmm")):
            return node.next_functions[-1][0] or node
    return None


def _nearest(waiting: list[Node]) -> list[Node]:
    for node in waiting:
        if len(waiting) < _NEAR and not node.name().startswith(("Bmm", "Baddbmm", "Mm", "Addmm")):
            waiting += [child for child, _ in graph.children(node)]
    return waiting
