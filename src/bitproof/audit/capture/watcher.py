"""Chooses the calls that are sampled, and turns the modules and GEMMs of a step into events."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import (
    collectives,
    dispatch,
    internals,
    linear,
    matrices,
    sampling,
    suspects,
)
from bitproof.audit.capture.finite import Finite
from bitproof.audit.capture.gemms import Multiplication, Offsets
from bitproof.audit.capture.guard import Guard
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.laws import Scene
from bitproof.audit.capture.laws.blanks import Emptied
from bitproof.audit.capture.laws.together import Laws
from bitproof.audit.capture.layers import LayerCall, Layers
from bitproof.audit.capture.matrices import Unreadable
from bitproof.audit.capture.operands import source_of
from bitproof.audit.capture.passes import Passes
from bitproof.audit.capture.sampling import Part
from bitproof.audit.capture.stacks import deepspeed, transformer_engine
from bitproof.audit.capture.tracer import Call, Tracer
from bitproof.audit.capture.weights import Weights, values_of
from bitproof.audit.events import (
    Cast,
    Event,
    Flops,
    Gemm,
    Layer,
    LayerCalled,
    Matrices,
    Phase,
    Unread,
)
from bitproof.audit.layout import Weight
from bitproof.devices import simulated_gpu

_MOST = 2048  # GEMMs of one call that are sampled, as when it is a whole compiled model
_EXPERTS = 4  # that are sampled of a 3-D weight, to recognise it as an operand


class Budget:
    """Of each site's calls in a step, the first is sampled, and one more that moves."""

    def __init__(self) -> None:
        self._step = 0
        self._calls: Counter[Hashable] = Counter()
        self._before: Counter[Hashable] = Counter()

    def new_step(self, step: int) -> None:
        self._step, self._calls, self._before = step, Counter(), self._calls

    def turn(self, site: Hashable) -> int | None:
        """What moves the sample of this call. None if it is not sampled."""
        index = self._calls[site]
        self._calls[site] += 1
        # Counting down from the last call reaches the micro-batch that synchronizes gradients.
        others = max(self._before[site] - 1, 1)
        chosen = others - (self._step - 2) % others
        return 2 * self._step + bool(index) if index in (0, chosen) else None


@dataclass(eq=False)
class _State:
    label: str
    outside: str  # the label of the call that it is in
    turn: int | None
    layer: LayerCall | None = None
    looks: bool = False  # for values that are not finite
    sampled: int = 0  # GEMMs
    casts: int = 0
    is_outermost: bool = False

    @property
    def path(self) -> list[str]:
        is_model = self.label[:1] == "(" or (self.label[:1].isupper() and "." not in self.label)
        return [] if is_model else self.label.split(".")

    @property
    def is_linear(self) -> bool:
        return self.layer is not None


