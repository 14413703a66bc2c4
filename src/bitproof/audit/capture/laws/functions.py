"""Whether the backward pass of an autograd Function is the derivative of its forward pass.

Each input gets random directions v of its own. Tangents follow the operators of the run's own call,
and give J·v. The backward pass must then satisfy <dy, J·v> = <dx, v>. If a kernel hides from the
dispatcher, J·v is a difference quotient, and only code that is known to be pure is called for it.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture import host, internals, sampling
from bitproof.audit.capture.laws import Law, modes, purity, tangents
from bitproof.audit.capture.laws.applying import Application, Following, Gradients, watch_backward
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.laws.opacity import Opacity, roundoff
from bitproof.audit.capture.laws.tangents import Directions, Tangents, inner
from bitproof.audit.capture.stacks import liger, megatron
from bitproof.audit.capture.taps import Operation, tensors_in
from bitproof.audit.events import Unread
from bitproof.audit.events.laws import Adjoint, AdjointInput

DIRECTIONS = 3  # for each input
_MOST = 2**27  # elements in all directions of one tensor
_LARGE = "its tensors are too large to carry tangents beside them"


@dataclass(frozen=True)
class _Input:
    edge: int
    name: str
    directions: Callable[[], Directions]
    needs_gradient: bool  # no Function may leave it without one


class Functions(Law):
    def applying(self, call: Application) -> Following | None:
        if call.is_torchs or (self.scene.replays() and not internals.in_backward()):
            return None
        # A size may change with each call, as that of an expert's tokens does.
        signature = [
            (arg.shape[-1:], arg.ndim, arg.dtype, arg.requires_grad)
            if isinstance(arg, Tensor)
            else (arg if isinstance(arg, bool | str | None) else type(arg))
            for arg in call.args
        ]
        turn = self.scene.turn(
            (call.name, call.kind.__module__, internals.in_backward(), *signature)
        )
        return None if turn is None else _Trial(self, call, turn).following()


class _Trial:
    def __init__(self, law: Functions, call: Application, turn: int) -> None:
        self._scene, self._call = law.scene, call
        self._inputs: list[_Input] = []
        self._copies: list[Any] | None = None
        self._lost: str | None = None
        live = [(i, t) for i, t in enumerate(call.tensors) if t.requires_grad and t.numel()]
        live = [(i, tensor) for i, tensor in live if not megatron.has_buffer(tensor)]
        self._tangents: Tangents[None] = Tangents(DIRECTIONS * len(live))
        if not all(sampling.has_memory(tensor) for _, tensor in live):
            self._lost = "it takes a subclass of Tensor"
        elif any(self._is_large(tensor) for _, tensor in live):
            self._lost = _LARGE
        elif _overlap(call.tensors):
            self._lost = "its inputs share memory"
        else:
            self._seed(live, turn)

    def following(self) -> Following:
        return Following(None if self._lost else self._observe, self._ended)

    def _is_large(self, tensor: Tensor) -> bool:
        return tensor.numel() * self._tangents.count > _MOST

    def _seed(self, live: list[tuple[int, Tensor]], turn: int) -> None:
        call, count = self._call, self._tangents.count
        for at, (edge, tensor) in enumerate(live):
            place = next(i for i, arg in enumerate(call.args) if arg is tensor)
            # A weight of zeros must move too.
            like = tensor.detach().abs() + 1e-3 if isinstance(tensor, nn.Parameter) else tensor
            own = tangents.noise(like, zlib.crc32(f"{turn} {edge}".encode()), DIRECTIONS)
            needs = edge == 0 or isinstance(tensor, nn.Parameter)
            self._inputs.append(_Input(edge, f"argument {place + 1}", own, needs))

            def padded(own: Any = own, start: int = at * DIRECTIONS) -> Directions:
                return [*[None] * start, *own(), *[None] * (count - start - DIRECTIONS)]

            if sum(_shares(tensor, t) for _, t in live) > 1:
                self._tangents.put(tensor, padded(), None)
            else:
                self._tangents.draw(tensor, padded, None)
        if not call.visit.is_linear and _can_repeat(call):
            self._copies = [_copy(arg) for arg in call.args]

    def _observe(self, operation: Operation) -> Callable[[Any], None] | None:
        opacity = self._call.opacity
        if self._lost or opacity.hidden or opacity.communicates or operation.is_foreign:
            return None
        if self._call.visit.is_linear and not opacity.is_smooth:
            return None
        live = self._tangents.live(operation, lambda _: True)
        if operation.is_view or not (live or operation.written):
            return None
        try:
            carried = self._tangents.carry(operation, live, None, straight_through=True)
        except NoDerivative as reason:
            self._lost = str(reason)
            return None

        def then(result: Any) -> None:
            try:
                if any(map(self._is_large, tensors_in(result))):
                    raise NoDerivative(_LARGE)
                carried(result)
            except NoDerivative as reason:
                self._lost = str(reason)

        return then

    def _ended(self) -> None:
        call = self._call
        if (node := call.node) is None or call.calls_modules:
            return None
        opacity = call.opacity
        outputs = [own for own in call.outputs if own.grad_fn is node]
        reason = self._lost or opacity.hidden
        if call.visit.is_linear and (reason or not opacity.is_smooth):
            return None  # the check of its layer has it
        if opacity.communicates:
            return self._unread("it exchanges tensors with other ranks. --level full judges that")
        slopes: Sequence[Directions]
        errors: Sequence[Directions] = ()
        if not reason:
            held = (self._tangents.get(inner(own)) for own in outputs)
            slopes = [own.views() if own else [None] * self._tangents.count for own in held]
        elif self._copies and reason != _LARGE and not opacity.is_random:
            try:
                slopes, errors = self._by_difference(outputs)
            except (RuntimeError, TypeError, ValueError, AssertionError):
                return self._unread(reason)
        else:
            return self._unread(f"{reason}, and it may not be called again")
        passes = {
            own.edge
            for own in self._inputs
            if any(_is_alias(output, call.tensors[own.edge]) for output in outputs)
        }
        found = Adjoint(
            call.visit.label,
            call.name,
            (),
            max(opacity.unit, roundoff(outputs)),
            quantizes=opacity.casts,
            has_steps=opacity.rounds,
            is_identity=bool(passes) and not reason and len(outputs) == len(passes),
        )
        slots = [own.output_nr for own in outputs]
        test = _Test(found, self._inputs, dict(zip(slots, slopes, strict=True)), self._scene.emit)
        test.errors = dict(zip(slots, errors, strict=False))
        return watch_backward(self._scene, node, test.began, test.ended)

    def _unread(self, reason: str) -> None:
        self._scene.emit(Unread("backward", self._call.visit.label, reason, self._call.name))

    def _by_difference(self, outputs: list[Tensor]) -> tuple[list[Directions], list[Directions]]:
        """By output and direction: a quotient, and its distance from that of a double step."""
        call, copies = self._call, self._copies or []
        chosen = [i for i, own in enumerate(call.outputs) if any(own is other for other in outputs)]
        places = [i for i, arg in enumerate(call.args) if isinstance(arg, Tensor)]
        step = 2.0**-9 if roundoff([*call.tensors, *outputs]) < 2.0**-12 else 2.0**-4

        def at(place: int, change: Tensor) -> list[Tensor]:
            args = [_copy(arg) for arg in copies]
            args[place].detach().copy_(args[place].detach() + change)
            found = call.again(*args)
            found = [
                own
                for own in (found if isinstance(found, tuple) else [found])
                if torch.is_tensor(own)
            ]
            return [found[i].float() for i in chosen]

        def quotient(place: int, direction: Any, size: float) -> list[Tensor]:
            pairs = zip(at(place, size * direction), at(place, -size * direction), strict=True)
            return [(up - down).nan_to_num(0, 0, 0) / (2 * size) for up, down in pairs]

        slopes, errors = [], []
        with modes.same_random_state(call.tensors), call.autocast.again():
            for own in self._inputs:
                for direction in own.directions():
                    near, far = (quotient(places[own.edge], direction, s) for s in (step, 2 * step))
                    slopes.append(near)
                    errors.append([a - b for a, b in zip(near, far, strict=True)])
        return list(zip(*slopes, strict=True)), list(zip(*errors, strict=True))


class _Test:
    """Waits in the Function's node. It keeps no tensor of the run's."""

    def __init__(
        self,
        found: Adjoint,
        inputs: list[_Input],
        slopes: dict[int, Directions],
        emit: Callable[[Any], None],
    ) -> None:
        self.errors: dict[int, Directions] = {}
        self._found, self._inputs, self._slopes, self._emit = found, inputs, slopes, emit
        self._moved: list[bool] = []
        self._sums: list[Tensor] = []

    def began(self, grads: Gradients) -> None:
        """A backward pass may overwrite these, so their products come first."""
        slopes, self._slopes, self._sums = self._slopes, {}, []
        given = {slot: own for slot in slopes if (own := sampling.plain(grads[slot])) is not None}
        if not given:
            return
        self._moved = [
            any(t is not None for t in own) for own in zip(*slopes.values(), strict=True)
        ]
        for by_slot in filter(None, (slopes, self.errors)):
            found = [tangents.products(own, by_slot[slot]) for slot, own in given.items()]
            self._sums.append(torch.stack([own.to(found[0].device) for own in found]).sum(0))
        self.errors = {}

    def ended(self, grads: Gradients, opacity: Opacity) -> None:
        if not self._sums:
            return
        inputs = []
        for at, own in enumerate(self._inputs):
            part = slice(at * DIRECTIONS, (at + 1) * DIRECTIONS)
            gradient = sampling.plain(grads[own.edge])
            if gradient is None and grads[own.edge] is not None:
                continue
            claimed = None if gradient is None else tangents.products(gradient, own.directions())
            inputs.append(
                AdjointInput(
                    own.name,
                    host.download(self._sums[0][:, part]),
                    None if claimed is None else host.download(claimed),
                    host.download(self._sums[1][1, part]) if self._sums[1:] else None,
                    moves=any(self._moved[part]),
                    needs_gradient=own.needs_gradient,
                )
            )
        self._sums = []
        found = self._found
        self._emit(
            replace(
                found,
                inputs=tuple(inputs),
                unit=max(found.unit, opacity.unit),
                quantizes=found.quantizes or opacity.casts,
                has_steps=found.has_steps or opacity.rounds,
                communicates=opacity.communicates,
            )
        )


def _is_alias(a: Tensor, b: Tensor) -> bool:
    return sampling.has_memory(a) and a.data_ptr() == b.data_ptr() and a.shape == b.shape


def _shares(a: Tensor, b: Tensor) -> bool:
    """Whether they may have elements in common. q, k and v may be parts of one tensor."""
    first, second = tangents.Place.of(a), tangents.Place.of(b)
    meet = first.start < second.stop and second.start < first.stop
    return meet and a.untyped_storage() is b.untyped_storage()


def _overlap(tensors: list[Tensor]) -> bool:
    """Whether a tensor that needs a gradient has an element twice, or one of another's."""
    plain = [t for t in tensors if sampling.has_memory(t) and t.numel()]
    for tensor in (own for own in plain if own.requires_grad):
        others = [own for own in plain if _shares(tensor, own)]
        if len(others) > 1 or 0 in tensor.stride():
            places = list(map(tangents.Place.of, others))
            numbers = torch.arange(max(place.stop for place in places), device="cpu")
            held = [numbers.as_strided(p.shape, p.strides, p.start).flatten() for p in places]
            if torch.cat(held).bincount().max() > 1:
                return True
    return False


def _copy(arg: Any) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    return arg.detach().clone().requires_grad_(arg.requires_grad)


def _can_repeat(call: Application) -> bool:
    kernels = internals.kernels_behind(call.kind)
    if kernels is None:
        kernels = [call.kind.forward, call.kind.setup_context]
    arguments = (
        sampling.has_memory(arg) and not vars(arg)
        if isinstance(arg, Tensor)
        else purity.is_plain(arg)
        for arg in call.args
        if not type(arg).__module__.startswith("torch._library")
    )
    is_pure = liger.is_repeatable(call.kind) or (bool(kernels) and purity.is_pure(*kernels))
    return is_pure and all(arguments)
