"""Planted faults: each is a sound backend with one thing wrong. docs/faults.md lists them."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

_Backend = TypeVar("_Backend", bound=Callable[..., Any])


@dataclass(frozen=True)
class Fault:
    id: str | None  # of a fault that some project really had, with its `source`
    name: str
    backend: str  # as `--backend` takes it
    summary: str
    suite: str
    says: str  # a pattern. Only a failed comparison whose message matches it counts as a catch
    source: str | None  # a GitHub issue or pull request, as owner/repository#number
    options: str  # of its suite. Faults with the same suite and options share one run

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
    """Lists a backend class, or a clipping function, as a fault. Its docstring is the summary."""

    def register(backend: _Backend) -> _Backend:
        name, summary = backend.__name__, " ".join(inspect.cleandoc(backend.__doc__ or "").split())
        path = f"{backend.__module__}:{name}"
        _FAULTS.append(Fault(id, name, path, summary, suite, says, source, options))
        return backend

    return register


def all_faults() -> list[Fault]:
    """Those of every module in this package: by id, and then the ones with none."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return sorted(_FAULTS, key=lambda fault: (fault.id is None, fault.label))