class Watcher:
    def __init__(
        self,
        emit: Callable[[Event], None],
        guard: Guard,
        weights: Weights,
        ready: Callable[[], None],
        emptied: Emptied,
        *,
        full: bool,
    ) -> None:
        """`ready` is called before a model runs."""
        self.tracer = Tracer(self, guard)
        self.passes = Passes(emit, guard, weights, lambda begun: self.laws.backward(begun))
        self.finite = Finite(emit, guard.hook)
        self.devices: set[torch.device] = set()
        self.stepping = False  # an optimizer's own GEMMs have no weight as an operand
        self._emit = emit
        self._guard = guard
        self._weights = weights
        self._models = weights.models
        self._ready = ready
        self._layers = Layers(emit, guard.hook, weights, self.passes)
        self._budget = Budget()
        self._offsets = Offsets()
        self._loose: dict[bool, _State] = {}  # for GEMMs in no module, by `stepping`
        self._flops: Counter[tuple[str, Phase, str, str]] = Counter()
        self._has_matrices = False
        self._listening = ExitStack()
        self._aliases: dict[int, Tensor] | None = None  # of weights, in a replay of compiled code
        self._replays = False
        scene = Scene(emit, guard, self._visit, self._budget.turn, lambda: self._replays)
        self.laws: Laws = Laws(scene, self, emptied, self._models.name, full=full)

    def start(self) -> None:
        self.tracer.start()
        self._listening.enter_context(dispatch.listening(collectives.OPERATORS, self._collective))
        self.laws.start(self._listening)

    def stop(self, *, for_good: bool) -> None:
        self._listening.close()
        self.laws.stop(for_good=for_good)
        self.tracer.stop(for_good=for_good)
        sampling.forget()

    def new_step(self, step: int) -> None:
        self._budget.new_step(step)
        self._loose, self._has_matrices = {}, False
        self.passes.collectives = collectives.Collectives()
        self.laws.new_step(step)

    def pass_ended(self) -> None:
        self._loose, self._offsets = {}, Offsets()

    def flush(self) -> None:
        self.finite.flush()
        self.laws.end_step()
        flops, self._flops = self._flops, Counter()
        self._emit(Flops(flops))

    def entered(
        self, module: nn.Module, inputs: list[Tensor], parent: Call[_State] | None
    ) -> _State:
        recomputed, with_grad = internals.in_backward(), internals.run_records_graph()
        if parent is None and not recomputed and any(True for _ in module.parameters()):
            self._ready()
            self._models.name(module)
        outside = parent.state.label if parent else ""
        label = self._models.name_if_known(module) or outside or type(module).__name__
        turn = self._budget.turn((id(module), with_grad, recomputed))
        # Generation may call a model thousands of times, and no loss comes of it.
        looks = (with_grad or turn is not None) and not self._replays
        state = _State(label, outside, turn, looks=looks, is_outermost=parent is None)
        if found := linear.as_linear(module):
            state.label = self._models.name(module)
            state.layer = LayerCall(self._layer(module, found), found, turn, self._aliases or {})
            self._layers.entered(state.layer, module, inputs)
        if state.looks:
            self.finite.look(inputs, outside, state.label)
        return state

    def running(self, call: Call[_State], inputs: list[Tensor]) -> None:
        if not self._replays:
            self.laws.entered(call.state, call.module, inputs)

    def returning(self, call: Call[_State], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not self._replays:
            self.laws.left(call.state, call.module, inputs, outputs)

    def owner(self, weight: Tensor) -> tuple[nn.Module, str] | None:
        if self._models.slot_of(weight) is None:
            self._models.search()
        slot = self._models.slot_of(weight)
        module = None if slot is None else slot.place.module()
        return None if slot is None or module is None else (module, self._models.slot_name(slot))

    @contextmanager
    def replaying(self, aliases: dict[int, Tensor] | None) -> Iterator[None]:
        self._replays, self._aliases = True, aliases
        try:
            yield
        finally:
            self._replays, self._aliases = False, None

    def enter(self, module: nn.Module, x: Tensor) -> None:
        self._guard.call(self.tracer.enter, module, (x,))

    def leave(self, module: nn.Module, x: Tensor, y: Tensor | None) -> None:
        self._guard.call(self.tracer.leave, module, (x,), y)

    def _visit(self) -> _State:
        call = self.tracer.current()
        return call.state if call else self._outside_modules()

    def claims(self, state: _State) -> bool:
        return state.layer is not None

    def left(
        self, call: Call[_State], inputs: list[Tensor], outputs: list[Tensor], nodes: list[Node]
    ) -> None:
        state = call.state
        if state.looks:
            self.finite.look(outputs, state.label, state.outside)
        if state.turn is not None:
            self._read_gathered(call.module)
        own = state.layer
        if not own or not (inputs and outputs and inputs[0].is_floating_point()):
            return
        x, y = inputs[0], outputs[0]
        if x.is_nested or not (x.numel() and x.ndim and y.ndim):
            return
        if own.turn is not None and x.shape[-1] in own.layer.weight.shape:
            self._emit(LayerCalled(own.layer))
        self._layers.forward(own, call.module, x, outputs, nodes)

    def multiplying(
        self, gemm: Multiplication, call: Call[_State] | None
    ) -> Callable[[Tensor], None] | None:
        accumulated, sampled = self.passes.accumulating(gemm), self._sample(gemm, call)
        if not accumulated:
            return sampled

        def both(result: Tensor) -> None:
            term = accumulated()
            if call and call.state.layer:
                call.state.layer.term = term
            return sampled(result) if sampled else None

        return both

    def quantized(self, call: Call[_State] | None, x: Tensor, result: Any) -> None:
        state, values = call.state if call else self._outside_modules(), sampling.plain(x)
        state.casts += 1
        if state.turn is None or values is None or values.ndim < 2 or not values.numel():
            return
        for columnwise, codes in transformer_engine.copies_of(result):
            source = values.flatten(0, -2)
            source = source.t() if columnwise else source
            if source.shape == (len(codes), codes.depth):
                lines = suspects.blind(len(codes), state.turn, codes.device)
                rows = source_of(matrices.of_tensor(source), lines)
                place = state.label, state.casts, internals.in_backward()
                self._emit(Cast(*place, rows, codes.read(lines)))

    def missed(self, call: Call[_State] | None, reason: str) -> None:
        self._emit(Unread("gemm", (call.state if call else self._outside_modules()).label, reason))

    def _sample(
        self, gemm: Multiplication, call: Call[_State] | None
    ) -> Callable[[Tensor], None] | None:
        self.devices.add(gemm.device)
        phase: Phase = "optimizer" if self.stepping else "forward"
        if internals.in_backward() and not (self.stepping or (call and call.running)):
            phase = "backward"
        state = call.state if call else self._outside_modules()
        layer = state.layer
        if layer:
            layer.multiplied(gemm)
        if self._replays:  # the compiled GEMM has been counted and sampled
            return None
        self._flops[state.label if layer else "", phase, gemm.elements[0], gemm.elements[1]] += (
            gemm.flops
        )
        if state.turn is None or state.sampled >= _MOST:
            return None
        state.sampled += 1
        weights = self._operand_weights(gemm, call) if call else ()
        may_read_weight = gemm.is_single or bool(weights) or "grouped" in gemm.name
        steady = phase == "forward" and not layer and may_read_weight
        if steady and not self._has_matrices:
            self._sample_matrices()
        site = self._models.name(call.module) if call and weights else state.label
        try:
            read = gemm.sample(state.turn, self._offsets, steady=steady)
        except Unreadable as reason:
            self._emit(Unread("gemm", site, str(reason)))
            return None

        def send(result: Tensor) -> None:
            try:
                products = tuple(read(result))
            except Unreadable as reason:
                return self._emit(Unread("gemm", site, str(reason)))
            found = Gemm(
                site,
                gemm.name,
                phase,
                products,
                gemm.mode,
                float(gemm.alpha),
                float(gemm.beta),
                bool(simulated_gpu(gemm.device)),
                gemm.float32_as,
                weights,
            )
            return self._emit(found)

        return send

    def _outside_modules(self) -> _State:
        """All such GEMMs from one backward pass to the next count as one call."""
        if self.stepping not in self._loose:
            label = "(optimizer)" if self.stepping else "(no module)"
            self._loose[self.stepping] = _State(label, "", self._budget.turn(label))
        return self._loose[self.stepping]

    def _read_gathered(self, module: nn.Module) -> None:
        """ZeRO-3 may have freed a weight again by the time that its gradient comes."""
        for weight in filter(deepspeed.is_partitioned, internals.own_parameters(module).values()):
            tracked = self._weights.track(weight)
            if tracked.read is None and weight.shape == deepspeed.shape_of(weight):
                tracked.read = sampling.sample(weight, self._weights.turn(tracked))

    def _layer(self, module: nn.Module, found: linear.Linear) -> Layer:
        """Under pruning, the weight is no parameter of its own."""
        name = self._models.name(module)
        slot = self._models.slot(module, found.weight_name)
        if slot and (tensor := slot.tensor()) is not None:
            if self._models.slot_of(tensor) is None:
                self._models.refresh()
            weight = self._weights.layout(self._weights.track(tensor))
        else:
            weight = Weight(f"{name}.weight", tuple(found.weight(module).shape))
        declared = transformer_engine.is_layer(module)
        return Layer(name, weight, linear.is_stock(module), declared)

    def _operand_weights(self, gemm: Multiplication, call: Call[_State]) -> tuple[Weight, ...]:
        """The matrices of the call's module that have the shape of an operand."""
        if call.state.layer:
            return (call.state.layer.layer.weight,)
        shapes = [sorted((operand.shape[-2], gemm.depth)) for operand in gemm.operands]
        own = {
            attribute: getattr(sampling.local(tensor), "shape", tensor.shape)[-2:]
            for attribute, tensor in internals.own_parameters(call.module).items()
            if tensor.ndim > 1
        }
        found = [attribute for attribute, shape in own.items() if sorted(shape) in shapes]
        widths = {width for _, width in own.values()}
        if sorted((sum(length for length, _ in own.values()), *widths)) in shapes:
            found = list(own)  # they are stacked into one matrix, as q, k and v may be
        slots = (self._models.slot(call.module, attribute) for attribute in found)
        held = (tensor for slot in slots if slot and (tensor := slot.tensor()) is not None)
        return tuple(self._weights.layout(self._weights.track(tensor)) for tensor in held)

    def _sample_matrices(self) -> None:
        self._has_matrices = True
        self._models.scan_once()
        samples = []
        for slot, tensor in self._models.slots():
            is_lazy = nn.parameter.is_lazy(tensor)
            is_matrix = (
                not is_lazy and tensor.ndim in (2, 3) and not deepspeed.is_partitioned(tensor)
            )
            if is_matrix and self._models.is_in_use(slot) and (part := values_of(tensor)[0]):
                weight = self._weights.layout(self._weights.track(tensor))
                samples += [(weight, i, matrix.sample()) for i, matrix in _experts(part)]
        self._emit(Matrices(tuple(samples)))

    def _collective(self, name: str, given: dict[str, Any]) -> None:
        if self.tracer.active:
            self._guard.call(self._note_collective, name, given)

    def _note_collective(self, name: str, given: dict[str, Any]) -> None:
        sizes = self.passes.collectives.ran(name, given)
        if (call := self.tracer.current()) and call.state.layer:
            call.state.layer.moved |= sizes


def _experts(part: Part) -> list[tuple[int, Part]]:
    """A matrix itself, or some of the matrices that this rank holds of a 3-D weight."""
    if len(part.shape) == 2:
        return [(0, part)]
    indices = part.indices and part.indices[1:]
    chosen = sampling.lines(len(part.values), _EXPERTS).tolist()
    return [(i, Part(part.values[i], part.shape[1:], indices)) for i in chosen]
