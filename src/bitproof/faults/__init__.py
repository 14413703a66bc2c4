"""Planted faults: each is a correct backend with one thing wrong. See docs/faults.md."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

_Backend = TypeVar("_Backend", bound=Callable[..., Any])


@dataclass(frozen=True)
class Fault:
    id: str | None  # such as "F07", if it is modelled on the public report that `source` names
    name: str
    backend: str  # as `--backend` takes it
    summary: str
    suite: str
    says: str  # a regular expression. A failed case counts as a catch only if its message matches
    source: str | None  # a GitHub issue or pull request, as owner/repository#number
    options: str  # for `bitproof check`. Faults with the same suite and options share one run

    @property
    def label(self) -> str:
        return f"{self.id}-{self.name}" if self.id else self.name


_FAULTS: list[Fault] = []


def planted(
    suite: str,
    options: str = "",
    *,
    says: str,
    id: str | None = None,
    source: str | None = None,
) -> Callable[[_Backend], _Backend]:
    """Register a backend class or a clipping function. Its docstring is the fault's summary."""

    def register(backend: _Backend) -> _Backend:
        name = backend.__name__
        summary = " ".join(inspect.cleandoc(backend.__doc__ or "").split())
        path = f"{backend.__module__}:{name}"
        _FAULTS.append(Fault(id, name, path, summary, suite, says, source, options))
        return backend

    return register


def all_faults() -> list[Fault]:
    """Every fault in this package: first those with an id, by id, and then the rest by name."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return sorted(_FAULTS, key=lambda fault: (fault.id is None, fault.label))
