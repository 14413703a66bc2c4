"""Whether a token's logits depend on later tokens, on another packed document, or on padding.

A tangent starts at the embeddings of such tokens, and runs through the whole model. At the logits
of the other tokens it must be zero.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import host, internals
from bitproof.audit.capture.laws import Backward, Law, Scene, Visit, intent, tangents
from bitproof.audit.capture.laws.applying import Application, Following
from bitproof.audit.capture.laws.flow import Flow
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.laws.tangents import Forgotten, Held, Tangents, inner
from bitproof.audit.capture.stacks import transformers
from bitproof.audit.capture.taps import Operation
from bitproof.audit.events import Array
from bitproof.audit.events.laws import LOSS, Reach, Source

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
    sizes: list[tuple[str, Array]] = field(default_factory=list)
    lost: str | None = None
    suspect: str = ""
    layer: tuple[nn.Module, Held[None] | None] | None = None  # that is not followed, and its input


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
        self._in_transformers = False  # one of its modules has run
        self.paused = False  # while compiled code runs whose graph has been followed

    def new_step(self, step: int) -> None:
        self._step, self._done, self._trial = step, False, None

    @property
    def is_following(self) -> bool:
        return bool(self._trial and not self._trial.lost)

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        if internals.in_backward() or not self.active:
            return
        self._in_transformers |= transformers.is_own(module)
        if visit.is_outermost or self._arguments is not None:
            forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
            code = getattr(forward, "__code__", None)
            args, keywords = internals.arguments_of_call()
            names = chain(code.co_varnames[1 : code.co_argcount] if code else (), map(str, count()))
            self.given(dict(zip(names, args, strict=False)) | keywords)
        if trial := self._trial:
            trial.tangents.enter()
            if visit.is_linear and inputs:
                self.enter_layer(module, inputs[0])

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        if internals.in_backward():
            return
        if trial := self._trial:
            self.leave_layer(module, outputs[0] if outputs else None)
            self.returned(visit.label, outputs)
            trial.tangents.leave(outputs + inputs, forget=self._forgets)
        if visit.is_outermost:
            self.end()

    def backward(self, begun: Backward) -> None:
        self.end()  # a model that is compiled as a whole calls no hook

    def given(self, arguments: dict[str, Any]) -> None:
        """The model or a part of it is called. A wrapper passes arguments on with no names."""
        if self.active and internals.run_records_graph() and not self._done:
            self._arguments = arguments | (self._arguments or {})

    def enter_layer(self, module: nn.Module, x: Tensor) -> None:
        """Its operators are not followed, since one scale for all tokens would tie them."""
        if (trial := self._trial) and not trial.layer and hasattr(module, "in_features"):
            trial.layer = module, trial.tangents.get(inner(x))

    def leave_layer(self, module: nn.Module, y: Tensor | None) -> None:
        if (trial := self._trial) and trial.layer and trial.layer[0] is module:
            held, trial.layer = trial.layer[1], None
            self._try(partial(self._row_by_row, held, inner(y)))

    def returned(self, label: str, outputs: list[Tensor]) -> None:
        for output in outputs[:4] if self._trial else ():
            self._try(partial(self._measure, label, output))

    def hand_over(self, source: Tensor, target: Tensor) -> None:
        """Two runs of one graph gave these."""
        trial, own = self._trial, inner(target) if source.shape == target.shape else None
        if trial and own is not None and (held := trial.tangents.get(source)):
            self._try(lambda: trial.tangents.put(own, held.views(), None))

    def observe(self, operation: Operation) -> Callable[[Any], None] | None:
        trial, flow = self._trial, self._flow
        if self.paused:
            return None
        if operation.name == "aten::embedding":
            ids, table = operation.given["indices"], operation.given["weight"]
            # A decoder embeds tokens of its own with the table of its encoder.
            is_decoder = trial and table is trial.table and ids.data_ptr() != trial.ids.data_ptr()
            if self._arguments is not None or is_decoder:
                return partial(self._begin, ids, table)
        if not trial or trial.lost or trial.layer or internals.in_backward():
            return None
        if not flow.follows(operation) or (flow.call and operation.is_foreign):
            return None
        if operation.name == "aten::nll_loss_forward":
            self.returned(LOSS, [operation.given["self"]])
        # The embedding may be frozen, so what needs no gradient is no constant here.
        live = trial.tangents.live(operation, lambda _: True)
        if operation.is_collective:
            if live and not operation.name.endswith(_IN_PLACE):
                trial.lost = "the model moves tokens between ranks"
            elif live and "functional" in operation.name:
                return lambda result: trial.tangents.put(
                    result, next(iter(live.values())).views(), None
                )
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
        if not trial or trial.layer or self.paused or internals.in_backward():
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
        if ids.ndim == 1:  # documents that are packed into one row
            ids, embedded = ids[None], embedded[None]
        if ids.ndim != 2 or ids.shape[1] < 4:
            return
        self._done = True
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        # It is odd, so that it lies inside a tile of any kernel.
        cut = min((ids.shape[1] * (2 + self._step % 3) // 5) | 1, ids.shape[1] - 1)
        sources: dict[Source, tuple[Tensor, Tensor]] = {"later": (places >= cut, places < cut)}
        real = intent.real_tokens(arguments, ids)
        if real is not None and not real.all():
            sources["padding"] = ~real, real
        if (later := intent.later_documents(arguments, ids, real)) is not None:
            sources["document"] = ~later, later
        self._trial = trial = _Trial(ids, table, sources, Tangents(len(sources)))
        if self._in_transformers and "position_ids" in arguments:
            trial.suspect = (
                _ONLY_WITHOUT if real is not None or arguments.get("use_cache") is not False else ""
            )
        drawn = tangents.noise(embedded.abs() + 1e-3, self._step, len(sources))()
        pairs = zip(drawn, sources.values(), strict=True)
        trial.tangents.put(embedded, [own * start[..., None] for own, (start, _) in pairs], None)  # type: ignore[operator]
        trial.tangents.enter()

    def _row_by_row(self, held: Held[None] | None, y: Tensor | None) -> None:
        """Each token of a linear layer's output depends on that token alone."""
        assert self._trial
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
        batch, length = trial.ids.shape
        layouts = [own for n in (length, length - 1) for own in ((batch, n), (batch * n,))]
        if output.shape[:-1] in layouts and (held := trial.tangents.get(inner(output))):
            zeros = torch.zeros(held.place.shape[:-1], device=output.device)
            views = [zeros if own is None else own.norm(dim=-1) for own in held.views()]
            if all(own.shape == output.shape[:-1] for own in views):
                sizes = torch.stack(views).view(len(views), batch, -1)
                sizes = nn.functional.pad(sizes, (0, length - sizes.shape[-1]))
                trial.sizes.append((label, host.download(sizes)))

    def end(self) -> None:
        trial, self._trial, self._arguments = self._trial, None, None
        if trial:
            masks = {name: host.download(torch.stack(own)) for name, own in trial.sources.items()}
            self.scene.emit(
                Reach(
                    host.download(trial.ids), masks, tuple(trial.sizes), trial.lost, trial.suspect
                )
            )
