"""Whether a token's logits depend on later tokens, on another packed document, or on padding.

A tangent starts at the embeddings of such tokens, and runs through the whole model. At the logits of
the other tokens it must be zero.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import host, internals
from bitproof.audit.capture.laws import Law, Scene, Visit, tangents
from bitproof.audit.capture.laws.applying import Application, Following
from bitproof.audit.capture.laws.flow import Flow
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.laws.tangents import Forgotten, Held, Tangents, inner
from bitproof.audit.capture.taps import Operation
from bitproof.audit.events import Array
from bitproof.audit.events.laws import Reach, Source

# Sums over ranks keep each token in its place, and so does a rank's own part of one.
_IN_PLACE = "allreduce_", "all_reduce", "all_reduce_"
_ONLY_WITHOUT = (
    "transformers keeps packed documents apart only with attention_mask=None and use_cache=False"
)


@dataclass
class _Trial:
    ids: Tensor
    table: Tensor
    sources: dict[Source, tuple[Tensor, Tensor]]  # where each starts, and where it must not arrive
    tangents: Tangents[None]
    sizes: list[tuple[str, tuple[int, ...], Array]] = field(default_factory=list)
    lost: str | None = None
    suspect: str = ""
    layer: tuple[Visit, Held[None] | None] | None = None  # that is not followed, and its input


class Leaks(Law):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.active = False
        self._flow = Flow()
        self._forgets = True
        self._step = 0
        self._arguments: dict[str, Any] | None = None  # of the model, until its first embedding
        self._trial: _Trial | None = None
        self._done = False

    def new_step(self, step: int) -> None:
        self._step, self._done, self._trial = step, False, None

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        if internals.in_backward() or not self.active:
            return
        if visit.is_outermost and internals.run_records_graph() and not self._done:
            self._arguments = {}
        if self._arguments is not None:  # a wrapper passes them on without their names
            code = getattr(
                inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None
            )
            names = code.co_varnames[1 : code.co_argcount] if code else ()
            given = internals.arguments_of_call()
            self._arguments = dict(zip(names, given[0], strict=False)) | given[1] | self._arguments
        if trial := self._trial:
            trial.tangents.enter()
            # A scale for the whole tensor would tie all tokens together.
            if visit.is_linear and inputs and not trial.layer and hasattr(module, "in_features"):
                trial.layer = visit, trial.tangents.get(inner(inputs[0]))

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if (trial := self._trial) and not internals.in_backward():
            if trial.layer and trial.layer[0] is visit:
                held, trial.layer = trial.layer[1], None
                self._try(partial(self._row_by_row, held, outputs[:1]))
            for output in outputs[:4]:
                self._try(partial(self._measure, visit.label, output))
            trial.tangents.leave(outputs + inputs, forget=self._forgets)
        if visit.is_outermost and not internals.in_backward():
            self._end()

    def observe(self, operation: Operation) -> Callable[[Any], None] | None:
        trial, flow = self._trial, self._flow
        if operation.name == "aten::embedding":
            ids, table = operation.given["indices"], operation.given["weight"]
            # A decoder embeds tokens of its own with the table of its encoder.
            is_decoder = trial and table is trial.table and ids is not trial.ids
            if self._arguments is not None or is_decoder:
                return partial(self._begin, ids, table)
        if not trial or trial.lost or trial.layer or internals.in_backward():
            return None
        if not flow.follows(operation) or (flow.call and operation.is_foreign):
            return None
        # The embedding may be frozen, so what needs no gradient is no constant here.
        live = trial.tangents.live(operation, lambda _: True)
        if operation.is_collective:
            if live and not operation.name.endswith(_IN_PLACE):
                trial.lost = "the model moves tokens between ranks"
            elif live and "functional" in operation.name:
                return lambda result: trial.tangents.put(result, [*live.values()][0].views(), None)
            return None
        if live and any(t.itemsize == 1 and t.is_floating_point() for t in operation.inputs):
            trial.lost = (
                "it quantizes outside its linear layers, where a scale may tie tokens together"
            )
        if trial.lost or operation.is_view or not (live or operation.written):
            return None
        carried = self._try(
            partial(trial.tangents.carry, operation, live, None, straight_through=True)
        )
        return carried and (lambda result: self._try(partial(carried, result)))

    def applying(self, call: Application) -> Following | None:
        trial = self._trial
        if not trial or trial.layer or internals.in_backward():
            return None
        held = [own for tensor in call.tensors if (own := trial.tangents.get(inner(tensor)))]
        self._flow.calls.append(call)

        def ended() -> None:
            self._flow.calls.remove(call)
            if held and not call.calls_modules and (call.is_compiled or not call.opacity.is_smooth):
                where = "compiled code" if call.is_compiled else call.name
                trial.lost = trial.lost or f"tangents cannot follow {where}"

        return Following(lambda _: None, ended)

    def _try(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except NoDerivative as reason:
            self._forgets &= not isinstance(reason, Forgotten)
            if self._trial:
                self._trial.lost = str(reason)
            return None

    def _begin(self, ids: Tensor, table: Tensor, embedded: Tensor) -> None:
        arguments, self._arguments = self._arguments or {}, None
        if ids.ndim != 2 or ids.shape[1] < 4:
            return
        self._done = True
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        # It is odd, so that it lies inside a tile of any kernel.
        cut = min((ids.shape[1] * (2 + self._step % 3) // 5) | 1, ids.shape[1] - 1)
        sources: dict[Source, tuple[Tensor, Tensor]] = {"later": (places >= cut, places < cut)}
        real = _real_tokens(arguments, ids)
        if real is not None and not real.all():
            sources["padding"] = ~real, real
        if (later := _later_documents(arguments, ids, real)) is not None:
            sources["document"] = ~later, later
        self._trial = trial = _Trial(ids, table, sources, Tangents(len(sources)))
        if "transformers" in sys.modules and "position_ids" in arguments:
            trial.suspect = (
                _ONLY_WITHOUT if real is not None or arguments.get("use_cache") is not False else ""
            )
        drawn = tangents.noise(embedded.abs() + 1e-3, self._step, len(sources))()
        pairs = zip(drawn, sources.values(), strict=True)
        trial.tangents.put(embedded, [own * start[..., None] for own, (start, _) in pairs], None)  # type: ignore[operator]
        trial.tangents.enter()

    def _row_by_row(self, held: Held[None] | None, outputs: list[Tensor]) -> None:
        """Each token of a linear layer's output depends on that token alone."""
        assert self._trial
        y = inner(outputs[0]) if outputs else None
        if held is None or y is None:
            return
        if held.place.shape[:-1] != y.shape[:-1]:
            raise NoDerivative("the model moves tokens between ranks")
        pattern = tangents.noise(y.new_ones(y.shape[-1]), self._step, 1)()[0]
        sizes = (
            own if own is None else own.square().mean(-1, keepdim=True).sqrt()
            for own in held.views()
        )
        self._trial.tangents.put(y, [own if own is None else own * pattern for own in sizes], None)  # type: ignore[operator]

    def _measure(self, label: str, output: Tensor) -> None:
        trial = self._trial
        assert trial
        if output.ndim == 3 and (held := trial.tangents.get(inner(output))):
            if held.place.shape[:2] == trial.ids.shape and not held.place.is_complex:
                zeros = torch.zeros(trial.ids.shape, device=output.device)
                sizes = [zeros if own is None else own.norm(dim=-1) for own in held.views()]
                trial.sizes.append((label, held.place.shape, host.download(torch.stack(sizes))))

    def _end(self) -> None:
        trial, self._trial, self._arguments = self._trial, None, None
        if trial:
            masks = {name: host.download(torch.stack(own)) for name, own in trial.sources.items()}
            self.scene.emit(
                Reach(
                    host.download(trial.ids), masks, tuple(trial.sizes), trial.lost, trial.suspect
                )
            )


