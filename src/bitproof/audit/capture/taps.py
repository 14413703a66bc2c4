"""Sees every operator that runs on plain tensors, for as long as something needs that.

Like `dispatch`, it is no dispatch mode, and so changes no operator's path. Each operator gets a
kernel on a dispatch key of the audit's own, which a thread turns on. Autograd and tensor subclasses
have had their turn by then. A factory such as `zeros` shows only as the operators that fill it.

The key is a backend's, so an operator with no entry for it would run its generic kernel in place of
the device's. Hence each keeps an entry for good: a tap, or one that passes the call on in C++.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial, wraps
from typing import Any

import torch
from torch import Tensor

from bitproof.audit.capture import internals


class Operation:
    """One call of an operator."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name, self._names = internals.schema_of(operator)
        self.records = torch.is_grad_enabled()  # the audit's own code runs without
        self.is_inner = internals.in_python_dispatch()

    @cached_property
    def given(self) -> dict[str, Any]:
        """The arguments by name, less those that have their defaults."""
        return dict(zip(self._names, self.args, strict=False)) | self.kwargs

    @cached_property
    def inputs(self) -> list[Tensor]:
        return tensors_in(list(self.given.values()))

    @cached_property
    def written(self) -> list[Tensor]:
        return tensors_in([self.given.get(name) for name in internals.written_by(self.operator)])

    @property
    def is_collective(self) -> bool:
        return "c10d" in self.operator.namespace and not self.name.endswith(_NO_TRAFFIC)

    @property
    def is_foreign(self) -> bool:
        """Whether another library defines it. The operators that it calls are seen too."""
        return self.operator.namespace not in _TORCHS

    @property
    def is_view(self) -> bool:
        tags = self.operator.tags
        return self.operator.is_view or torch.Tag.inplace_view in tags or self.name in _ALIASES

    @property
    def is_random(self) -> bool:
        is_seeded = torch.Tag.nondeterministic_seeded in self.operator.tags
        return is_seeded and ("attention" not in self.name or bool(self.given.get("dropout_p")))


# It may return what to do with the operator's result.
Observer = Callable[[Operation], Callable[[Any], object] | None]
_TORCHS = "aten", "prims", "c10d", "_c10d_functional", "profiler"
_NO_TRAFFIC = "wait_tensor", "_wrap_tensor_autograd"
_ALIASES = {"aten::_unsafe_view", *(f"_c10d_functional::{name}" for name in _NO_TRAFFIC)}


class _Thread(threading.local):
    observers: tuple[Observer, ...] = ()


_thread = _Thread()
_stays_on = False
_everywhere: list[Observer] = []
_libraries: dict[str, torch.library.Library] = {}  # by namespace
_entered: set[str] = set()  # the operators that `_libraries` have been filled for
_is_tapping = False  # their entries are taps
_is_complete = False  # the last attempt to give all operators an entry got to its end
# torch makes instances of subclasses from their results, which Python must not have seen before.
_UNTAPPED = {"aten::detach", "aten::alias", "aten::lift_fresh", "aten::empty.memory_format"}


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


@contextmanager
def observing(*observers: Observer) -> Iterator[None]:
    """These see the operators of this thread."""
    if not (_is_tapping and _is_complete):
        register()
    _thread.observers += observers
    internals.set_tapped(bool(_thread.observers) or _stays_on)
    try:
        yield
    finally:
        _thread.observers = tuple(own for own in _thread.observers if own not in observers)
        internals.set_tapped(bool(_thread.observers) or _stays_on)


@contextmanager
def everywhere(observer: Observer) -> Iterator[None]:
    """It sees the operators of each thread that has the key on, and of its backward passes."""
    register()
    _everywhere.append(observer)
    try:
        yield
    finally:
        _everywhere.remove(observer)


def keep_on(on: bool) -> None:
    """dynamo compiles again if a thread's keys change, so the key may stay on between the steps."""
    global _stays_on
    _stays_on = on
    if on and not _entered:
        _enter_all(tapping=False)
    internals.set_tapped(on or bool(_thread.observers))


def rest() -> None:
    """If the key stays on, operators pass it in C++ again."""
    if _stays_on:
        _enter_all(tapping=False)


def register() -> None:
    """Tap all operators, and any that are defined later."""
    _enter_all(tapping=True)


def _enter_all(*, tapping: bool) -> None:
    """A composite operator gets no entry. It is seen through those that it calls."""
    global _is_tapping, _is_complete
    _prepare()
    _is_complete = False
    if tapping != _is_tapping:
        _is_tapping = tapping
        _entered.clear()
        while _libraries:
            internals.unregister(_libraries.popitem()[1])
    for name in set(internals.operator_names()) - _entered:
        if not internals.is_composite(name):
            _enter(name, tapping=tapping)
        _entered.add(name)
    _is_complete = True


def _enter(name: str, *, tapping: bool) -> None:
    namespace = name.partition("::")[0]
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    if name not in _UNTAPPED and (tapping or not internals.can_bypass(name)):
        internals.add_tap(_libraries[namespace], name, partial(_kernel, name))
    else:
        internals.add_bypass(_libraries[namespace], name)


@cache
def _prepare() -> torch.library.Library:
    """Python looks a new operator up before it first calls it, and that gives it its entry."""
    find = internals.NAMESPACE.__getattr__

    @wraps(find)
    def finding(namespace: Any, name: str) -> Any:
        found = find(namespace, name)
        if namespace.name != "aten":
            with suppress(Exception):  # `observing` meets it again, where it ends the audit
                _enter_all(tapping=_is_tapping)
        return found

    internals.load_dynamo()  # or `eager` would, and that import looks operators up
    internals.NAMESPACE.__getattr__ = internals.eager(finding)
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, internals.TAP_KEY)
    return library


@cache
def _operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    short, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")


def _run(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = _operator(name)
    operation = Operation(operator, args, kwargs)
    observers = () if internals.is_auditing() else (*_everywhere, *_thread.observers)
    waiting = [then for own in observers if (then := own(operation))]
    with nullcontext() if operation.is_foreign else internals.untapped():
        result = internals.below_tap(operator, keys, args, kwargs)
    for then in waiting:
        then(result)
    return result


_kernel = internals.eager(_run)
