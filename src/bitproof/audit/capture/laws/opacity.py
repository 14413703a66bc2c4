"""Finds out whether torch's operators show all that the code of an autograd Function does."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from bitproof.audit.capture import host, sampling
from bitproof.audit.capture.laws import jvp
from bitproof.audit.capture.laws.tangents import OVERWRITING
from bitproof.audit.capture.taps import Operation, tensors_in

KERNEL = "it has values from a kernel that torch does not see, or from outside its arguments"
_PROBES = 512  # bytes of a storage that are compared, to notice such a kernel
_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "bucketize", "searchsorted", "frexp"}
_STEPS |= {"floor_divide", "heaviside"}


def roundoff(tensors: Iterable[Tensor]) -> float:
    """The largest relative error of one rounding, in the arithmetic of these tensors."""
    found = 2.0**-24
    for tensor in tensors:
        if jvp.is_continuous(tensor):
            is_packed = sampling.element_of(tensor.dtype) == "e2m1"
            found = max(found, 0.25 if is_packed else torch.finfo(tensor.dtype).eps / 2)
            if tensor.is_cuda:  # TF32 is the default for convolutions
                found = max(found, 2.0**-11)
    is_reduced = torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]
    return max(found, 2.0**-8 * is_reduced)


class Opacity:
    """Watches one forward or backward pass of a Function, from the tensors that it is given."""

    def __init__(self, live: Iterable[Tensor], given: Iterable[Tensor] | None = None) -> None:
        """`given` are all arguments of a forward pass. Of a backward pass only roundings matter."""
        self.hidden: str | None = None  # why tangents cannot follow it
        self.rounds = False  # it rounds to integers or looks codes up, so it has steps
        self.casts = False  # it casts to 8 bits or fewer
        self._makes_codes = False  # of any tensor, even one that needs no gradient
        self.communicates = False
        self.is_random = False
        self.unit = roundoff(live := list(live))
        self._is_forward = given is not None
        self._derived: WeakSet[Any] = WeakSet(tensor.untyped_storage() for tensor in live)
        # Some bytes of each storage that it was given, or that an operator was seen to write.
        self._seen: WeakKeyDictionary[Any, Tensor | None] = WeakKeyDictionary()
        self._changed: list[Tensor] = []
        self._remember(given or ())

    @property
    def is_smooth(self) -> bool:
        return not (self.hidden or self.rounds or self._makes_codes)

    def is_derived(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._derived

    def observe(self, operation: Operation) -> Callable[[Any], None] | None:
        name = operation.name.partition("::")[2]
        self.communicates |= operation.is_collective
        self.is_random |= operation.is_random
        if self.hidden:
            return None
        inputs = [t for t in operation.inputs if sampling.has_memory(t)]
        derived = any(map(self.is_derived, inputs))
        if operation.is_foreign:
            return self._returned
        if operation.is_collective:
            return self._exchanged(operation, inputs)
        if name == "_local_scalar_dense" and derived and inputs[0].is_floating_point():
            self.hidden = "it computes with Python's own numbers" if self._is_forward else None
        elif operation.is_view:
            self.rounds |= derived and "dtype" in operation.given
            return None
        elif "empty" in name:
            return None
        elif not (name.endswith("_like") or name.startswith("new_")):
            skipped = operation.written if operation.name in OVERWRITING else []
            skipped = [*skipped, *tensors_in(operation.given.get("out"))]
            self._check([t for t in inputs if all(t is not other for other in skipped)])
            is_step = name.rstrip("_") in _STEPS or bool(operation.given.get("rounding_mode"))
            self.rounds |= derived and is_step
            return lambda result: self._wrote(operation, result, derived=derived)
        return lambda result: self._remember(tensors_in(result))

    def finish(self, outputs: Iterable[Tensor], *, if_smooth: bool) -> None:
        """The forward pass has returned these. This may wait for the device.

        With `if_smooth`, nobody will use the tangents of a Function that rounds.
        """
        self._check(outputs := list(outputs))
        if any(t.numel() and t.untyped_storage() not in self._seen for t in outputs):
            self.hidden = self.hidden or KERNEL
        if self._changed and not self.hidden and (self.is_smooth or not if_smooth):
            changed = [host.download(flag) for flag in _by_device(self._changed)]
            host.wait()
            self.hidden = KERNEL if any(changed) else None

    def _returned(self, result: Any) -> None:
        self._check([tensor for tensor in tensors_in(result) if sampling.has_memory(tensor)])

    def _exchanged(self, operation: Operation, inputs: list[Tensor]) -> Callable[[Any], None]:
        """A collective writes some time after its call, so its tensors are not compared."""

        def then(result: Any) -> None:
            for tensor in (*inputs, *tensors_in(result)):
                self._derived.add(storage := tensor.untyped_storage())
                self._seen[storage] = None

        if operation.name.endswith(("send", "recv_")):
            self.hidden = "it sends tensors to single ranks"
        return then

    def _wrote(self, operation: Operation, result: Any, *, derived: bool) -> None:
        outputs = [t for t in (*tensors_in(result), *operation.written) if sampling.has_memory(t)]
        self._remember(outputs)
        is_cast = operation.name in ("aten::_to_copy", "aten::copy_")
        from_floats = any(jvp.is_continuous(tensor) for tensor in operation.inputs)
        for tensor in outputs:
            is_code = tensor.itemsize == 1 and tensor.is_floating_point()
            self._makes_codes |= is_code
            self.casts |= is_code and (derived or not self._is_forward)
            if derived and jvp.is_continuous(tensor):
                self._derived.add(tensor.untyped_storage())
            elif derived and is_cast and from_floats and tensor.dtype != torch.bool:
                self.rounds = True
        self.unit = max(self.unit, roundoff(t for t in outputs if t.itemsize > 1))

    def _remember(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(sampling.has_memory, tensors) if self._is_forward else ():
            self._seen[tensor.untyped_storage()] = _probe(tensor).clone()

    def _check(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._is_forward else ():
            storage = tensor.untyped_storage()
            if storage not in self._seen and tensor.numel() > 1 and jvp.is_continuous(tensor):
                self.hidden = KERNEL
            elif (probe := self._seen.get(storage)) is not None:
                now = _probe(tensor)
                self._changed += [(now != probe).any()] if now.shape == probe.shape else []


def _probe(tensor: Tensor) -> Tensor:
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return raw[:: len(raw) // _PROBES | 1]


def _by_device(flags: list[Tensor]) -> list[Tensor]:
    devices = {flag.device for flag in flags}
    return [torch.stack([f for f in flags if f.device == device]).any() for device in devices]
