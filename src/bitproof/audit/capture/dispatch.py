"""Sees chosen operators as they run, in a way that cannot change what any operator computes.

A dispatch mode would not do. While one is active, torch treats every tensor as a subclass, and
takes other paths in `prod`, `svdvals` and more; inside one, it ignores the conjugate bit. So each
chosen operator gets a kernel on a late dispatch key, which calls the listeners and then the
device's own kernel. All other operators never leave C++.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from bitproof.audit.capture import internals

# It takes an operator's name and its arguments by name, and may return what to do with the result.
Listener = Callable[[str, dict[str, Any]], Callable[[Any], object] | None]

_listeners: dict[str, tuple[Listener, ...]] = {}
_libraries: dict[str, torch.library.Library] = {}
# One operator can have one such kernel, so an audit and the trainer share it.
_kernels: dict[Any, Any] = {}
_threads: set[int] = set()  # that have run one of the operators outside a backward pass


@contextmanager
def listening(names: Iterable[str], listener: Listener) -> Iterator[None]:
    """`names` are such as aten::mm. Those that this torch lacks are left out."""
    names = list(names)
    for name in names:
        _listeners[name] = (*_listeners.get(name, ()), listener)
        if name not in _libraries:
            _register(name)
    try:
        yield
    finally:
        for name in names:
            _listeners[name] = tuple(other for other in _listeners[name] if other is not listener)
            # The dispatcher's table must not change under another thread's call.
            if not _listeners[name] and _threads <= {threading.get_ident()}:
                internals.unregister(_libraries.pop(name))


def _register(name: str) -> None:
    namespace, _, short = name.partition("::")
    library = _libraries[name] = torch.library.Library(namespace, "IMPL")
    packet: Any = getattr(getattr(torch.ops, namespace), short, None)
    for overload in packet.overloads() if packet is not None else ():
        operator = getattr(packet, overload)
        kernel = partial(_run, operator, *internals.schema_of(operator), internals.keys_below())
        library.impl(operator, internals.eager(kernel), internals.LAST_KEY, with_keyset=True)
        # This handle keeps the kernel alive, in case it is unregistered while it runs.
        _kernels[operator] = torch.library.get_kernel(operator, internals.LAST_KEY)


def _run(
    operator: Any, name: str, names: list[str], below: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if internals.is_busy() or not _listeners[name]:
        return operator.redispatch(keys & below, *args, **kwargs)
    if not internals.in_backward():
        _threads.add(threading.get_ident())
    given = dict(zip(names, args, strict=False)) | kwargs
    waiting = [then for listener in _listeners[name] if (then := listener(name, given))]
    with internals.busy():  # an emulated GEMM runs other GEMMs
        result = operator.redispatch(keys & below, *args, **kwargs)
    for then in waiting:
        then(result)
    return result
