"""Sees the GEMMs and casts that compiled extensions run, which never reach torch's dispatcher."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from bitproof.audit.capture import internals
from bitproof.audit.capture.stacks.transformer_engine import KERNELS, Work
from bitproof.audit.imports import after_import

# It takes a function that lists a call's work, and may return what to do with the call's result.
Listener = Callable[[Callable[[], Work]], Callable[[Any], object] | None]

_listeners: list[Listener] = []
_patches = ExitStack()  # an audit and the trainer share them


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        for module in KERNELS:
            _patches.callback(after_import(module, partial(_patch, module)))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _patches.close()


def _patch(name: str) -> None:
    module = sys.modules[name]
    for function, read in KERNELS[name].items():
        if original := vars(module).get(function):
            wrapper = functools.wraps(original)(partial(_run, original, read))
            _patches.enter_context(replaced(module, function, internals.eager(wrapper)))


@contextmanager
def replaced(owner: Any, name: str, wrapper: object) -> Iterator[None]:
    """If the run has wrapped our wrapper in the meantime, both stay."""
    original = getattr(owner, name)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def _run(original: Any, read: Callable[..., Work], /, *args: Any, **kwargs: Any) -> Any:
    if internals.is_busy():
        return original(*args, **kwargs)
    waiting = [then for listen in _listeners if (then := listen(partial(read, *args, **kwargs)))]
    with internals.busy():
        returned = original(*args, **kwargs)
    for then in waiting:
        then(returned)
    return returned