def _like(arguments: dict[str, Any], ids: Tensor) -> dict[str, Tensor]:
    found = arguments.items()
    return {
        n: t for n, t in found if isinstance(t, Tensor) and t.shape == ids.shape and t is not ids
    }


def _real_tokens(arguments: dict[str, Any], ids: Tensor) -> Tensor | None:
    """Only its name says which way a mask points."""
    for name, mask in _like(arguments, ids).items():
        if name in ("attention_mask", "attn_mask") or name.endswith("padding_mask"):
            return (mask == 0) if name.endswith("padding_mask") else (mask != 0)
    return None


def _later_documents(arguments: dict[str, Any], ids: Tensor, real: Tensor | None) -> Tensor | None:
    """The tokens after the first document of each row, if the positions of some row restart."""
    for positions in _like(arguments, ids).values():
        if positions.is_floating_point() or positions.dtype == torch.bool:
            continue
        before, now = positions[:, :-1], positions[:, 1:]
        counted = (
            torch.ones_like(now, dtype=torch.bool) if real is None else real[:, 1:] & real[:, :-1]
        )
        restarts = (now == 0) & counted
        counts_up = ((now == before + 1) | restarts | ~counted).all() and positions.max() > 1
        if counts_up and (restarts & (before > 0)).any():
            return nn.functional.pad(restarts, (1, 0)).cumsum(1) > 0
    return None
